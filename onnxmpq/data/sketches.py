"""A few hundred numbers that stand for an array of any size, and tell which arrays are nearly the same.

There are two ways to be so. Frames of one clip have close values in the same places. Overlapping windows and edited
texts have the same runs of values, wherever those lie.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from onnxmpq.formats import Array

WIDTH = 256  # of a sketch; distances are then right to about a tenth
MAX_RUNS = 4096  # that are looked at in one array
RUN_OF_IDS, RUN_OF_QUANTITIES = 3, 6  # values; so many in a row are seldom the same by chance
MIN_SHARED_RUNS = 4
# Shares of the runs of two arrays that both have. Windows that overlap by half have a third.
ALIKE_OVERLAP, RELATED_OVERLAP = 0.25, 0.08
# Squared distances, as shares of a usual one. Flat rows get less room, since a table's classes form tight clusters.
ALIKE_FRAMES, ALIKE_ROWS, RELATED_DISTANCE = 0.1, 0.02, 0.5
CHANCE = 1e-16  # that two independent rows are alike, were their columns independent; far less than need be, as few are
STEP = 2  # times as far may a frame be from the one before it
GAP = 4  # between a cluster and the rest, against the squared distances to the nearest neighbours inside it
_ODD, _NONE = np.uint32(0x9E3779B1), np.uint32(2**32 - 1)


class Sketch(NamedTuple):
    sums: Array  # of the values, with random signs, which keeps distances. Zeros for ids
    runs: Array  # the least hash of a run of values, in each of WIDTH bins (MinHash)
    spread: float  # the sum of the squared deviations from the array's own mean
    is_flat: bool

    @classmethod
    def of(cls, array: Array) -> Self:
        if array.dtype.hasobject:
            words = " ".join(map(str, array.ravel())).encode(errors="replace")
            return cls(np.zeros(WIDTH), _runs(np.frombuffer(words, np.uint8).astype(np.uint32), 12, False), 0, True)
        if array.dtype.kind in "iu" and array.itemsize >= 4:
            return cls(np.zeros(WIDTH), _runs(array.ravel().astype(np.uint32), RUN_OF_IDS, False), 0, True)
        values = np.zeros(-(-max(array.size, 1) // WIDTH) * WIDTH, np.float32)
        used = np.clip(array.ravel().astype(np.float32, copy=False), -1e12, 1e12, out=values[: array.size])
        sums = np.einsum("ij,ij->j", values.reshape(-1, WIDTH), _signs(len(values)))
        spread = float(used.var()) * used.size if used.size else 0.0
        return cls(sums, _runs(used.view(np.uint32), RUN_OF_QUANTITIES, True), spread, array.squeeze().ndim < 2)


class Likeness(NamedTuple):
    """Of each pair."""

    alike: Array  # one adds little to the other
    related: Array  # they have something in common


def likeness(sketches: Sequence[Sketch], follows: Array) -> Likeness:
    """`follows` marks the pairs that are neighbours in the user's own order."""
    close, overlapping = _closeness(sketches, follows), _overlap(np.stack([x.runs for x in sketches]))
    return Likeness(close.alike | overlapping.alike, close.related | overlapping.related)


def variety(sketches: Sequence[Sketch]) -> float:
    """From 0 to 1: the share of the variance that lies between the arrays, or of the ids' runs that two don't share."""
    sums, runs = np.stack([x.sums for x in sketches], dtype=float), np.stack([x.runs for x in sketches])
    if sums.any():
        within = np.mean([x.spread for x in sketches])
        return float(min(sums.var(axis=0).sum() / within, 1)) if within else float(sums.var(axis=0).any())
    filled = (runs[1:] != _NONE) | (runs[:-1] != _NONE)
    return float((runs[1:] != runs[:-1])[filled].mean()) if filled.any() else 1.0


def components(linked: Array) -> Array:
    """For each item, the first one that a chain of links leads to."""
    first = np.full(len(linked), -1)
    for start in range(len(linked)):
        front = np.array([start] if first[start] < 0 else [], int)
        while len(front):
            first[front] = start
            front = np.flatnonzero(linked[front].any(axis=0) & (first < 0))
    return first


