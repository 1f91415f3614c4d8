"""Round every store on each of its grids, a part of the model at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from onnxmpq.cache import Cache
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed, Grid
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.target import Target
from onnxmpq.memory import shed, spilled
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap, spread
from onnxmpq.prepare.calibration import Calibrated
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.encoding import Encoding, round_nearest
from onnxmpq.recovery.curvature import Curvature, measure_curvature, moment_bytes
from onnxmpq.recovery.gptq import round_compensated

T = TypeVar("T")
EncodingsByGrid = dict[str, dict[Grid, Encoding]]  # by store
Encodings = Mapping[str, Encoding]  # by store
Grids = Mapping[str, Collection[Grid]]

ROUNDING = "Rounding weights"
PART_BYTES = 450_000_000  # of second moments held at once; each part costs a pass over the fitting samples
FLOPS = 40e9  # of one core, for estimates
MAX_COLUMNS = 16_384  # beyond this, one layer's second moments would pass 1 GB


def nearest(base: Calibrated, grids: Grids, correct_bias: bool = True) -> EncodingsByGrid:
    return _rounded(base, grids, {}, correct_bias)


def nearest_on(base: Calibrated, grids: Mapping[str, Grid], correct_bias: bool = True) -> dict[str, Encoding]:
    """For one grid per store."""
    found = nearest(base, {store: [grid] for store, grid in grids.items()}, correct_bias)
    return {store: found[store][grid] for store, grid in grids.items()}


def grids_of(allocation: Allocation, steps: Sequence[Step], target: Target) -> dict[str, Grid]:
    """By store. Layers that share weights take the narrowest range that any of their kernels needs."""
    grids: dict[str, Grid] = {}
    for step in steps:
        if step.layer and (grid := target.grid(step.layer.kind, allocation[step.name])):
            grids[step.layer.store] = min(grid, grids.get(step.layer.store, grid))
    return grids


def compensated(given: ModelAndData, base: Calibrated, grids: Grids, cache: Cache) -> EncodingsByGrid:
    """Each part is a stage of its own, which a run that was killed does not repeat.

    A part's layers are all watched, with or without a grid, so that no store's rounding depends on the others'.
    """
    sizes = {store: sum(map(moment_bytes, x)) * _is_fitted(x) for store, x in by_store(base.layers).items()}
    wanted = (part for part in in_parts(sizes) if any(map(grids.get, part)))
    parts = {cache.under(part): {store: grids.get(store, []) for store in part} for part in wanted}
    found = {stage: stage.read("rounding") for stage in parts}
    missing = [stage for stage in parts if found[stage] is None]
    job = partial(_round_part, base, given.metric, given.samples.fit, given.example)
    results = spread(job, [parts[stage] for stage in missing], ROUNDING)
    for stage, encodings in zip(missing, results, strict=True):
        found[stage] = stage.write("rounding", encodings)
    return {store: by_grid for encodings in found.values() for store, by_grid in encodings.items()}


def compensation_flops(layers: Sequence[Layer], grids: int) -> float:
    """About what the second moments, their factors and the sweeps take."""
    return sum(x.columns**2 * (9.0 * x.columns * x.groups + grids * x.rows) for x in layers if _is_fitted([x]))


def _is_fitted(sharers: Sequence[Layer]) -> bool:
    return all(not layer.is_stored and layer.columns <= MAX_COLUMNS for layer in sharers)


def in_parts(sizes: Mapping[T, int]) -> Iterator[list[T]]:
    """Runs of the keys whose sizes fit in memory together."""
    part, held = list[T](), 0
    for key, size in sizes.items():
        if part and held + size > PART_BYTES:
            yield part
            part, held = [], 0
        part.append(key)
        held += size
    if part:
        yield part


def _round_part(
    base: Calibrated, metric: Metric, samples: Sequence[Sample], example: Feed, grids: Grids
) -> EncodingsByGrid:
    stores = by_store(base.layers)
    fitted = [layer for store in grids if _is_fitted(stores[store]) for layer in stores[store]]
    return _rounded(base, grids, measure_curvature(base.steady, metric, samples, fitted, example) if fitted else {})


def _rounded(
    base: Calibrated, grids: Grids, curvature: dict[str, Curvature], correct_bias: bool = True
) -> EncodingsByGrid:
    """With error compensation for the stores in `curvature`, which this empties."""
    stores = by_store(base.layers)

    def encode(store: str) -> dict[Grid, Encoding]:
        (layer, *others), known = stores[store], curvature.pop(store, None)
        known = None if any(map(base.is_rare, stores[store])) else known
        has_bias, power, mean = bool(layer.bias) and not others, *_input_moments(layer, base)
        swept = [grid for grid in sorted(grids[store]) if known and not grid.floating]
        plain = [grid for grid in sorted(grids[store]) if grid not in swept]
        encodings = round_nearest(layer.matrix, plain, power, mean if has_bias and correct_bias else None)
        if known and swept:
            encodings += round_compensated(layer.matrix, swept, known, has_bias)
        shed(layer.array.nbytes)
        return {encoding.grid: replace(encoding, codes=spilled(encoding.codes, 1 << 18)) for encoding in encodings}

    largest_first: Sequence[str] = sorted(filter(grids.get, grids), key=lambda store: -stores[store][0].array.size)
    return dict(zip(largest_first, pmap(encode, largest_first, ROUNDING if curvature else ""), strict=True))


def _input_moments(layer: Layer, base: Calibrated) -> tuple[Array | None, Array | None]:
    """Of what each column multiplies: the mean square, and the mean by group. None where they are not known."""
    seen = base.statistics.get(layer.input)
    if not layer.multiplies or not seen or not seen.can_be_fitted:
        return None, None
    channels = layer.array.shape[layer.convolves] * layer.groups
    if len(seen.power) != channels:
        return None, None
    power, mean = (np.repeat(x, layer.columns * layer.groups // channels) for x in (seen.power, seen.mean))
    return None if layer.groups > 1 else power + 1e-3 * power.mean() + 1e-30, mean.reshape(layer.groups, -1)
