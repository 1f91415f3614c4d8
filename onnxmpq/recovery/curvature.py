"""The curvature of the output error in a layer's weights: a change δ in a row costs about gain·δ·H·δᵀ.

H is the second moment of the layer's input, as in GPTQ, over the positions that the output feels: padding is left
out. An embedding has no input to speak of, so there H is the second moment of the gradient at its output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxmpq.autodiff.factors import count_positions, input_rows
from onnxmpq.autodiff.gradients import Pass
from onnxmpq.autodiff.probing import draws, probed_gradients
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.model import Model
from onnxmpq.memory import make_room
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap
from onnxmpq.quant.encoding import row_chunks

VECTORS_PER_COLUMN, MIN_VECTORS = 8, 4096  # more positions than this add time and no accuracy
VECTORS_PER_PRODUCT, PANEL = 384, 256
GAIN_FLOOR, TABLE_GAIN_FLOOR = 0.1, 1.0  # × the mean gain; most rows of a table are never seen, yet will be used


@dataclass(frozen=True, eq=False)
class Curvature:
    second_moments: Array  # [groups, columns, columns]
    mean: Array  # [groups, columns]
    count: int  # of the vectors behind them
    row_gains: Array | None  # None where the gradient does not reach, or says little


def measure_curvature(
    model: Model, metric: Metric, samples: Sequence[Sample], layers: Sequence[Layer], example: Feed
) -> dict[str, Curvature]:
    """By store."""
    sums = {layer: _Sums(layer, len(samples)) for layer in layers}
    felt = [layer.output for layer in layers if layer.is_dense or layer.looks_up]
    gradients = probed_gradients(model, example, metric, felt, [layer.input for layer in layers])
    for bundle in draws(gradients, metric, samples, "Measuring curvature"):
        list(pmap(partial(_Sums.add, bundle=bundle), sorted(sums.values(), key=lambda x: -x.products.size)))
    del gradients, bundle
    make_room()
    stores = by_store(layers)
    found = pmap(lambda sharers: _combined([sums.pop(layer) for layer in sharers]), stores.values())
    return {store: curvature for store, curvature in zip(stores, found, strict=True) if curvature}


def steadier(halves: Array) -> tuple[Array, float]:
    """The rows' gains from two halves of the samples, drawn together as far as the halves disagree; and their trust.

    A classifier's head shows why: a few hundred samples touch few of its classes, yet all of them will be used.
    """
    first, second, both = (np.log(x + GAIN_FLOOR * x.mean() + 1e-300) for x in (*halves, halves.sum(axis=0)))
    trust = float(np.clip(1 - np.var(first - second) / max(np.var(first + second), 1e-12), 0, 1))
    return np.exp(both.mean() + trust * (both - both.mean())), trust


def moment_bytes(layer: Layer) -> int:
    return 4 * layer.groups * layer.columns**2


def add_products(products: Array, vectors: Array) -> None:
    """Adds xᵀx for each group. A large matrix gets its lower triangle alone, in place."""
    if len(products) > 1:
        products += vectors.swapaxes(1, 2) @ vectors
        return
    for rows in row_chunks(products.shape[1], 1, PANEL):
        products[0, rows, : rows.stop] += vectors[0, :, rows].T @ vectors[0, :, : rows.stop]


def mirror(products: Array) -> None:
    """Completes what `add_products` summed."""
    for rows in row_chunks(products.shape[1], 1, PANEL):
        products[:, : rows.start, rows] = products[:, rows, : rows.start].swapaxes(1, 2)


class _Sums:
    def __init__(self, layer: Layer, samples: int) -> None:
        self.layer, columns = layer, layer.columns
        self.products = np.zeros((layer.groups, columns, columns), np.float32)
        self.total, self.count = np.zeros((layer.groups, columns)), 0
        self.gains, self._draws = np.zeros((2, layer.rows)), 0  # of every other draw
        self._per_draw = math.ceil(max(VECTORS_PER_COLUMN * columns, min(MIN_VECTORS, 128 * columns)) / samples)
        self._waiting: list[Array] = []
        self._per_product = min(VECTORS_PER_PRODUCT, 2 * columns)  # so that what waits is not much larger than H
        self._rng = np.random.default_rng(0)

    def add(self, bundle: list[Pass]) -> None:
        for draw in bundle:
            self._waiting.append(self._vectors(draw))
            if sum(vectors.shape[1] for vectors in self._waiting) >= self._per_product:
                self.flush()

    def flush(self) -> None:
        """A product is only efficient over many vectors at once."""
        if self._waiting:
            vectors, self._waiting = np.concatenate(self._waiting, axis=1), []
            add_products(self.products, vectors)
            self.total += vectors.sum(axis=1)
            self.count += vectors.shape[1]

    def _vectors(self, draw: Pass) -> Array:
        layer, gains, self._draws = self.layer, self.gains[self._draws % 2], self._draws + 1
        x, g = draw.values[layer.input], draw.grads.get(layer.output)
        if layer.looks_up:
            if g is None:
                return self.products[:, :0]
            g = g.reshape(x.size, layer.columns)
            np.add.at(gains, x.ravel(), np.vecdot(g, g))
            return g[None, g.any(axis=1)]
        positions = np.arange(count_positions(layer, x))
        if g is not None and layer.is_dense:
            g = g.reshape(-1, layer.rows)
            gains += np.einsum("ij,ij->j", g, g)
            positions = positions[g.any(axis=1)]
        if len(positions) > self._per_draw:
            positions = np.sort(self._rng.choice(positions, self._per_draw, replace=False))
        return input_rows(layer, x, positions) if len(positions) else self.products[:, :0]


def _combined(parts: list[_Sums]) -> Curvature | None:
    """One store's curvature. Each layer that reads it counts as much as a like change in it would cost."""
    for part in parts:
        part.flush()
        mirror(part.products)
    count, first = sum(part.count for part in parts), parts[0]
    if not count or any(part.layer.groups != first.layer.groups for part in parts):
        return None
    h, gains = first.products, np.zeros(first.layer.rows)
    for part in parts:
        part.products /= max(part.count, 1)
        power = float(np.einsum("gii->", part.products))
        own = part.gains.sum(axis=0) * (1 if part.layer.looks_up else power)
        if part.layer.looks_up:
            gains += own + own.mean() * TABLE_GAIN_FLOOR
        elif own.any():
            gains += (steady := steadier(part.gains)[0]) * (own.mean() / steady.mean())
        if len(parts) > 1 and power and all(other.gains.any() for other in parts):
            part.products *= own.sum() / power
    for part in parts[1:]:
        h += part.products
    if not np.isfinite(h).all():
        return None
    return Curvature(h, (first.total / count).astype(np.float32), count, gains if gains.all() else None)
