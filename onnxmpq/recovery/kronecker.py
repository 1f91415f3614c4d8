"""A layer's curvature on both sides: a change Δ in its weights costs about tr(G·Δ·H·Δᵀ).

H is the second moment of the layer's input, weighted by how much each position matters, and G that of the gradient at
its output. GPTQ knows H alone, so only the columns of a row make up for each other. With G, so do the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxmpq.autodiff.factors import count_positions, input_rows
from onnxmpq.autodiff.gradients import Pass
from onnxmpq.autodiff.probing import draws, probed_gradients
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed, Grid
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap
from onnxmpq.quant.encoding import Encoding
from onnxmpq.recovery.curvature import VECTORS_PER_PRODUCT, Curvature, add_products, mirror, steadier
from onnxmpq.recovery.gptq import Factors, round_with

VECTORS_PER_SIDE, MIN_POSITIONS = 24, 8  # the second is per sample
MAX_ROWS = 4096  # for a wider layer, G is taken as diagonal
DAMPING = 0.7  # of G
BLOCKS = 16  # of rows; those of one block are rounded together


@dataclass(frozen=True, eq=False)
class Sides:
    inputs: Curvature
    mean: Array  # of the input, unweighted
    gains: Array  # G's diagonal
    correlations: Array | None  # G, scaled to ones on its diagonal


def sides_bytes(layer: Layer) -> int:
    return 4 * (layer.columns**2 + layer.rows**2 * (layer.rows <= MAX_ROWS))


def measure_sides(
    model: Model,
    metric: Metric,
    halves: Sequence[Sequence[Sample]],
    distinct: int,
    layers: Sequence[Layer],
    example: Feed,
) -> dict[Layer, Sides]:
    """`halves` are variations of two different sets of samples, of which there are `distinct` in all."""
    gradients = probed_gradients(model, example, metric, [x.output for x in layers], [x.input for x in layers])
    sums = [_Sums(layer, sum(map(len, halves)), distinct) for layer in layers]
    for half, samples in enumerate(halves):
        for bundle in draws(gradients, metric, samples, "Measuring both sides", turn=half):
            list(pmap(partial(_Sums.add, bundle=bundle, half=half), sums))
    return {part.layer: sides for part, sides in zip(sums, pmap(_Sums.finish, sums), strict=True) if sides}


def round_both_ways(matrix: Array, grid: Grid, scales: Array, factors: Factors, upper: Array, order: Array) -> Encoding:
    """Blocks of rows, in `order`, each making up for those before it. `upper` is U, with G = U·Uᵀ in that order."""
    codes, errors = np.empty(matrix.shape, np.int8), np.empty(matrix.shape, np.float32)
    for block in np.array_split(np.arange(len(matrix)), min(BLOCKS, len(matrix))):
        rows, done = order[block], slice(block[0])
        feedback = np.linalg.solve(upper[np.ix_(block, block)].T, upper[done, block].T).astype(np.float32)
        (found,) = round_with(factors, matrix[rows] + feedback @ errors[done], [grid], [scales[rows]])
        codes[rows], errors[block] = found.codes, matrix[rows] - found.values()
    return Encoding(grid, codes, scales)


class _Sums:
    def __init__(self, layer: Layer, samples: int, distinct: int) -> None:
        self.layer, self.share, rows, columns = layer, distinct / samples, layer.rows, layer.columns
        self.h = np.zeros((1, columns, columns), np.float32)
        self.g = np.zeros((1, rows, rows), np.float32) if rows <= MAX_ROWS else None
        self.gains, self.totals, self.weight = np.zeros((2, rows)), np.zeros((2, columns)), 0.0
        self.count = self.available = 0
        self._per_draw = max(math.ceil(VECTORS_PER_SIDE * max(min(rows, MAX_ROWS), columns) / samples), MIN_POSITIONS)
        self._waiting: list[tuple[Array, Array]] = []
        self._rng = np.random.default_rng(0)

    def add(self, bundle: list[Pass], half: int) -> None:
        layer = self.layer
        for draw in bundle:
            x, g = draw.values[layer.input], draw.grads.get(layer.output)
            positions = np.arange(count_positions(layer, x))
            if g is not None:
                g = np.moveaxis(g, layer.channel_axis, -1).reshape(-1, layer.rows)
                positions = positions[g.any(axis=1)] if layer.is_dense else positions
            self.available += len(positions)
            if len(positions := np.sort(self._rng.permutation(positions)[: self._per_draw])):
                rows = np.zeros((len(positions), 0), np.float32) if g is None else g[positions]
                self.gains[half] += 1 if g is None else np.einsum("ij,ij->j", rows, rows)
                self._waiting.append((input_rows(layer, x, positions)[0], rows))
        if sum(len(x) for x, _ in self._waiting) >= VECTORS_PER_PRODUCT:
            self._flush()

    def finish(self) -> Sides | None:
        self._flush()
        if not (self.weight and np.isfinite(self.h).all() and self.gains.any()):
            return None
        mirror(self.h)
        # Variations of a sample are no new evidence of how the inputs correlate.
        count = min(self.count, math.ceil(self.available * self.share))
        mean = (self.totals[:1] / self.weight).astype(np.float32)
        inputs = Curvature(self.h / np.float32(self.weight), mean, count, None)
        gains, trust = steadier(self.gains)
        sides = Sides(inputs, (self.totals[1] / self.count).astype(np.float32), gains, None)
        if self.g is None or not self.g.any():
            return sides
        mirror(self.g)
        size = np.sqrt(self.g[0].diagonal() + 0.1 * self.g[0].diagonal().mean())
        correlations = self.g[0] / size / size[:, None] * np.float32(trust / (1 + DAMPING))
        np.fill_diagonal(correlations, 1)
        return replace(sides, correlations=correlations)

    def _flush(self) -> None:
        if not self._waiting:
            return
        (x, g), self._waiting = map(np.concatenate, zip(*self._waiting, strict=True)), []
        weights = np.linalg.norm(g, axis=1) if g.size else np.ones(len(x), np.float32)
        add_products(self.h, (x * np.sqrt(weights)[:, None])[None])
        if self.g is not None and g.size:
            add_products(self.g, g[None])
        self.totals += weights @ x, x.sum(axis=0)
        self.weight, self.count = self.weight + float(weights.sum()), self.count + len(x)
