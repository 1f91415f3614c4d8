"""Weights and activations as integers with scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from onnxmpq.formats import Array, Grid, Levels

SCALE_TYPE = ml_dtypes.bfloat16  # scales are rounded to this before the weights are, so storing them short is free
CLIPS = np.geomspace(0.12, 1.0, 28)  # candidate ends of the grid, as shares of a row's largest magnitude
CLIPPING_PENALTY = 3  # clipping errors all point inward and so add up, where rounding errors cancel
SCALE_AT_NO_BITS = 4.4  # a Rice code takes about b bits for a bell-shaped row when its scale is this × rms / 2^b
MAX_SCALE = 2.5  # × rms; a coarser row would save almost nothing more
BINS = 256
UNCLIPPED_BITS = 7  # from here on, clipping gains nothing
CHUNK = 1 << 18  # values per pass, so that temporaries stay in cache
MIN_SPAN = 1e-6


@dataclass(frozen=True, eq=False)
class Encoding:
    """A weight matrix, one row per output channel, on a grid."""

    grid: Grid
    codes: Array  # [rows, columns]: int8, or a small float type
    scales: Array  # float32 [rows, blocks]
    bias_shift: Array | None = None  # cancels the rounding's mean effect on each output channel

    def values(self, rows: slice | Array = slice(None)) -> Array:
        codes, scales = self.codes[rows], self.scales[rows]
        return np.multiply(codes.reshape(*scales.shape, -1), scales[..., None], dtype=np.float32).reshape(codes.shape)


@dataclass(frozen=True)
class Range:
    """The interval, always holding zero, that an activation's integers cover."""

    low: float
    high: float

    def grid(self, levels: Levels) -> tuple[np.float32, int]:
        """The scale and the zero point."""
        if levels.symmetric:
            return np.float32(max(self.high, -self.low, MIN_SPAN) / levels.high), 0
        scale = max(self.high - self.low, MIN_SPAN) / (levels.high - levels.low)
        return np.float32(scale), levels.low + round(-self.low / scale)

    def rounded(self, x: Array, levels: Levels) -> Array:
        scale, zero = self.grid(levels)
        inside = np.clip(x / scale, levels.low - zero, levels.high - zero)
        return (inside.astype(levels.dtype).astype(np.float32) if levels.floating else np.rint(inside)) * scale


def rounded_by_row(x: Array) -> Array:
    """What dynamic quantization makes of an input: each row on its own symmetric 8-bit grid."""
    scale = np.maximum(np.abs(x).max(-1, keepdims=True, initial=0), MIN_SPAN) / 127
    return np.rint(x / scale) * scale


