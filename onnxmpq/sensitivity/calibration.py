"""Streaming statistics of activations. Memory holds a few numbers per channel, however many samples pass."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from onnxmpq.data.samples import Sample
from onnxmpq.graph.model import Model
from onnxmpq.graph.surgery import cut
from onnxmpq.parallel import pmap, shards, spread_shards
from onnxmpq.quant.statistics import Statistics
from onnxmpq.runtime.session import Session

CALIBRATING = "Calibrating"


def calibrate(model: Model, axes: Mapping[str, int | None], *sets: Sequence[Sample]) -> list[dict[str, Statistics]]:
    """For each set of samples: statistics of each tensor in `axes`, per channel along that axis or, for None, whole."""
    if not axes:
        return [{} for _ in sets]
    observe = partial(_observe, Session(cut(model, axes)), axes)
    owners, jobs = zip(*((owner, shard) for owner, own in enumerate(sets) for shard in shards(own)), strict=True)
    found: list[dict[str, Statistics]] = [{} for _ in sets]
    for owner, part in zip(owners, spread_shards(observe, jobs, CALIBRATING, sum(map(len, sets))), strict=True):
        found[owner] = merged(found[owner], part) if found[owner] else part
    return found


def merged(first: Mapping[str, Statistics], second: Mapping[str, Statistics]) -> dict[str, Statistics]:
    return {name: statistics + second[name] for name, statistics in first.items()}


def _observe(session: Session, axes: Mapping[str, int | None], samples: Sequence[Sample]) -> dict[str, Statistics]:
    def one(sample: Sample) -> dict[str, Statistics]:
        return {name: Statistics.of(values, axes[name]) for name, values in session.run(sample.load()).items()}

    return reduce(merged, pmap(one, samples, CALIBRATING))
