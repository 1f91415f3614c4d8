"""Price every weight format and every activation range from one backward pass per sample.

With g the gradient that a random probe of the metric's curvature leaves at a tensor, a change δ there costs
½·mean over draws of (g·δ)². For weights, g·δ = ⟨weight gradient, δW⟩, so one gradient prices all the formats.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from onnxmpq.autodiff.factors import factors, weight_gradient
from onnxmpq.autodiff.gradients import Gradients, Pass
from onnxmpq.autodiff.probing import draws
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Grid, Site
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.memory import shed
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap, shards, spread_shards
from onnxmpq.quant.encoding import Encoding, Range, rounded_by_row, row_chunks
from onnxmpq.sensitivity.prices import Prices
from onnxmpq.sensitivity.ranges import RangeHistogram

PIECE = 1 << 18
PRICING = "Pricing formats"


def price_by_gradient(
    gradients: Gradients,
    metric: Metric,
    samples: Sequence[Sample],
    layers: Sequence[Layer],
    encodings: Mapping[str, Sequence[Encoding]],
    seen: Mapping[Site, Range],
    fixed: Mapping[Site, Range],
    dynamic: Collection[str],
    repeats: int,
) -> Prices:
    """Prices for the stores in `encodings` and the tensors in `seen` and `dynamic`, where the gradient reaches them.

    Each tensor gets the cheapest range inside the one that was `seen`, unless its range is `fixed`. Each sample
    is probed `repeats` times.
    """
    stores = {
        store: _Store(sharers, encodings[store])
        for store, sharers in by_store(layers).items()
        if encodings.get(store) and all(layer.output in gradients.reached for layer in sharers)
    }
    ranges = {name: range_ for (name, _), range_ in seen.items() if name in gradients.reached}
    dynamic = [name for name in dynamic if name in gradients.reached]
    if not (stores or ranges or dynamic):
        return Prices()
    jobs = [(turn, shard) for turn in range(repeats) for shard in shards(samples)]
    count, sites = repeats * len(samples), [site for site in seen if site[0] in ranges]
    parts = list(spread_shards(partial(_sums, gradients, metric, stores, ranges, dynamic), jobs, PRICING, count))

    def cheapest(site: Site) -> tuple[Range, float]:
        sums = [row for part in parts for row in part.histograms[site[0]].sums]
        return RangeHistogram(ranges[site[0]], sums).price(site[1], fixed.get(site))

    best = dict(zip(sites, pmap(cheapest, sites), strict=True))
    means = {name: np.sum([part.weights[name] for part in parts], axis=0) / count for name in stores}
    return Prices(
        {name: store.prices(means[name]) for name, store in stores.items()},
        {site: range_ for site, (range_, _) in best.items()},
        {site: price for site, (_, price) in best.items()},
        {name: sum(part.dynamic[name] for part in parts) / count for name in dynamic},
    )


class _Sums(NamedTuple):
    weights: dict[str, Array]
    histograms: dict[str, RangeHistogram]
    dynamic: dict[str, float]


def _sums(
    gradients: Gradients,
    metric: Metric,
    stores: Mapping[str, "_Store"],
    ranges: Mapping[str, Range],
    dynamic: Collection[str],
    job: tuple[int, Sequence[Sample]],
) -> _Sums:
    weights = {name: np.zeros(len(store.encodings)) for name, store in stores.items()}
    sums = _Sums(weights, {name: RangeHistogram(seen) for name, seen in ranges.items()}, dict.fromkeys(dynamic, 0.0))

    def add_store(name: str, bundle: list[Pass]) -> None:
        sums.weights[name] += stores[name].costs(bundle)

    def add_activation(name: str, bundle: list[Pass]) -> None:
        for draw in bundle:
            x, g = draw.values[name], draw.grads[name]
            if name in ranges:
                sums.histograms[name].add(x, g)
            if name in dynamic:
                sums.dynamic[name] += 0.5 * float(np.square(np.vecdot(g, rounded_by_row(x) - x)).sum())

    for bundle in draws(gradients, metric, job[1], PRICING, turn=job[0]):
        tasks = [partial(add_store, name, bundle) for name in sorted(stores, key=lambda name: -stores[name].size)]
        tasks += [partial(add_activation, name, bundle) for name in {*ranges, *dynamic}]
        list(pmap(operator.call, tasks))
    return sums


class _Store:
    """One store's weights, and its encodings."""

    def __init__(self, layers: Sequence[Layer], encodings: Sequence[Encoding]) -> None:
        self.layers, self.encodings, self.size = layers, encodings, layers[0].array.size

    @cached_property
    def matrix(self) -> Array:
        return self.layers[0].matrix

    def costs(self, bundle: list[Pass]) -> Array:
        """Σ ½(g·δ)² over the draws, for each encoding.

        Leaving out the terms between rows gives a steadier estimate, but misses errors that line up. Take both.
        """
        terms = sum(self._terms(layer, bundle) for layer in self.layers)
        shed(self.size * len(self.encodings))
        whole = np.square(np.sum(terms, axis=0, dtype=np.float64)).sum(axis=1)
        return 0.25 * (whole + np.square(terms, dtype=np.float64).sum(axis=(0, 2)))

    def prices(self, prices: Array) -> dict[Grid, float]:
        bits, coded = np.array([(e.grid.bits, e.grid.coded) for e in self.encodings]).T
        if np.count_nonzero(ladder := (coded > 0) & (prices > 0)) > 4:  # on a smooth curve, but for the noise
            prices[ladder] = np.exp(Polynomial.fit(bits[ladder], np.log(prices[ladder]), 3)(bits[ladder]))
        return {encoding.grid: float(price) for encoding, price in zip(self.encodings, prices, strict=True)}

    def _errors(self, rows: slice | Array) -> Array:
        """δW as [rows, encodings, columns]."""
        exact = np.ascontiguousarray(self.matrix[rows])
        errors = np.empty((len(exact), len(self.encodings), exact.shape[1]), np.float32)
        for index, encoding in enumerate(self.encodings):
            np.subtract(encoding.values(rows), exact, out=errors[:, index])
        return errors

    def _terms(self, layer: Layer, bundle: list[Pass]) -> Array:
        """g·δ as [rows, encodings, draws]."""
        terms = np.zeros((layer.rows, len(self.encodings), len(bundle)), np.float32)
        pairs = [(draw.values[layer.input], draw.grads[layer.output]) for draw in bundle]
        if layer.looks_up:
            for index, (ids, g) in enumerate(pairs):
                if ids.size:
                    by_id = np.vecdot(self._errors(ids.ravel()), g.reshape(ids.size, 1, -1))
                    np.add.at(terms[..., index], ids.ravel(), by_id)
            return terms

        # A large matrix's gradients are made a few rows at a time, and used while they are in cache.
        by_rows = layer.is_dense or (layer.kind == "conv" and layer.groups == 1 and layer.array.size > PIECE)
        made = [factors(layer, x, g) if by_rows else weight_gradient(layer, x, g) for x, g in pairs]
        chunks = row_chunks(layer.rows, self.matrix.shape[1], PIECE)
        part = np.empty((len(bundle), chunks[0].stop, self.matrix.shape[1]), np.float32)
        for rows in chunks:
            count = rows.stop - rows.start
            for out, found in zip(part[:, :count], made, strict=True):
                out[:] = found[0][0, rows] @ found[1][0] if by_rows else found[rows]
            terms[rows] = self._errors(rows) @ part[:, :count].transpose(1, 2, 0)
        shifts = {index: e.bias_shift for index, e in enumerate(self.encodings) if e.bias_shift is not None}
        if shifts and layer.bias:
            by_channel = (np.moveaxis(g, layer.channel_axis, 0).reshape(layer.rows, -1) for _, g in pairs)
            sums = np.stack([g.sum(axis=1) for g in by_channel], axis=1)
            for index, shift in shifts.items():
                terms[:, index] += shift[:, None] * sums
        return terms