def row_chunks(rows: int, columns: int, size: int = CHUNK) -> list[slice]:
    count = max(size // columns, 1)
    return [slice(start, min(start + count, rows)) for start in range(0, rows, count)]


def round_nearest(
    matrix: Array, grids: Sequence[Grid], importance: Array | None = None, mean: Array | None = None
) -> list[Encoding]:
    """With the `mean` input of each group of rows, the bias makes up for the rounding's mean effect."""
    encodings, shifts = [], np.zeros((len(grids), len(matrix)), np.float32)
    for grid, scales, shift in zip(grids, choose_scales(matrix, grids, importance), shifts, strict=True):
        codes = np.empty(matrix.shape, grid.snap(np.zeros(1)).dtype)
        encodings.append(encoding := Encoding(grid, codes, scales, None if mean is None else shift))
        for rows in row_chunks(*matrix.shape):
            w = matrix[rows].astype(np.float32, order="C")
            codes[rows] = grid.snap(w.reshape(*scales[rows].shape, -1) / scales[rows, :, None]).reshape(w.shape)
            if mean is not None:
                groups = np.arange(rows.start, rows.stop) * len(mean) // len(matrix) if len(mean) > 1 else 0
                shift[rows] = np.vecdot(w - encoding.values(rows), mean.astype(np.float32)[groups])
    return encodings


def choose_scales(
    matrix: Array, grids: Sequence[Grid], importance: Array | None = None, row_gains: Array | None = None
) -> list[Array]:
    """Per grid, the scale of each row or block. `importance` weighs the columns, and `row_gains` the rows."""
    scales = _clipped_scales(matrix, [grid for grid in grids if not grid.coded], importance)
    if coded := [grid for grid in grids if grid.coded]:
        scales |= _coded_scales(matrix, coded, row_gains)
    ones = np.ones((len(matrix), 1), np.float32)  # float16 needs no scale
    return [ones if grid.bits == 16 else storable(scales[grid]).reshape(len(matrix), -1) for grid in grids]


def _coded_scales(matrix: Array, grids: Sequence[Grid], row_gains: Array | None) -> dict[Grid, Array]:
    """These clip nothing. A row's error costs gain·scale², and a bit halves a scale, so scale ∝ 1/√gain is best."""
    rms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float32) / matrix.shape[1]).astype(np.float64) + 1e-30
    peak = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    size = rms
    if row_gains is not None and (live := rms > 1e-3 * np.median(rms)).any():
        size = 1 / np.sqrt(row_gains)
        size = size * np.exp(np.mean(np.log(rms / size)[live]))  # the same average rate as scales in proportion to rms
    scales = {grid: np.minimum(size * SCALE_AT_NO_BITS / 2**grid.bits, MAX_SCALE * rms) for grid in grids}
    return {grid: np.maximum(scale, peak / grid.high) for grid, scale in scales.items()}


def _clipped_scales(matrix: Array, grids: Sequence[Grid], importance: Array | None) -> dict[Grid, Array]:
    """The scales that make Σ importance·(w − rounded w)² least.

    One weighted histogram per row prices every clip of every grid, in one matrix product.
    """
    weights = np.broadcast_to(np.float32(1) if importance is None else importance, matrix.shape)
    parts: dict[Grid, list[Array]] = {grid: [] for grid in grids}
    for block in {grid.block for grid in grids}:
        width = block or matrix.shape[1]
        for rows in row_chunks(len(matrix), matrix.shape[1] // width * max(width, BINS)):
            w = matrix[rows].astype(np.float32, order="C").reshape(-1, width)
            peak = np.maximum(np.abs(w).max(axis=1), 1e-30)
            histogram = None
            for grid in (grid for grid in parts if grid.block == block):
                clip = 1.0
                if grid.bits < UNCLIPPED_BITS:
                    histogram = _histogram(w / peak[:, None], weights[rows]) if histogram is None else histogram
                    clip = CLIPS[np.argmin(histogram @ _bin_errors(grid), axis=1)]
                parts[grid].append(peak * clip / grid.high)
    return {grid: np.concatenate(scales) for grid, scales in parts.items()}


def storable(scales: Array) -> Array:
    """Rounded up to `SCALE_TYPE`, so that no weight is clipped by the rounding."""
    return (scales * (1 + 2**-8)).astype(SCALE_TYPE).astype(np.float32)


def _histogram(unit: Array, weights: Array) -> Array:
    bins = np.minimum((unit + 1) * (BINS / 2), BINS - 1).astype(np.intp) + BINS * np.arange(len(unit))[:, None]
    return np.bincount(bins.ravel(), weights.ravel(), BINS * len(unit)).reshape(-1, BINS).astype(np.float32)


@cache
def _bin_errors(grid: Grid) -> Array:
    """[bins, clips]: the mean squared error of a value in each bin of −1…1."""
    x, scale = np.linspace(-1, 1, 8 * BINS)[:, None], CLIPS / grid.high
    codes = np.rint(x / scale)
    kept = np.clip(codes, grid.low, grid.high)
    squares = np.square(kept * scale - x) * np.where(kept == codes, 1, CLIPPING_PENALTY)
    return squares.reshape(BINS, 8, -1).mean(axis=1).astype(np.float32)
