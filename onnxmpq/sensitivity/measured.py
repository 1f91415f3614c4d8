"""EvoQ's sensitivity: change one thing, leave all else in float, and measure the outputs.

Only the part of the graph after the change runs again. This is the oracle for the gradient prices, and it stands in
for them ahead of an operator that has no gradient rule.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed, Site
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.model import Model, Seen, reads
from onnxmpq.graph.surgery import cut, downstream
from onnxmpq.metrics import Metric, Tally
from onnxmpq.parallel import pmap
from onnxmpq.progress import track
from onnxmpq.quant.encoding import Encoding, Range, rounded_by_row
from onnxmpq.runtime.session import Session
from onnxmpq.sensitivity.prices import Prices

RUINED = 1e6  # the price of a change after which an output is not finite
DISCRETE_WEIGHT = 0.05  # so that integer outputs reach their default limit when float outputs would

Change = Callable[[Feed], Feed]  # from the float values to the replacements


def price_by_measuring(
    model: Model,
    traced: Mapping[str, Seen],
    metric: Metric,
    samples: Sequence[Sample],
    references: Sequence[Sample],
    layers: Sequence[Layer],
    encodings: Mapping[str, Sequence[Encoding]],
    ranges: Mapping[Site, Range],
    dynamic: Collection[str],
) -> Prices:
    """Prices for the stores in `encodings` and the tensors in `ranges` and `dynamic`."""

    def measure(changed: Collection[str], changes: Sequence[Change]) -> list[float]:
        affected = downstream(model, changed)
        later = [node for node in model.nodes if not affected.isdisjoint(reads(node))]
        needed = {*changed, *(name for node in later for name in reads(node) if name not in affected)}
        border = sorted(name for name in needed if name in model.producer and name in traced)
        given = {name: traced[name].dtype for name in (*border, *changed)}
        after = Session(cut(model, [name for name in model.outputs if name in affected], given))
        before = Session(cut(model, border)) if border else None

        def run(index: int) -> list[Tally]:
            feed, reference = samples[index].load(), references[index].load()
            values = feed | (before.run(feed) if before else {})
            return [metric.compare(reference, reference | after.run(values | change(values))) for change in changes]

        totals = map(metric.total, zip(*pmap(run, range(len(samples))), strict=True))
        return [min(quality.guide + DISCRETE_WEIGHT * quality.discrete_mismatch, RUINED) for quality in totals]

    def weights(sharers: Sequence[Layer], encoding: Encoding) -> Change:
        values = {x.weight: np.ascontiguousarray(x.laid_out(encoding.values()), x.array.dtype) for x in sharers}
        return lambda _: values

    def activations(name: str, rounded: Callable[[Array], Array]) -> Change:
        return lambda values: {name: rounded(values[name])}

    prices, stores = Prices(ranges=dict(ranges)), by_store(layers)
    tensors = dict.fromkeys([*(name for name, _ in ranges), *dynamic])
    jobs = [(True, name) for name in encodings] + [(False, name) for name in tensors]
    for is_store, name in track(jobs, "Measuring layers", len(jobs)) if jobs else ():
        if is_store:
            changes = [weights(stores[name], encoding) for encoding in encodings[name]]
            errors = measure({layer.weight for layer in stores[name]}, changes)
            prices.weights[name] = {e.grid: error for e, error in zip(encodings[name], errors, strict=True)}
            continue
        sites = [site for site in ranges if site[0] == name]
        roundings: list[Callable[[Array], Array]] = [partial(ranges[site].rounded, levels=site[1]) for site in sites]
        roundings += [rounded_by_row] if name in dynamic else []
        errors = measure([name], [activations(name, rounded) for rounded in roundings])
        prices.static.update(zip(sites, errors, strict=False))
        if name in dynamic:
            prices.dynamic[name] = errors[-1]
    return prices
