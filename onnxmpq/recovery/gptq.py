"""Error-compensated rounding: GPTQ (Frantar et al., 2022), with bias correction.

Columns are rounded one at a time, most important first, and each makes up for the errors of those before it. Write
the curvature as H = (A + I)·D·(A + I)ᵀ with A strictly upper triangular. Then

    ŵₖ = round(wₖ + Σ_{j<k} (wⱼ − ŵⱼ)·Aⱼₖ)

which is GPTQ's result from one Cholesky factor and no inverse. Where a bias can take up the mean error, H is centred.
"""

from collections.abc import Sequence

import numpy as np

from onnxmpq.formats import Array, Grid
from onnxmpq.quant.encoding import Encoding, choose_scales, row_chunks
from onnxmpq.recovery.curvature import Curvature

DAMPING = 0.3
BLOCK = 16  # columns between two matrix products
PANEL = 128
PIECE = 1 << 20  # weights per pass


def round_compensated(
    matrix: Array, grids: Sequence[Grid], curvature: Curvature, has_bias: bool, scales: Sequence[Array] = ()
) -> list[Encoding]:
    """The scales are chosen here, unless they are given."""
    groups, (rows, columns) = len(curvature.mean), matrix.shape
    order, feedback, mean, importance = _factorise(curvature, has_bias)
    by_row = np.repeat(importance, rows // groups, axis=0) if groups > 1 else importance
    scales = scales or choose_scales(matrix, grids, by_row, curvature.row_gains)
    by_group = (len(grids), groups, rows // groups)
    codes, shifts = np.empty((*by_group, columns), np.int8), np.empty(by_group, np.float32)
    low, high = np.array([[grid.low, grid.high] for grid in grids], np.float32).T[..., None, None]
    blocks, restore = max(s.shape[1] for s in scales), np.argsort(order)

    # All the grids advance together, as [grids, groups, columns, rows]. Each has matrix products of its own, so that
    # its result does not depend on which others are wanted.
    for part in row_chunks(rows // groups, groups * columns, PIECE):
        w = np.repeat(matrix.reshape(groups, -1, columns)[:, part].swapaxes(1, 2)[None, :, order], len(grids), axis=0)
        steps = [np.repeat(s.reshape(groups, -1, s.shape[1])[:, part], blocks // s.shape[1], axis=2) for s in scales]
        rounded = _sweep(w, feedback, np.stack(steps).swapaxes(2, 3).copy(), order // (columns // blocks), low, high)
        codes[:, :, part] = rounded[:, :, restore].swapaxes(2, 3)
        shifts[:, :, part] = (mean[:, None, order] @ w)[:, :, 0]
    codes, shifts = codes.reshape(len(grids), rows, columns), shifts.reshape(len(grids), rows)
    return [Encoding(grid, codes[i], scales[i], shifts[i] if has_bias else None) for i, grid in enumerate(grids)]


def _factorise(curvature: Curvature, has_bias: bool) -> tuple[Array, Array, Array, Array]:
    """The order of the columns, Aᵀ in that order, the mean input that the bias answers for, and H's diagonal."""
    h, mean = curvature.second_moments, curvature.mean * has_bias
    diagonal = np.maximum(h.diagonal(0, 1, 2) - mean**2, 0)
    size = np.maximum(diagonal.mean(axis=1, keepdims=True), 1e-30)
    order = np.argsort(-(diagonal / size).sum(axis=0), kind="stable")
    # The fewer vectors per column H was summed from, the less its correlations are to be trusted.
    damping = 0.003 + DAMPING * len(order) / max(curvature.count, 1)
    ridge, back = damping * diagonal + 0.003 * size + 1e-4 * mean**2, order[::-1]
    work = np.empty_like(h)
    for rows in row_chunks(
        len(order), h.size // len(order)
    ):  # a piece at a time, for H may be most of the memory in use
        centred = h[:, back[rows]].take(back, 2) - mean[:, back[rows], None] * mean[:, None, back]
        np.divide(centred, size[..., None], out=work[:, rows])
    np.einsum("gii->gi", work)[:] += (ridge / size)[:, back]
    if len(work) > 1:
        work = np.linalg.cholesky(work, upper=True)
    else:
        _cholesky_in_place(work[0])
    work /= work.diagonal(0, 1, 2)[..., None].copy()
    flat, half = work.reshape(len(work), -1), work[0].size // 2
    for part in row_chunks(half, len(work)):  # reverses both axes
        near, far = flat[:, part], flat[:, ::-1][:, part]
        near[:], far[:] = far.copy(), near.copy()
    return order, work, mean, diagonal / size + 1e-3


def _cholesky_in_place(h: Array) -> None:
    """Leaves U, with UᵀU = H, in the upper triangle. LAPACK's wrappers would copy H, or hold the interpreter lock."""
    for rows in row_chunks(len(h), 1, PANEL):
        panel = h[rows, rows.start :]
        panel -= h[: rows.start, rows].T @ h[: rows.start, rows.start :]
        lower = np.linalg.cholesky(panel[:, : len(panel)].astype(np.float64))
        panel[:] = np.linalg.inv(lower).astype(h.dtype) @ panel


def _sweep(w: Array, feedback: Array, steps: Array, block_of: Array, low: Array, high: Array) -> Array:
    """The codes. `w` is overwritten with w − ŵ."""
    codes, inverse = np.empty(w.shape, np.int8), 1 / steps

    def solve(start: int, stop: int, wanted: Array) -> None:
        """Round these columns. `wanted` is their values with the feedback from all earlier columns."""
        if stop - start > BLOCK:
            half = (stop - start) // 2
            solve(start, start + half, wanted[:, :, :half])
            wanted[:, :, half:] += (
                feedback[:, start + half : stop, start : start + half] @ w[:, :, start : start + half]
            )
            solve(start + half, stop, wanted[:, :, half:])
            return
        for k in range(start, stop):
            value = (feedback[:, k, None, start:k] @ w[:, :, start:k])[:, :, 0]
            value += wanted[:, :, k - start]
            value *= inverse[:, :, block_of[k]]
            np.minimum(np.maximum(np.rint(value, out=value), low, out=value), high, out=value)
            codes[:, :, k] = value
            value *= steps[:, :, block_of[k]]
            w[:, :, k] -= value

    solve(0, w.shape[2], w.copy())
    return codes
