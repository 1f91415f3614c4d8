"""What `--max-drop` counts: a task's own measure in points, against labels or else the float model's answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.flips import Margins, expected_drop
from onnxmpq.metrics.intervals import Interval, of_folds
from onnxmpq.metrics.quality import Marks, Points


class Measure(ABC):
    """Marks each sample's answers, and scores any set of marks."""

    name: ClassVar[str]
    default_change: ClassVar[float | None] = None  # the points that the default goal allows, where the error is blind

    @abstractmethod
    def answers(self, outputs: Feed) -> Any: ...

    @abstractmethod
    def truth(self, answers: Any, labels: Array | None) -> Any:
        """The labels in the form of the float model's `answers`. Without labels, what those answers stand for."""

    @abstractmethod
    def mark(self, answers: Any, truth: Any) -> Array: ...

    @abstractmethod
    def score(self, marks: Sequence[Array]) -> float: ...

    def checked(self, labels: Array, reference: Feed) -> Array:
        """One sample's labels as the user gave them, in the form that `truth` takes."""
        return labels

    def step(self, marks: Sequence[Array]) -> float:
        """The points that one more changed answer would cost; none for a measure that moves smoothly."""
        return 0.0

    def classes(self, answers: Any) -> Array | None:
        return None

    def margins(self, reference: Feed, result: Feed, truth: Any) -> Margins | None:
        return None

    def compare(self, reference: Feed, result: Feed, labels: Array | None) -> Marks:
        want, got = self.answers(reference), self.answers(result)
        truth = self.truth(want, labels)
        after = self.mark(got, truth)
        agreed = after if labels is None else self.mark(got, self.truth(want, None))
        margins = self.margins(reference, result, truth)
        return Marks(self.mark(want, truth), after, agreed, labels is not None, margins, self.classes(want))

    def total(self, marks: Sequence[Marks], groups: Array) -> Points:
        before, after, agreed = [x.before for x in marks], [x.after for x in marks], [x.agreed for x in marks]
        labelled = all(x.is_labelled for x in marks)
        float_score, score = self.score(before), self.score(after)
        agreement = self.score(agreed) if labelled else score
        drop, step = float_score - score, self.step(before)
        counted = drop, self.interval(before, after, groups, labelled, step)
        expected: tuple[float | None, Interval | None] = (None, None) if step else counted
        if margins := [x.margins for x in marks if x.margins]:
            expected = expected_drop(margins, groups, (100 - agreement) / step, step, counted)
        classes = [x.classes for x in marks if x.classes is not None]
        distinct = len(np.unique(np.concatenate(classes))) if classes else None
        accuracies = (float_score, score) if labelled else (None, None)
        return Points(*counted, *expected, agreement, accuracies[0], accuracies[1], distinct)

    def interval(
        self, before: Sequence[Array], after: Sequence[Array], groups: Array, may_gain: bool, step: float
    ) -> Interval:
        def drop(kept: Array) -> float:
            return self.score([before[i] for i in kept]) - self.score([after[i] for i in kept])

        return of_folds(drop, groups, step, may_gain)


def is_whole(values: Array) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool(np.all(values == np.floor(values))))
