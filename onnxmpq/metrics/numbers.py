"""The measures of answers that are numbers: how near they are, or how well they order a query's candidates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import aligned
from onnxmpq.metrics.losses import RowLoss
from onnxmpq.metrics.measures import Measure
from onnxmpq.metrics.quality import Marks, Points

TOP = 10  # places that nDCG looks at
SWAP = 5.0  # the points of nDCG that a query loses when two of its first places swap, roughly


@dataclass(frozen=True)
class RSquared(Measure):
    """The mean of the columns'."""

    name = "R²"
    heads: Sequence[RowLoss]  # outputs whose rows stand side by side

    def answers(self, outputs: Feed) -> Array:
        return np.hstack([head.rows(outputs) for head in self.heads])

    def checked(self, labels: Array, reference: Feed) -> Array:
        answers = self.answers(reference)
        if labels.size != answers.size or labels.dtype.names:
            raise InputError(f"A sample has {labels.size} labels for {answers.size} values. Give a number for each.")
        return labels.reshape(answers.shape)

    def truth(self, answers: Array, labels: Array | None) -> Array:
        return answers if labels is None else labels

    def mark(self, answers: Array, truth: Array) -> Array:
        """For each column: its rows, their mean, and the sums of squares around that and of the errors."""
        want, got = (x.astype(np.float64) for x in aligned(truth, answers))
        mean = want.sum(0) / max(len(want), 1)
        return np.stack([0 * mean + len(want), mean, np.square(want - mean).sum(0), np.square(got - want).sum(0)])

    def score(self, marks: Sequence[Array]) -> float:
        rows, means, spreads, errors = np.stack(marks, axis=1)
        mean = (rows * means).sum(0) / np.maximum(rows.sum(0), 1)
        total = (spreads + rows * np.square(means - mean)).sum(0)
        varies = total > 1e-20 * rows.sum(0) * np.square(mean)
        unexplained = np.mean(errors.sum(0)[varies] / total[varies]) if varies.any() else float(errors.any())
        return float(100 * (1 - unexplained)) if np.isfinite(unexplained) else -np.inf


@dataclass(frozen=True)
class NDCG(Measure):
    """Labels have a row for each candidate: its query, and its relevance or NaN. Without relevance, the candidate
    that the float model puts in place n has a gain of 1/n."""

    name = f"nDCG@{TOP}"
    output: str

    def answers(self, outputs: Feed) -> Array:
        """[lists or candidates, scores]"""
        scores = np.atleast_1d(outputs[self.output]).astype(np.float64)
        scores = scores.reshape(len(scores), np.prod(scores.shape[1:], dtype=int))
        return scores[:, 1:] - scores[:, :1] if scores.shape[1] == 2 else scores  # two classes: irrelevant, relevant

    def truth(self, answers: Array, labels: Array | None) -> Array:
        """For each candidate: its query, its merit, and whether that is only the float model's score."""
        queries, relevance = np.full((2, answers.size), [[0], [np.nan]]) if labels is None else labels.T
        return np.stack([queries, np.where(np.isnan(relevance), answers.ravel(), relevance), np.isnan(relevance)], 1)

    def mark(self, answers: Array, truth: Array) -> Array:
        return np.column_stack([truth, answers.ravel() if answers.size == len(truth) else np.zeros(len(truth))])

    def compare(self, reference: Feed, result: Feed, labels: Array | None) -> Marks:
        want, got = self.answers(reference), self.answers(result)
        truth, own = (self.truth(want, x) for x in (labels, None if labels is None else labels * [1, np.nan]))
        return Marks(self.mark(want, truth), self.mark(got, truth), self.mark(got, own), not truth[:, 2].any())

    def score(self, marks: Sequence[Array]) -> float:
        rows, discounts, found = np.concatenate(marks), 1 / np.log2(np.arange(TOP) + 2), []
        for query in np.unique(rows[:, 0]):
            _, gains, unlabelled, scores = rows[rows[:, 0] == query].T
            if unlabelled.any():
                gains = 1 / (1 + np.argsort(np.argsort(-gains, kind="stable")))
            got, best = (gains[np.argsort(-x, kind="stable")][:TOP] @ discounts[: len(gains)] for x in (scores, gains))
            if best > 0:
                found.append(got / best * np.isfinite(scores).all())
        return float(100 * np.mean(found or 1))

    def step(self, marks: Sequence[Array]) -> float:
        return SWAP / max(len(np.unique(np.concatenate(marks)[:, 0])), 1)

    def total(self, marks: Sequence[Marks], groups: Array) -> Points:
        """The candidates of one query are one observation."""
        queries = np.unique([x.before[:1, 0].sum() for x in marks], return_inverse=True)[1]
        return super().total(marks, queries if 0 < queries.max() < groups.max() else groups)
