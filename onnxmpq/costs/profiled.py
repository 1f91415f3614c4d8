"""Carry timings from a device back in a target file, and predict other models from them.

Per class of operator and format, time is fitted as a non-negative sum of an overhead, MACs, weights, values read and
values written. The fit is then corrected by how far it misses the profiled operators of the most similar size.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from onnxmpq.costs.costs import AllowedFormats, Cost, Costs
from onnxmpq.formats import FLOAT, Array
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.hardware.schema import ProfiledOperator
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import Work, Workload

NEIGHBOURS = 6
_REST, _ANY_LAYER, _ANY_OPERATOR = "rest", "any layer", "any operator"


def timings_of(costs: Costs, work: Workload, target: Target) -> Iterator[ProfiledOperator]:
    """One model's measured costs, without its names."""

    def row(of: Work, times: dict[str, float]) -> ProfiledOperator:
        rounded = {name: float(f"{ms:.4g}") for name, ms in times.items()}
        sizes = {"macs": of.macs, "weights": of.weights, "reads": of.reads, "writes": of.writes}
        return ProfiledOperator(op=of.op, latency_ms=rounded, **sizes)

    for name, by_format in costs.steps.items():
        yield row(work.steps[name], {str(target.runs_as(f)): cost["latency_ms"] for f, cost in by_format.items()})
    for name, node in work.rest.items():
        yield row(node, {"float": costs.rest.get(name, {}).get("latency_ms", 0.0)})
    for name in costs.quantize:
        both = {"quantize": costs.quantize[name]["latency_ms"], "dequantize": costs.dequantize[name]["latency_ms"]}
        yield row(_border(work, name), both)
    unowned = sum(cost["latency_ms"] for name, cost in costs.rest.items() if name not in work.rest)
    yield row(_remainder(work), {"float": unowned})


def predict_costs(
    steps: Sequence[Step], allowed: AllowedFormats, work: Workload, target: Target, timings: Sequence[ProfiledOperator]
) -> Costs:
    """A format that the profile never timed on any like operator is left out."""
    samples: dict[tuple[str, str], list[ProfiledOperator]] = defaultdict(list)
    for timing in timings:
        for form in timing.latency_ms:
            for kind in timing.op, _ANY_LAYER if timing.macs else _ANY_OPERATOR:
                samples[kind, form].append(timing)
    fits = {key: _Fit(found, key[1]) for key, found in samples.items()}

    def predict(of: Work, form: str) -> Cost | None:
        fit = fits.get((of.op, form)) or fits.get((_ANY_LAYER if of.macs else _ANY_OPERATOR, form))
        return {"latency_ms": fit.predict(of)} if fit else None

    free = {"latency_ms": 0.0}
    by_step = {}
    for name, formats in allowed.items():
        found = {f: predict(work.steps[name], str(target.runs_as(f))) for f in (*formats, FLOAT)}
        by_step[name] = {FLOAT: free} | {f: cost for f, cost in found.items() if cost}
    rest = {name: predict(node, "float") or free for name, node in [*work.rest.items(), ("", _remainder(work))]}
    borders = {name: _border(work, name) for name in integer_tensors(steps)}
    ways = ({name: predict(x, way) or free for name, x in borders.items()} for way in ("quantize", "dequantize"))
    return Costs("table", by_step, rest, *ways)


def _border(work: Workload, tensor: str) -> Work:
    seen = work.tensors[tensor]
    return Work("image border" if len(seen.shape) == 4 else "border", seen.size, seen.size)


def _remainder(work: Workload) -> Work:
    """What no node answers for, such as changes of layout and fused kernels, grows with the other operators' size."""
    return Work(_REST, sum(node.reads for node in work.rest.values()), sum(node.writes for node in work.rest.values()))


def _sizes(of: Work | ProfiledOperator) -> list[float]:
    return [1.0, of.macs, of.weights, of.reads, of.writes]


def non_negative_fit(a: Array, b: Array) -> Array:
    """The x ≥ 0 with the least |a·x − b|. It is the plain fit of some subset of the columns, and they are few."""
    fits = (np.linalg.lstsq(a * used, b)[0] * used for used in itertools.product((0, 1), repeat=a.shape[1]))
    return min((x for x in fits if x.min() >= 0), key=lambda x: np.square(a @ x - b).sum())


class _Fit:
    def __init__(self, timings: Sequence[ProfiledOperator], form: str) -> None:
        self.sizes: Array = np.array([_sizes(timing) for timing in timings], float)
        self.times: Array = np.array([timing.latency_ms[form] for timing in timings])
        unit, trust = self.sizes.max(axis=0) + 1, 1 / np.sqrt(self.times + self.times.mean() + 1e-6)
        self.rates = non_negative_fit(self.sizes / unit * trust[:, None], self.times * trust) / unit

    def predict(self, of: Work) -> float:
        distance = np.square(np.log1p(self.sizes) - np.log1p(_sizes(of))).sum(axis=1)
        near = distance <= np.sort(distance)[:NEIGHBOURS][-1]
        weights = 1 / (distance[near] + 0.01)
        correction = (weights @ self.times[near] + 1e-6) / (weights @ self.sizes[near] @ self.rates + 1e-6)
        return float(self.rates @ _sizes(of) * correction)