def _closeness(sketches: Sequence[Sketch], follows: Array) -> Likeness:
    sums = np.stack([x.sums for x in sketches], dtype=float)
    if not (varying := np.ptp(sums, axis=0) > 0).any():
        return Likeness(np.zeros_like(follows), np.zeros_like(follows))
    deviations = sums[:, varying].std(axis=0)
    sums = sums[:, varying] / np.maximum(deviations, np.quantile(deviations, 0.75))  # no few columns may outweigh all
    columns = sums.var(axis=0).sum() ** 2 / np.square(sums.var(axis=0)).sum()  # that count
    centred = sums - sums.mean(axis=0)
    squares, sizes = np.vecdot(centred, centred), np.vecdot(sums, sums)
    distances = np.maximum(squares[:, None] + squares - 2 * centred @ centred.T, 0)
    usual = np.quantile(distances, 0.75)
    scale = np.minimum(usual, sizes[:, None] + sizes)  # two faint arrays are not alike for being faint
    limit = min(ALIKE_ROWS if sketches[0].is_flat else ALIKE_FRAMES, CHANCE ** (2 / columns))
    near, related = distances < limit * scale, distances < RELATED_DISTANCE * scale

    # Where few factors lie behind the values, independent samples are near too. But they neither follow one another,
    # nor form clusters that stand apart.
    steps, cluster = distances < STEP * limit * scale, components(near)
    alike = steps & follows & (steps[follows].mean() > (1 + steps.mean()) / 2)
    np.fill_diagonal(distances, np.inf)
    for first in np.flatnonzero(np.bincount(cluster) > 1):
        inside = cluster == first
        pairs, own = np.ix_(inside, inside), distances[inside]
        gap = own[:, ~inside].min(initial=np.inf)
        if related[pairs].all() and gap > max(GAP * own.min(axis=1).max(), STEP * limit * usual):
            alike[pairs] = True
    return Likeness(alike, related)


def _overlap(runs: Array) -> Likeness:
    shared, filled = np.zeros((len(runs), len(runs)), np.uint16), np.zeros(runs.shape, np.float32)
    for column, hashes in enumerate(runs.T):
        _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        filled[:, column] = (hashes != _NONE) & (2 * counts[which] <= len(runs))  # what most have is a template
        rows = np.flatnonzero((counts[which] > 1) & (filled[:, column] > 0))
        shared[np.ix_(rows, rows)] += hashes[rows, None] == hashes[rows]
    counts = filled.sum(axis=1)
    share = shared / np.maximum(counts[:, None] + counts - filled @ filled.T, 1)
    by_chance = 8 * np.median(share)  # with a small alphabet, any two have runs in common
    alike = (share >= ALIKE_OVERLAP + by_chance) & (shared >= MIN_SHARED_RUNS)
    return Likeness(alike, share >= RELATED_OVERLAP + by_chance)


def _runs(words: Array, length: int, without_repeats: bool) -> Array:
    """In a long array, the values themselves decide which runs are looked at, so that a shifted copy has the same."""
    heads = words[: max(len(words) - length + 1, 0)]
    starts = np.flatnonzero(heads * _ODD <= _NONE >> np.uint32((len(heads) // MAX_RUNS).bit_length()))[: 2 * MAX_RUNS]
    values = words[starts + np.arange(length)[:, None]]
    changes = values[1:] != values[:-1]  # padding and background are the same everywhere
    hashes = np.zeros((), np.uint32)
    for row in values[:, changes.all(axis=0) if without_repeats else changes.any(axis=0)]:
        hashes = _mixed(hashes + row)
    least = np.full(WIDTH, _NONE)
    np.minimum.at(least, hashes % WIDTH, hashes)
    return least


def _mixed(words: Array) -> Array:
    for _ in range(2):
        words = (words ^ words >> 15) * _ODD
    return words ^ words >> 16


@lru_cache(2)
def _signs(count: int) -> Array:
    return (1 - 2 * (_mixed(np.arange(count, dtype=np.uint32)) & 1).astype(np.float32)).reshape(-1, WIDTH)
