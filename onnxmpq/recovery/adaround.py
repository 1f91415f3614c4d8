"""Learned rounding: AdaRound (Nagel et al., 2020).

Each weight takes the integer below it or the one above, ŵ = scale·(below + h(V)), where h is a sigmoid stretched to
−0.1…1.1 and cut to 0…1. Adam minimises

    tr(G·Δ·H·Δᵀ) + λ·Σ (1 − |2h − 1|^β),    Δ = Ŵ − W

with β annealed from 20 to 2, which lets h move at first and then forces it to 0 or 1. The paper derives that first
term from the task's loss, and then takes G as diagonal; here it is measured. The two integers are those around a
compensated rounding, which is kept if learning does not beat it.
"""

from dataclasses import replace

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.graph.layers import Layer
from onnxmpq.quant.encoding import Encoding, choose_scales, storable
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.recovery.adam import Adam
from onnxmpq.recovery.gptq import damped, factorise, round_with
from onnxmpq.recovery.kronecker import Sides, round_both_ways

LOW, HIGH = -0.1, 1.1
FIRST_BETA, LAST_BETA = 20.0, 2.0
WARM_UP = 0.1  # of the iterations, without the regulariser
STRENGTH = 0.5  # λ, × each weight's own curvature
TRAVEL = 100.0  # the learning rate × the iterations
SPARE = 0.003  # of a coded layer's bytes, left for the code's length to vary


def learn_rounding(layer: Layer, start: Encoding, sides: Sides, iterations: int) -> Encoding:
    """On the grid of `start`, in no more bytes."""
    w, grid, has_bias = np.ascontiguousarray(layer.matrix), start.grid, bool(layer.bias)
    factors, scales, deviations = factorise(sides.inputs, has_bias), start.scales, np.sqrt(sides.gains)
    order, felt = np.argsort(-deviations * scales.mean(axis=1), kind="stable"), sides.gains
    if (g := sides.correlations) is not None:
        g = g * (deviations[:, None] * deviations / sides.gains.mean())
        upper = np.linalg.cholesky(g[np.ix_(order, order)][::-1, ::-1])[::-1, ::-1]
        felt = np.square(upper.diagonal())[np.argsort(order)]  # what later rows cannot make up for

    def compensated(scales: Array) -> Encoding:
        if g is None:
            return round_with(factors, w, [grid], [scales])[0]
        return round_both_ways(w, grid, scales, factors, upper, order)

    encoding = compensated(choose_scales(w, [grid], row_gains=felt)[0] if grid.coded else scales)
    allowed = (1 - SPARE) * stored_bytes(layer, grid, start.codes)
    for _ in range(2 * grid.coded):  # a bit a weight doubles the scale
        excess = 8 * (stored_bytes(layer, grid, encoding.codes) - allowed) / w.size
        encoding = compensated(storable(encoding.scales * 2**excess / (1 + 2**-8)))
    if iterations and not grid.block:
        h = damped(sides.inputs, has_bias)[0]
        g = (felt[:, None] / felt.mean() if g is None else g).astype(np.float32)
        encoding = replace(encoding, codes=_annealed(w, encoding, g, h, iterations))
    return replace(encoding, bias_shift=(w - encoding.values()) @ sides.mean if has_bias else None)


def _annealed(w: Array, start: Encoding, g: Array, h: Array, iterations: int) -> Array:
    """`g` is G, or its diagonal as a column."""
    grid, relative = start.grid, start.scales / start.scales.mean()
    wanted, is_full = w / start.scales, g.shape[1] > 1
    g = g * relative * (relative.T if is_full else relative)
    g /= (diagonal := g.diagonal()[:, None].copy() if is_full else g.copy()).mean()

    def curved(errors: Array) -> Array:
        return (g @ errors if is_full else g * errors) @ h

    below = np.clip(start.codes - (wanted < start.codes), grid.low, grid.high - 1).astype(np.float32)
    rest, strength = wanted - below, STRENGTH * diagonal / diagonal.mean() * h.diagonal()
    share = (np.clip(rest, 0.02, 0.98) - LOW) / (HIGH - LOW)
    v = Adam(np.log(share / (1 - share)))
    for progress in np.linspace(-WARM_UP / (1 - WARM_UP), 1, iterations).tolist():
        tanh = np.tanh(0.5 * v.value)
        signed = np.clip((HIGH - LOW) * tanh, -1, 1)  # 2h − 1
        slope = curved(0.5 * signed + 0.5 - rest)
        if progress >= 0:
            beta = FIRST_BETA + progress * (LAST_BETA - FIRST_BETA)
            slope -= (beta * strength) * signed * np.maximum(np.abs(signed), 0.1) ** np.float32(beta - 2)
        v.update(slope * (1 - tanh * tanh) * (np.abs(signed) < 1), TRAVEL / iterations)
    learned = (below + (v.value > 0)).astype(np.int8)
    return min(start.codes, learned, key=lambda codes: np.vdot(curved(codes - wanted), codes - wanted))
