"""A task's error: how to measure it, and how to probe its curvature."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.classes import Accuracy
from onnxmpq.metrics.distances import TINY, aligned, mismatch
from onnxmpq.metrics.intervals import of_drop, of_error, pooled
from onnxmpq.metrics.losses import Cosine, Divergence
from onnxmpq.metrics.measures import Measure
from onnxmpq.metrics.outputs import Output, describe_output, variation
from onnxmpq.metrics.quality import Points, Quality, Tally
from onnxmpq.metrics.tasks import TASKS
from onnxmpq.task_names import Task


@dataclass(frozen=True, eq=False)
class Metric:
    task: Task
    outputs: Sequence[Output]  # the task speaks of the first
    discrete: Sequence[str] = field(default_factory=list)
    loss: Cosine | Divergence | None = None
    noise_weight: float = 0.0  # of the scores' own noise/signal ratio in `Quality.guide`, beside their KL
    measure: Measure | None = None
    varying_share: float | None = None

    @property
    def has_scores(self) -> bool:
        return isinstance(self.loss, Divergence)

    @property
    def temperature(self) -> float:
        return self.loss.temperature if isinstance(self.loss, Divergence) else 1.0

    def compare(self, reference: Feed, result: Feed, labels: Array | None = None) -> Tally:
        with np.errstate(all="ignore"):  # a broken candidate overflows, and `total` turns that into infinite error
            pairs = [aligned(reference[output.name], result[output.name]) for output in self.outputs]
            noise = [out.by_part(np.square(y - ref)) for out, (ref, y) in zip(self.outputs, pairs, strict=True)]
            signal = [out.by_part(np.square(ref)) for out, (ref, _) in zip(self.outputs, pairs, strict=True)]
            differing = np.array([mismatch(reference[name], result[name]) for name in self.discrete])
            tally = Tally(np.concatenate([[], *noise]), np.concatenate([[], *signal]), differing)
            first = self.outputs[0].name if self.outputs else ""
            tally = self.loss.compare(tally, reference[first], result[first]) if self.loss else tally
            return replace(tally, marks=self.measure.compare(reference, result, labels)) if self.measure else tally

    def total(self, tallies: Iterable[Tally], groups: Iterable[Hashable] | None = None) -> Quality:
        """`groups` has an id for each sample. Samples that share one, such as a clip's frames, are one observation."""
        all_, places = list(tallies), dict[Hashable, int]()
        ids = np.array([places.setdefault(x, len(places)) for x in (range(len(all_)) if groups is None else groups)])
        rows = np.array([tally.rows for tally in all_]) if any(tally.rows for tally in all_) else np.ones(len(all_))
        with np.errstate(all="ignore"):
            # Each sample's share of each part's noise-to-signal ratio, scaled so that their mean is the ratio.
            ratios = np.stack([t.noise for t in all_]) / np.maximum(np.mean([t.signal for t in all_], axis=0), TINY)
            differing = np.stack([tally.differing for tally in all_])
            errors = guides = (ratios if self.outputs else differing).mean(axis=1)
            if self.loss:
                errors = np.array([tally.divergence for tally in all_])
                guides = np.array([tally.softened for tally in all_]) + ratios @ np.concatenate(self._part_weights)
            by_group, noises = pooled(errors, rows, ids), _worst(ratios)
            mismatch_, mismatches = (
                float(_worst(differing).mean()),
                of_drop(*pooled(_worst(differing), rows, ids), False),
            )
            points = Points(100 * mismatch_, mismatches, 100 * mismatch_, mismatches)
            return Quality(
                error=_bounded(np.average(errors, weights=rows)),
                standard_error=_bounded(by_group[0].std() / np.sqrt(len(places))),
                guide=_bounded(np.average(guides, weights=rows)),
                noise_ratio=_bounded(noises.mean()),
                discrete_mismatch=mismatch_,
                samples=len(places),
                error_interval=of_error(*by_group),
                noise_interval=of_error(*pooled(noises, np.ones(len(ids)), ids)),
                mismatch_interval=mismatches,
                points=self.measure.total([t.marks for t in all_ if t.marks], ids) if self.measure else points,
                errors=tuple(map(_bounded, errors)),
                varying_share=self.varying_share,
            )

    def slope(self, reference: Feed, result: Feed, labels: Array | None = None) -> Feed:
        """The gradient of one sample's `Quality.guide` at each float output. `labels` add a little cross-entropy."""
        slopes = {}
        for output, weights in zip(self.outputs, self._part_weights, strict=True):
            ref, y = aligned(reference[output.name], result[output.name])
            slopes[output.name] = (y - ref) * _curvature(output, weights, y)
        if self.loss:
            y = result[first := self.outputs[0].name]
            slopes[first] += self.loss.slope(reference[first], y, labels) / (y.size // y.shape[-1])
        return slopes

    def probe(self, values: Feed, rng: np.random.Generator) -> Feed:
        """A random v at each float output, such that a small change δ there costs ½·E[(v·δ)²] of `Quality.guide`."""
        probes = {}
        for output, weights in zip(self.outputs, self._part_weights, strict=True):
            y = np.asarray(values[output.name], np.float32)
            probes[output.name] = np.zeros_like(y)
            if weights.any():
                probes[output.name] += _signs(y, rng) * np.sqrt(_curvature(output, weights, y))
        if self.loss:
            y = np.asarray(values[self.outputs[0].name], np.float32)
            probes[self.outputs[0].name] += self.loss.probe(y, _signs(y, rng)) / (y.size // y.shape[-1]) ** 0.5
        return probes

    @cached_property
    def _part_weights(self) -> list[Array]:
        """By output: what each part's noise/signal ratio counts for in `Quality.guide`."""
        if not self.loss:
            parts = sum(len(output.power) for output in self.outputs)
            return [np.full(len(output.power), 1 / parts) for output in self.outputs]
        first = self.noise_weight if self.has_scores else 0.0
        other = max(self.noise_weight, 1) / max(len(self.outputs) - 1, 1)  # a cache has dozens of outputs
        return [np.full(len(x.power), other if i else first) for i, x in enumerate(self.outputs)]


def fit_metric(task: Task, references: Sequence[Feed], noise_weight: float = 0.0) -> Metric:
    """The metric for `task`, with the parts and scales that the float model's outputs show."""
    floats = [name for name, value in references[0].items() if value.dtype.kind == "f"]
    for name in floats:
        if any(np.isnan(reference[name].max(initial=0)) for reference in references):
            raise InputError(
                f"The float model's output {name!r} holds NaN on this data. Check how the inputs are prepared."
            )
    outputs = [describe_output(name, [reference[name] for reference in references]) for name in floats]
    discrete = [name for name in references[0] if name not in floats]
    share = None
    if floats and (power := float(outputs[0].power[outputs[0].part].mean())):
        share = min(float(variation([x[floats[0]] for x in references]).mean()) / power, 1)
    if not (fit_loss := TASKS[task].fit_loss):
        return Metric(task, outputs, discrete, varying_share=share)
    if not floats or references[0][floats[0]].shape[-1:] < (2,):
        raise InputError(
            f"--task {task} needs a float output with two or more values on its last axis. Use --task tensor."
        )
    loss = fit_loss([x[floats[0]] for x in references])
    measure = Accuracy(floats[0], loss) if isinstance(loss, Divergence) else None
    return Metric(task, outputs, discrete, loss, noise_weight, measure, share)


def _worst(columns: Array) -> Array:
    """The one with the largest mean."""
    means = np.nan_to_num(columns, nan=1e30).clip(0, 1e30).mean(axis=0)
    return columns[:, means.argmax()] if means.size else np.zeros(len(columns))


def _bounded(error: float) -> float:
    return max(float(error), 0) if np.isfinite(error) else np.inf


def _curvature(output: Output, weights: Array, y: Array) -> Array:
    """Of the weighted noise/signal ratios, in a shape that broadcasts over `y`."""
    energy = output.power * output.by_part(np.broadcast_to(np.float32(1), y.shape))
    size = (2 * weights / np.where(energy > 0, energy, np.inf)).astype(np.float32)[output.part]
    return np.reshape(size, (-1,) * (y.ndim > 0) + (1,) * (y.ndim - output.axis - 1))


def _signs(like: Array, rng: np.random.Generator) -> Array:
    bits = np.unpackbits(np.frombuffer(rng.bytes(like.size // 8 + 1), np.uint8), count=like.size)
    return (bits.view(np.int8) * 2 - 1).astype(np.float32).reshape(like.shape)
