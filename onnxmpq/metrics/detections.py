"""A detector's error and its mAP. Rows are matched by their boxes, since near ties in a sorted list swap places."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.boxes import MAX_LISTED, Layout, Rows, overlaps
from onnxmpq.metrics.distances import TINY, signs
from onnxmpq.metrics.losses import Distance, Loss
from onnxmpq.metrics.measures import Measure

LOST = 0.25  # the error of a row with no match, and the most of any: as of a box with each edge a quarter off
CONFIDENT = 0.5  # the score from which the float model's detections are the truth, unless it is seldom that sure
SAME_OBJECT = 0.7  # the IoU at which a grid's weaker candidate is suppressed
# As COCO has them:
MAX_DETECTIONS = 100
OVERLAPS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Displacement(Loss):
    """The squared moves of a row's score, and of its edges as shares of its box. Rows weigh by their scores."""

    counts_labels = False
    layout: Layout
    least: float  # the score at which a row weighs nothing, since it may as well be cut off
    weight: float  # of a picture's rows, on average

    @classmethod
    def fit(cls, layout: Layout, references: Sequence[Feed]) -> Self:
        scores = [layout.rows(picture).scores for x in references for picture in layout.table(x)]
        least = max(float(np.concatenate(scores).min()), 0) * (max(map(len, scores)) > 1)
        return cls(layout, least, max(float(np.mean([np.square((x - least).clip(0)).sum() for x in scores])), TINY))

    @property
    def outputs(self) -> Sequence[str]:
        return self.layout.outputs

    def matched(self, reference: Feed, result: Feed) -> Feed:
        """A row with no match counts in the error, and not as noise."""
        want, got = self.layout.table(reference), self.layout.table(result)
        if not np.isfinite(got).all():
            return result
        for picture, other in zip(want, got, strict=False):
            mine, theirs = _pairs(self.layout.rows(picture), self.layout.rows(other))
            picture[mine] = other[theirs]
        return {**result, **self.layout.split(want, reference)}

    def compare(self, reference: Feed, result: Feed) -> Distance:
        errors = []
        for pictures in zip(self.layout.table(reference), self.layout.table(result), strict=False):
            want, got = map(self.layout.rows, pictures)
            mine, theirs = _pairs(want, got)
            a, b = want.at(mine), got.at(theirs)
            moves = np.square((b.corners - a.corners) / _sizes(a)).sum(-1) + np.square(b.scores - a.scores)
            strays = np.delete(self._weights(want), mine).sum() + np.delete(self._weights(got), theirs).sum()
            errors.append(np.maximum(self._weights(a), self._weights(b)) @ np.minimum(moves, LOST) + LOST * strays / 2)
        error = float(np.mean(errors or 0))
        return Distance(error, error, len(errors))

    def slope(self, reference: Feed, result: Feed, labels: Array | None) -> Feed:
        table, known = self.layout.table(result), {name: y for name, y in reference.items() if name in result}
        for picture, other in zip(table, self.layout.table(known), strict=True):
            got, want = self.layout.rows(picture), self.layout.rows(other)
            mine, theirs = _pairs(got, want)
            a, b, weights = want.at(theirs), got.at(mine), 2 * self._weights(want)[theirs] / len(table)
            at_corners = weights[:, None] * (b.corners - a.corners) / np.square(_sizes(a))
            slopes = self.layout.gradient(picture[mine], at_corners, weights * (b.scores - a.scores))
            picture[:], picture[mine] = 0, slopes
        return self.layout.split(table, result)

    def probe(self, values: Feed, rng: np.random.Generator) -> Feed:
        table = self.layout.table(values)
        for picture in table:
            rows = self.layout.rows(picture)
            sizes = np.sqrt(2 * self._weights(rows) / len(table))
            at_corners = signs(rows.corners, rng) * sizes[:, None] / _sizes(rows)
            picture[:] = self.layout.gradient(picture, at_corners, signs(sizes, rng) * sizes)
        return self.layout.split(table, values)

    def _weights(self, rows: Rows) -> Array:
        return np.square((rows.scores - self.least).clip(0)) / self.weight


