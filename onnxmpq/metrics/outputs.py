"""A float output may join quantities of different scale, such as boxes and scores. Each counts separately."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import TINY, aligned

PART_GAP = 8.0  # slices of one output whose sizes differ by this factor are different quantities
MAX_PART_RUNS = 8  # ...if they come in a few runs, as a concatenation does, and not scattered like dead channels
MIN_MASK_SIDE, MAX_MASK_CLASSES = 8, 256
RAREST = 1e-3  # a class's least share of the pixels, lest a few strays outweigh the rest


@dataclass(frozen=True, eq=False)
class Output:
    """A float output, in one or more parts along `axis`."""

    name: str
    axis: int
    part: Array  # the part of each index along the axis; a single 0 if the output is one part
    power: Array  # each part's mean square

    def by_part(self, values: Array) -> Array:
        if len(self.power) == 1:
            return np.array([values.sum(dtype=np.float64)])
        return np.bincount(self.part, _along(values, self.axis))

    def energy(self, like: Array) -> Array:
        """Each part's power, times the values that it has in such an array."""
        return self.power * np.maximum(np.bincount(self.part) * like.size / len(self.part), TINY)


def describe_output(name: str, values: list[Array]) -> Output:
    """Split an output where its slices along one axis fall into groups of clearly different size."""
    count, shape = max(sum(value.size for value in values), 1), values[0].shape
    steady = [axis for axis in range(1, len(shape)) if all(value.shape[axis] == shape[axis] for value in values)]
    total, sums = 0.0, {axis: np.zeros(shape[axis]) for axis in steady}
    for value in values:
        squares = np.square(aligned(value, value)[0])
        total += squares.sum(dtype=np.float64)
        sums = {axis: sums[axis] + _along(squares, axis) for axis in steady}
    whole = Output(name, 0, np.zeros(1, int), np.array([total / count]))
    for axis in steady if total else ():
        power = sums[axis] * shape[axis] / count
        levels = np.sort(power[power > 0])
        part = np.searchsorted(levels[1:][levels[1:] > PART_GAP**2 * levels[:-1]], power, side="right")
        if part.any() and np.count_nonzero(np.diff(part)) < MAX_PART_RUNS:
            return Output(name, axis, part, np.bincount(part, power) / np.bincount(part))
    return whole


def variation(values: list[Array]) -> Array:
    """The variance between samples at each place. Axes whose size changes, and the batch's, are taken as one place."""
    shape = values[0].shape
    free = tuple(axis for axis in range(len(shape)) if not axis or any(x.shape[axis] != shape[axis] for x in values))
    count = sum(math.prod(x.shape[axis] for axis in free) for x in values)
    mean = sum(aligned(x, x)[0].sum(free, np.float64, keepdims=True) for x in values) / max(count, 1)
    offset = np.asarray(mean, np.float32)
    squares = sum(np.square(aligned(x, x)[0] - offset).sum(free, np.float64, keepdims=True) for x in values)
    return np.asarray(squares / max(count - 1, 1))


def is_mask(name: str, references: Sequence[Feed]) -> bool:
    """Whether an output of labels has a class for each pixel."""
    first = references[0][name]
    if first.dtype.kind not in "biuf" or sum(size >= MIN_MASK_SIDE for size in first.shape[1:]) < 2:
        return False
    return all(x[name].min(initial=0) >= 0 and int(x[name].max(initial=0)) < MAX_MASK_CLASSES for x in references)


def class_weights(name: str, references: Sequence[Feed]) -> Array:
    """By which the pixels that differ add up to the loss in mean IoU, while that is small."""
    masks = (x[name].ravel().astype(np.intp) for x in references)
    counts = np.sum([np.bincount(mask, minlength=MAX_MASK_CLASSES) for mask in masks], axis=0)
    return 1 / np.maximum(counts / counts.sum().clip(1), RAREST) / np.count_nonzero(counts)


def _along(values: Array, axis: int) -> Array:
    return values.sum(tuple(other for other in range(values.ndim) if other != axis), np.float64)
