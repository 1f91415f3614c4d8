"""Error-compensated rounding: GPTQ (Frantar et al., 2022), with bias correction.

Columns are rounded one at a time, most important first, and each makes up for the errors of those before it. Write
the curvature as H = (A + I)·D·(A + I)ᵀ with A strictly upper triangular. Then

    ŵₖ = round(wₖ + Σ_{j<k} (wⱼ − ŵⱼ)·Aⱼₖ)

which is GPTQ's result from one Cholesky factor and no inverse. Where a bias can take up the mean error, H is centred.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from onnxmpq.formats import Array, Grid
from onnxmpq.quant.encoding import Encoding, choose_scales, row_chunks
from onnxmpq.recovery.curvature import Curvature

DAMPING = 0.3
BLOCK = 16  # columns between two matrix products
PANEL = 128
PIECE = 1 << 20  # weights per pass


class Factors(NamedTuple):
    order: Array  # of the columns
    feedback: Array  # Aᵀ, in that order
    mean: Array | None  # the input that the bias answers for, if there is one
    importance: Array  # H's diagonal


def round_compensated(matrix: Array, grids: Sequence[Grid], curvature: Curvature, has_bias: bool) -> list[Encoding]:
    factors, groups = factorise(curvature, has_bias), len(curvature.mean)
    by_row = np.repeat(factors.importance, len(matrix) // groups, axis=0) if groups > 1 else factors.importance
    return round_with(factors, matrix, grids, choose_scales(matrix, grids, by_row, curvature.row_gains))


def round_with(factors: Factors, matrix: Array, grids: Sequence[Grid], scales: Sequence[Array]) -> list[Encoding]:
    (order, feedback, mean, _), (rows, columns) = factors, matrix.shape
    groups = len(feedback)
    by_group = (len(grids), groups, rows // groups)
    codes, shifts = np.empty((*by_group, columns), np.int8), np.empty(by_group, np.float32)
    low, high = np.array([[grid.low, grid.high] for grid in grids], np.float32).T[..., None, None]
    blocks = max(s.shape[1] for s in scales)
    block_of, restore = order // (columns // blocks), np.argsort(order)

    # All the grids advance together, as [grids, groups, columns, rows]. Each has matrix products of its own, so that
    # its result does not depend on which others are wanted.
    for part in row_chunks(rows // groups, groups * columns, PIECE):
        w = np.repeat(matrix.reshape(groups, -1, columns)[:, part].swapaxes(1, 2)[None, :, order], len(grids), axis=0)
        own = [np.repeat(s.reshape(groups, -1, s.shape[1])[:, part], blocks // s.shape[1], axis=2) for s in scales]
        rounded = _Sweep(w, feedback, np.stack(own).swapaxes(2, 3).copy(), block_of, low, high).codes
        codes[:, :, part] = rounded[:, :, restore].swapaxes(2, 3)
        shifts[:, :, part] = 0 if mean is None else (mean[:, None, order] @ w)[:, :, 0]
    codes, shifts = codes.reshape(len(grids), rows, columns), shifts.reshape(len(grids), rows)
    return [Encoding(grid, codes[i], scales[i], None if mean is None else shifts[i]) for i, grid in enumerate(grids)]


def damped(curvature: Curvature, has_bias: bool, order: Array | None = None, more: float = 0) -> Array:
    """H as it is used: centred, damped, of unit size, and with its columns in `order`."""
    h, mean = curvature.second_moments, curvature.mean * has_bias
    diagonal, size = _diagonal(curvature, has_bias)
    # The fewer vectors per column H was summed from, the less its correlations are to be trusted.
    damping = 0.003 + DAMPING * h.shape[1] / max(curvature.count, 1)
    ridge, result = damping * diagonal + 0.003 * size + 1e-4 * mean**2 + more * size, np.empty_like(h)
    order = np.arange(h.shape[1]) if order is None else order
    for rows in row_chunks(len(order), h.size // len(order)):  # a piece at a time: H may be most of the memory in use
        centred = h[:, order[rows]].take(order, 2) - mean[:, order[rows], None] * mean[:, None, order]
        np.divide(centred, size[..., None], out=result[:, rows])
    np.einsum("gii->gi", result)[:] += (ridge / size)[:, order]
    return result


def _diagonal(curvature: Curvature, has_bias: bool) -> tuple[Array, Array]:
    """H's, and its mean."""
    squares = curvature.second_moments.diagonal(0, 1, 2)
    diagonal = np.maximum(squares - curvature.mean**2 * has_bias, 0)
    # The centred moments of an input that hardly varies are float32's rounding noise.
    return diagonal, diagonal.mean(axis=1, keepdims=True) + 1e-6 * squares.mean(axis=1, keepdims=True) + 1e-30