@dataclass(frozen=True)
class MeanAP(Measure):
    """COCO's, over IoU from 0.5 to 0.95. Labels have a row for each object: picture, four corners, class, crowd."""

    name, default_change = "mAP", 20.0
    layout: Layout
    confident: float

    @classmethod
    def fit(cls, layout: Layout, references: Sequence[Feed]) -> Self:
        best = [layout.rows(picture).scores.max() for x in references for picture in layout.table(x) if len(picture)]
        return cls(layout, min(CONFIDENT, float(np.median(best))))

    def answers(self, outputs: Feed) -> list[Rows]:
        return [_listed(self.layout.rows(picture)) for picture in self.layout.table(outputs)]

    def truth(self, answers: list[Rows], labels: Array | None) -> Array:
        if labels is not None:
            return labels
        sure = [rows.at(rows.scores >= self.confident) for rows in answers]
        parts = [
            np.c_[np.full(len(x.scores), i), x.corners, x.classes, np.zeros(len(x.scores))] for i, x in enumerate(sure)
        ]
        return np.concatenate([np.zeros((0, 7)), *parts])

    def classes(self, answers: list[Rows]) -> Array:
        return np.unique(self.truth(answers, None)[:, 5])

    def mark(self, answers: list[Rows], truth: Array) -> Array:
        """For each detection: its class, its score, and at each IoU 1 for a hit, 0 for a miss or NaN in a crowd.
        For each object: its class, and NaN as its score."""
        objects = truth[truth[:, 6] == 0, 5]
        marks = [np.c_[objects, np.full((len(objects), 1 + len(OVERLAPS)), np.nan)]]
        marks += [np.c_[x.classes, x.scores, _hits(x, truth[truth[:, 0] == i])] for i, x in enumerate(answers)]
        return np.concatenate(marks)

    def score(self, marks: Sequence[Array]) -> float:
        rows, found = np.concatenate(marks), []
        is_object = np.isnan(rows[:, 1])
        ranked = rows[~is_object][np.argsort(-rows[~is_object, 1], kind="stable")]
        for class_, count in zip(*np.unique(rows[is_object, 0], return_counts=True), strict=True):
            outcomes = ranked[ranked[:, 0] == class_, 2:].T
            hits, tries = np.cumsum(outcomes == 1, axis=1), np.cumsum(outcomes >= 0, axis=1)
            precisions = np.c_[hits / np.maximum(tries, 1), np.zeros(len(OVERLAPS))]
            best = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
            found += [p[np.searchsorted(h / count, RECALLS)].mean() for p, h in zip(best, hits, strict=True)]
        return float(100 * np.mean(found or 1))

    def step(self, marks: Sequence[Array]) -> float:
        return 100 / max(sum(int(np.isnan(mark[:, 1]).sum()) for mark in marks), 1)


def _sizes(rows: Rows) -> Array:
    sides = np.abs(rows.corners[:, 2:] - rows.corners[:, :2])
    return np.tile(np.where(sides > 0, np.maximum(sides, 0.01 * sides.max(initial=0)), np.inf), 2)


def _pairs(a: Rows, b: Rows) -> tuple[Array, Array]:
    """The places of rows of one class that are each other's nearest. A grid's rows stay where they are."""
    if len(a.scores) == len(b.scores) > MAX_LISTED or not (len(a.scores) and len(b.scores)):
        return (places := np.arange(min(len(a.scores), len(b.scores)))), places
    same = np.all(a.corners[:, None] == b.corners, axis=-1)  # a box with no area overlaps nothing, not even itself
    shares = np.maximum(overlaps(a.corners, b.corners), same) * (a.classes[:, None] == b.classes)
    mine = np.arange(len(shares))
    apart = np.abs(mine[:, None] - np.arange(len(b.scores)))  # among equal rows, the place decides
    nearness = np.where(shares >= OVERLAPS[0], shares - np.abs(a.scores[:, None] - b.scores) - 1e-9 * apart, -np.inf)
    theirs = nearness.argmax(1)
    mutual = (nearness.argmax(0)[theirs] == mine) & (shares[mine, theirs] >= OVERLAPS[0])
    return mine[mutual], theirs[mutual]


def _listed(rows: Rows) -> Rows:
    """The best first, and of a grid only those that no better one suppresses."""
    is_grid = len(rows.scores) > MAX_LISTED
    rows = rows.at(np.argsort(-rows.scores, kind="stable")[:MAX_LISTED])
    kept = rows.scores > 0
    if is_grid:
        covers = np.triu(
            (overlaps(rows.corners, rows.corners) > SAME_OBJECT) & (rows.classes[:, None] == rows.classes), 1
        )
        for place in np.flatnonzero(covers.any(1)):
            kept &= ~(covers[place] & kept[place])
    return rows.at(np.flatnonzero(kept)[:MAX_DETECTIONS])


def _hits(rows: Rows, objects: Array) -> Array:
    """Each detection in turn takes the free object of its class that it overlaps most."""
    crowds, hits = objects[:, 6] > 0, np.zeros((len(rows.scores), len(OVERLAPS)))
    shares = overlaps(rows.corners.astype(np.float64), objects[:, 1:5], crowds) * (
        rows.classes[:, None] == objects[:, 5]
    )
    free = np.tile(~crowds, (len(OVERLAPS), 1))
    for place in np.flatnonzero(shares.max(1, initial=0) >= OVERLAPS[0]):
        offers = shares[place] * free
        is_hit = offers.max(1) >= OVERLAPS
        free[is_hit, offers.argmax(1)[is_hit]] = False
        hits[place] = np.where(is_hit, 1, np.where((shares[place] * crowds).max() >= OVERLAPS, np.nan, 0))
    return hits
