"""Learned rounding: AdaRound (Nagel et al., 2020).

Each weight takes the integer below it or the one above, ŵ = step·(below + h(V)), where h is a sigmoid stretched to
−0.1…1.1 and cut to 0…1. Adam minimises

    E‖W·x − Ŵ·x̃‖² + λ·Σ (1 − |2h − 1|^β)

with β annealed from 20 to 2, which lets h move at first and then forces it to 0 or 1. x is the layer's input in the
float model, and x̃ its input once the layers before it are quantized, so each layer also makes up for their errors.

The first term is a quadratic form about the least-squares weights, so it needs second moments and no samples. The
two integers are GPTQ's and its neighbour towards those weights, and a row keeps GPTQ's rounding if that is better.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import solve

from onnxmpq.formats import Array, Grid
from onnxmpq.graph.layers import Layer
from onnxmpq.parallel import pmap
from onnxmpq.quant.encoding import Encoding, row_chunks
from onnxmpq.recovery.adam import Adam
from onnxmpq.recovery.curvature import Curvature, add_products, mirror
from onnxmpq.recovery.gptq import round_compensated

LOW, HIGH = -0.1, 1.1
FIRST_BETA, LAST_BETA = 20.0, 2.0
WARM_UP = 0.1  # of the iterations, without the regulariser
STRENGTH = 0.15  # λ, × the column's own curvature
TRAVEL = 60.0  # the learning rate × the iterations
DAMPING, TRUST = 1.0, 1.0
PIECE = 1 << 17  # weights per job


class Moments:
    """What a layer's inputs in the float and the quantized model have in common."""

    def __init__(self, layer: Layer) -> None:
        self.weights = np.ascontiguousarray(layer.matrix).reshape(layer.groups, -1, layer.columns)
        self.products = np.zeros((layer.groups, layer.columns, layer.columns), np.float32)  # Σ x̃·x̃ᵀ
        self.crossed = np.zeros_like(self.weights)  # Σ W·(x − x̃)·x̃ᵀ
        self.totals, self.count = np.zeros((2, layer.groups, layer.columns)), 0

    def add(self, exact: Array, noisy: Array) -> None:
        """Both are [groups, positions, columns]."""
        add_products(self.products, noisy)
        self.crossed += self.weights @ (exact - noisy).swapaxes(1, 2) @ noisy
        self.totals += exact.sum(axis=1), noisy.sum(axis=1)
        self.count += noisy.shape[1]


def learn_rounding(moments: Moments, grid: Grid, scales: Array, has_bias: bool, iterations: int) -> Encoding:
    w, count = moments.weights, moments.count
    groups, _, columns = w.shape
    exact, noisy = (moments.totals / count * has_bias).astype(np.float32)
    mirror(moments.products)
    second = moments.products / count
    h = second - noisy[:, :, None] * noisy[:, None]
    diagonal = np.einsum("gii->gi", h)
    diagonal += (0.003 + DAMPING * columns / count) * np.abs(diagonal) + 0.003 * diagonal.mean(1, keepdims=True)
    diagonal += 1e-4 * noisy**2 + 1e-20
    crossed = moments.crossed / count - (w @ (exact - noisy)[..., None]) * noisy[:, None]
    best = w + TRUST * solve(h, crossed.swapaxes(1, 2), assume_a="pos", check_finite=False).swapaxes(1, 2)

    curvature = Curvature(second, noisy, count, None)
    (encoding,) = round_compensated(best.reshape(-1, columns), [grid], curvature, has_bias, [scales])
    if iterations and not grid.block:
        h /= diagonal.mean(axis=1)[:, None, None]
        wanted, codes = best / scales.reshape(groups, -1, 1), encoding.codes.reshape(w.shape)
        anneal = partial(_annealed, h=h, grid=grid, iterations=iterations)
        parts = row_chunks(w.shape[1], groups * columns, max(PIECE, 64 * columns))
        found = pmap(lambda rows: anneal(wanted[:, rows], codes[:, rows]), parts)
        encoding = replace(encoding, codes=np.concatenate(list(found), axis=1).reshape(-1, columns))
    shift = w @ exact[..., None] - encoding.values().reshape(w.shape) @ noisy[..., None]
    return replace(encoding, bias_shift=shift.ravel() if has_bias else None)


def _annealed(wanted: Array, start: Array, h: Array, grid: Grid, iterations: int) -> Array:
    """Codes for `wanted`, which is in steps."""
    below = np.clip(start - (wanted < start), grid.low, grid.high - 1).astype(np.float32)
    rest = wanted - below
    share = (np.clip(rest, 0.02, 0.98) - LOW) / (HIGH - LOW)
    v, strength = Adam(np.log(share / (1 - share))), STRENGTH * np.einsum("gii->gi", h)[:, None]
    for progress in np.linspace(-WARM_UP / (1 - WARM_UP), 1, iterations).tolist():
        tanh = np.tanh(0.5 * v.value)
        signed = np.clip((HIGH - LOW) * tanh, -1, 1)  # 2h − 1
        slope = (0.5 * signed + 0.5 - rest) @ h
        if progress >= 0:
            beta = FIRST_BETA + progress * (LAST_BETA - FIRST_BETA)
            slope -= (beta * strength) * signed * np.maximum(np.abs(signed), 0.1) ** np.float32(beta - 2)
        v.step(slope * (1 - tanh * tanh) * (np.abs(signed) < 1), TRAVEL / iterations)

    def loss(codes: Array) -> Array:
        return np.vecdot((codes - wanted) @ h, codes - wanted)[..., None]

    learned = (below + (v.value > 0)).astype(np.int8)
    return np.where(loss(learned) < loss(start), learned, start)
