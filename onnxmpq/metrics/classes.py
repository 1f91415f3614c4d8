"""The measures of answers that are classes: one for each row, one for each pixel, or any number."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import MASKED
from onnxmpq.metrics.flips import Margins, narrowest
from onnxmpq.metrics.intervals import Interval, of_drop, pooled
from onnxmpq.metrics.losses import BinaryDivergence, Divergence
from onnxmpq.metrics.measures import Measure, is_whole

IGNORED, VOID = -100, 255  # labels that do not count: as PyTorch marks a token, and as masks mark a pixel


@dataclass(frozen=True)
class Classes(Measure):
    output: str
    scores: Divergence | None = None  # without them, the output holds the classes themselves

    def answers(self, outputs: Feed) -> Array:
        return np.asarray(self.scores.along(outputs).argmax(-1)) if self.scores else outputs[self.output]

    def classes(self, answers: Array) -> Array:
        return np.unique(answers)

    def _indices(self, labels: Array, reference: Feed) -> Array:
        if not is_whole(labels) or np.any((labels < 0) & (labels != IGNORED)):
            raise InputError("The labels are not class indices. Give whole numbers, counting from 0.")
        if self.scores and (top := labels.max(initial=0)) >= (count := self.scores.along(reference).shape[-1]):
            raise InputError(f"There is a label {top:.0f}, but the model has {count} classes. Count them from 0.")
        return labels


class Accuracy(Classes):
    name = "accuracy"

    def checked(self, labels: Array, reference: Feed) -> Array:
        rows = self.answers(reference).size
        if self.scores and labels.shape == self.scores.rows(reference).shape and np.all(labels.sum(-1) == 1):
            labels = labels.argmax(-1)  # they were one-hot
        if labels.size != rows:
            raise InputError(
                f"A sample has {labels.size} labels for scores of shape {list(reference[self.output].shape)}. "
                "Give one per row; in a CSV file, head the column that holds them 'label'."
            )
        return self._indices(labels, reference)

    def truth(self, answers: Array, labels: Array | None) -> Array:
        return answers if labels is None else labels.reshape(answers.shape)

    def mark(self, answers: Array, truth: Array) -> Array:
        return np.array([np.sum(answers == truth) if answers.shape == truth.shape else 0, np.sum(truth != IGNORED)])

    def score(self, marks: Sequence[Array]) -> float:
        right, rows = np.sum(marks, axis=0)
        return float(100 * right / rows) if rows else 100.0

    def step(self, marks: Sequence[Array]) -> float:
        return 100 / max(sum(int(mark[1]) for mark in marks), 1)

    def interval(
        self, before: Sequence[Array], after: Sequence[Array], groups: Array, may_gain: bool, step: float
    ) -> Interval:
        (right, rows), (still_right, _) = np.transpose(before), np.transpose(after)
        return of_drop(*pooled((right - still_right) / np.maximum(rows, 1), rows, groups), may_gain)

    def margins(self, reference: Feed, result: Feed, truth: Array) -> Margins | None:
        if not self.scores:
            return None
        ref, y = (self.scores.logits(self.scores.rows(x)) for x in (reference, result))
        ref, y = ref.clip(-MASKED, MASKED), y if y.shape == ref.shape else np.full_like(ref, np.nan)
        best = ref.argmax(-1)
        rows = narrowest(widths := _lead(ref, best))
        ref, best, truth = ref[rows], best[rows], truth.ravel()[rows]
        noise = np.where(ref > -MASKED, y[rows] - ref, 0)
        losses = np.stack([widths[rows] - _lead(ref + sign * noise, best) for sign in (1, -1)], axis=1)
        return Margins(widths[rows], losses, 1.0 * (truth == best) - (truth == _without(ref, best).argmax(-1)))


class MeanIoU(Classes):
    """Over the classes that occur. Accuracy would not miss a small foreground."""

    name, default_change = "mean IoU", 8.0

    def checked(self, labels: Array, reference: Feed) -> Array:
        masks, answers = _masks(labels, self.answers(reference).shape), self.answers(reference)
        is_binary = not self.scores or self.scores.along(reference).shape[-1] == 2
        if is_binary and np.isin(masks, (0, VOID)).all() and answers.max(initial=0) <= 1:
            return (masks > 0).astype(np.int16)  # drawn in white on black
        return self._indices(np.where(masks == VOID, np.int16(IGNORED), masks), reference).astype(np.int16)

    def truth(self, answers: Array, labels: Array | None) -> Array:
        return answers if labels is None else labels

    def mark(self, answers: Array, truth: Array) -> Array:
        """[2, classes]: their intersections and their unions."""
        if answers.shape != truth.shape:
            answers = np.zeros_like(truth)
        want, got = (x[truth != IGNORED].astype(np.intp).clip(0) for x in (truth, answers))
        count = max(want.max(initial=0), got.max(initial=0)) + 1
        both, wanted, answered = (np.bincount(x, minlength=count) for x in (want[want == got], want, got))
        return np.stack([both, wanted + answered - both])

    def score(self, marks: Sequence[Array]) -> float:
        sums = np.zeros((2, max(mark.shape[1] for mark in marks)))
        for mark in marks:
            sums[:, : mark.shape[1]] += mark
        both, either = sums[:, sums[1] > 0]
        return float(100 * np.mean(both / either)) if either.size else 100.0


@dataclass(frozen=True)
class Decisions(Measure):
    """F1 over all the yes-or-no decisions. Their accuracy would not miss the few yeses among many labels."""

    name = "F1"
    scores: BinaryDivergence

    def answers(self, outputs: Feed) -> Array:
        return self.scores.logits(outputs[self.scores.output]) > 0

    def checked(self, labels: Array, reference: Feed) -> Array:
        shape = reference[self.scores.output].shape
        if len(shape) > 3 and labels.size != np.prod(shape):
            labels = _masks(labels, shape)
        if labels.size != np.prod(shape) or not is_whole(labels) or not np.isin(labels, (0, 1, VOID)).all():
            raise InputError(f"The labels do not suit scores of shape {list(shape)}. Give a 0 or a 1 for each score.")
        return labels.reshape(shape) > 0

    def truth(self, answers: Array, labels: Array | None) -> Array:
        return answers if labels is None else labels

    def mark(self, answers: Array, truth: Array) -> Array:
        both = np.sum(answers & truth) if answers.shape == truth.shape else 0
        return np.array([2 * both, answers.sum() + truth.sum()])

    def score(self, marks: Sequence[Array]) -> float:
        shared, yeses = np.sum(marks, axis=0)
        return float(100 * shared / yeses) if yeses else 100.0

    def step(self, marks: Sequence[Array]) -> float:
        return 100 / max(sum(int(mark[1]) for mark in marks), 1)

    def classes(self, answers: Array) -> Array:
        return np.unique(np.nonzero(np.atleast_2d(answers))[1])

    def margins(self, reference: Feed, result: Feed, truth: Array) -> Margins | None:
        ref, y = (self.scores.logits(self.scores.rows(x)).ravel() for x in (reference, result))
        kept = narrowest(np.abs(ref))
        noise = y[kept] - ref[kept] if y.shape == ref.shape else np.full(len(kept), np.nan)
        harms = np.where((ref[kept] > 0) == truth.ravel()[kept], 1.0, -1.0)
        return Margins(np.abs(ref[kept]), np.stack([noise, -noise], axis=1), harms)


def _masks(labels: Array, shape: tuple[int, ...]) -> Array:
    """Stretched to the output's size, each pixel from its nearest."""
    if labels.ndim < 3 or labels.dtype.names:
        raise InputError("The model answers for each pixel, so the labels must be masks: an array, or PNG files.")
    labels = labels[..., 0] if labels.shape[-1] == 1 else labels
    sides = shape[-3:-1] if shape[-1] == 1 else shape[-2:]
    for axis, size in zip((-2, -1), sides, strict=True):
        labels = labels.take(((np.arange(size) + 0.5) * labels.shape[axis] / size).astype(int), axis)
    if labels.size != np.prod(shape):
        raise InputError(f"The masks do not suit answers of shape {list(shape)}. Give one class for each pixel.")
    return labels.reshape(shape)


def _lead(scores: Array, classes: Array) -> Array:
    """Of each row's class, over the best of the others."""
    return scores[np.arange(len(scores)), classes] - _without(scores, classes).max(-1)


def _without(scores: Array, classes: Array) -> Array:
    others = scores.copy()
    others[np.arange(len(scores)), classes] = -np.inf
    return others
