"""The measure of answers that are classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import MASKED
from onnxmpq.metrics.flips import Margins, narrowest
from onnxmpq.metrics.intervals import Interval, of_drop, pooled
from onnxmpq.metrics.losses import Divergence
from onnxmpq.metrics.measures import Measure


@dataclass(frozen=True)
class Accuracy(Measure):
    name = "accuracy"
    output: str
    scores: Divergence

    def answers(self, outputs: Feed) -> Array:
        return np.asarray(outputs[self.output].argmax(-1))

    def truth(self, answers: Array, labels: Array | None) -> Array:
        return answers if labels is None else labels.reshape(answers.shape)

    def mark(self, answers: Array, truth: Array) -> Array:
        return np.array([np.sum(answers == truth) if answers.shape == truth.shape else 0, truth.size])

    def score(self, marks: Sequence[Array]) -> float:
        right, rows = np.sum(marks, axis=0)
        return float(100 * right / rows) if rows else 100.0

    def step(self, marks: Sequence[Array]) -> float:
        return 100 / max(sum(int(mark[1]) for mark in marks), 1)

    def classes(self, answers: Array) -> Array:
        return np.unique(answers)

    def interval(self, before: Sequence[Array], after: Sequence[Array], groups: Array, may_gain: bool) -> Interval:
        (right, rows), (still_right, _) = np.transpose(before), np.transpose(after)
        return of_drop(*pooled((right - still_right) / np.maximum(rows, 1), rows, groups), may_gain)

    def margins(self, reference: Feed, result: Feed, truth: Array) -> Margins | None:
        ref, y = (x[self.output].reshape(-1, x[self.output].shape[-1]) for x in (reference, result))
        ref = self.scores.logits(ref).astype(np.float32).clip(-MASKED, MASKED)
        y = self.scores.logits(y) if y.shape == ref.shape else np.full_like(ref, np.nan)
        best = ref.argmax(-1)
        rows = narrowest(widths := _lead(ref, best))
        ref, best, truth = ref[rows], best[rows], truth.ravel()[rows]
        noise = np.where(ref > -MASKED, y[rows] - ref, 0)
        losses = np.stack([widths[rows] - _lead(ref + sign * noise, best) for sign in (1, -1)], axis=1)
        return Margins(widths[rows], losses, 1.0 * (truth == best) - (truth == _without(ref, best).argmax(-1)))


def _lead(scores: Array, classes: Array) -> Array:
    """Of each row's class, over the best of the others."""
    return scores[np.arange(len(scores)), classes] - _without(scores, classes).max(-1)


def _without(scores: Array, classes: Array) -> Array:
    others = scores.copy()
    others[np.arange(len(scores)), classes] = -np.inf
    return others