def factorise(curvature: Curvature, has_bias: bool) -> Factors:
    importance = np.divide(*_diagonal(curvature, has_bias))
    order = np.argsort(-importance.sum(axis=0), kind="stable")
    for more in 0, 1, 1e3, 1e9:  # that noise can leave H indefinite; enough damping gives nearest rounding
        with suppress(np.linalg.LinAlgError):
            work = _cholesky(damped(curvature, has_bias, order[::-1], more))
            break
    work /= work.diagonal(0, 1, 2)[..., None].copy()
    flat, half = work.reshape(len(work), -1), work[0].size // 2
    for part in row_chunks(half, len(work)):  # reverses both axes
        near, far = flat[:, part], flat[:, ::-1][:, part]
        near[:], far[:] = far.copy(), near.copy()
    return Factors(order, work, curvature.mean if has_bias else None, importance + 1e-3)


def _cholesky(groups: Array) -> Array:
    """U, with UᵀU = H, in the upper triangles. A single H is overwritten: LAPACK's wrappers would copy it."""
    if len(groups) > 1:
        return np.linalg.cholesky(groups, upper=True)
    (h,) = groups
    for rows in row_chunks(len(h), 1, PANEL):
        panel = h[rows, rows.start :]
        panel -= h[: rows.start, rows].T @ h[: rows.start, rows.start :]
        lower = np.linalg.cholesky(panel[:, : len(panel)].astype(np.float64))
        panel[:] = np.linalg.inv(lower).astype(h.dtype) @ panel
    return groups


class _Sweep:
    """Rounds `w` into `codes`, and overwrites it with w − ŵ."""

    def __init__(self, w: Array, feedback: Array, scales: Array, block_of: Array, low: Array, high: Array) -> None:
        blocks = [(scale, 1 / scale) for scale in np.split(scales, scales.shape[2], axis=2)]
        self.w, self.feedback, self.scales = w, feedback, [blocks[block] for block in block_of.tolist()]
        self.codes, self.ends = np.empty(w.shape, np.int8), (low[..., None], high[..., None])
        self._solve(0, w.shape[2], w.copy())

    def _solve(self, start: int, stop: int, wanted: Array) -> None:
        """Round these columns. `wanted` is their values with the feedback from all earlier columns."""
        w, feedback, (low, high) = self.w, self.feedback, self.ends
        if stop - start > BLOCK:
            middle = (start + stop) // 2
            self._solve(start, middle, wanted[:, :, : middle - start])
            wanted[:, :, middle - start :] += feedback[:, middle:stop, start:middle] @ w[:, :, start:middle]
            self._solve(middle, stop, wanted[:, :, middle - start :])
            return
        parts = wanted, w[:, :, start:stop], self.codes[:, :, start:stop]
        columns = (np.moveaxis(x[:, :, None], 3, 0) for x in parts)
        for k, value, error, code in zip(range(start, stop), *columns, strict=True):
            scale, reciprocal = self.scales[k]
            value += feedback[:, k, None, start:k] @ w[:, :, start:k]
            value *= reciprocal
            np.minimum(np.maximum(np.rint(value, out=value), low, out=value), high, out=value)
            code[...] = value
            value *= scale
            error -= value
