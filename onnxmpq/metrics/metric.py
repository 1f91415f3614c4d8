"""A task's error: how to measure it, and how to probe its curvature."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import MASKED, TINY, aligned, divergence, mismatch, softmax, unit_rows
from onnxmpq.metrics.intervals import of_drop, of_error
from onnxmpq.metrics.outputs import Output, describe_output
from onnxmpq.metrics.quality import Quality, Tally

Task = Literal["classify", "next-token", "embed", "tensor"]
ERROR_NAMES: dict[str, str] = {"classify": "KL", "next-token": "KL", "embed": "1 − cosine", "tensor": "noise/signal"}

LABEL_WEIGHT = 0.05
MIN_DOUBT = 0.2  # the least 1 − Σp² at which KL still feels a change in the logits


@dataclass(frozen=True, eq=False)
class Metric:
    task: Task
    outputs: Sequence[Output]  # the task speaks of the first
    discrete: Sequence[str] = field(default_factory=list)
    probabilities: bool = False  # the scores have been through a softmax already
    temperature: float = 1.0
    noise_weight: float = 0.0  # of the scores' own noise/signal ratio in `Quality.guide`, beside their KL

    @property
    def has_scores(self) -> bool:
        return self.task in ("classify", "next-token")

    def compare(self, reference: Feed, result: Feed, labels: Array | None = None) -> Tally:
        with np.errstate(all="ignore"):  # a broken candidate overflows, and `total` turns that into infinite error
            pairs = [aligned(reference[output.name], result[output.name]) for output in self.outputs]
            noise = [out.by_part(np.square(y - ref)) for out, (ref, y) in zip(self.outputs, pairs, strict=True)]
            signal = [out.by_part(np.square(ref)) for out, (ref, _) in zip(self.outputs, pairs, strict=True)]
            differing = np.array([mismatch(reference[name], result[name]) for name in self.discrete])
            sums = np.concatenate([[], *noise]), np.concatenate([[], *signal]), differing
            if self.task == "tensor":
                return Tally(*sums)
            ref, y = (values.reshape(-1, values.shape[-1]) for values in pairs[0])
            if not len(ref):  # such a sample weighs nothing
                agreement, correct = 1.0 if self.has_scores else None, None if labels is None else (1.0, 1.0)
                return Tally(*sums, agreement=agreement, correct=correct, rows=0)
            if self.task == "embed":
                distance = float(np.mean(0.5 * np.square(unit_rows(ref) - unit_rows(y)).sum(-1)))  # = 1 − cosine
                return Tally(*sums, distance, distance, rows=len(ref))
            hidden = ~(np.abs(reference[self.outputs[0].name]) < MASKED).reshape(ref.shape)
            ref, y = (np.where(hidden, -MASKED, self._logits(v)) if hidden.any() else self._logits(v) for v in (ref, y))
            kl = divergence(ref, y)
            softened = kl if self.temperature == 1 else divergence(ref, y, self.temperature)
        want, got = ref.argmax(-1), y.argmax(-1)
        correct = None if labels is None else (float(np.mean(want == labels)), float(np.mean(got == labels)))
        return Tally(*sums, kl, softened, float(np.mean(want == got)), correct, len(ref))

    def total(self, tallies: Iterable[Tally]) -> Quality:
        all_ = list(tallies)
        rows = np.array([tally.rows for tally in all_])
        with np.errstate(all="ignore"):
            # Each sample's share of each part's noise-to-signal ratio, scaled so that their mean is the ratio.
            ratios = np.stack([t.noise for t in all_]) / np.maximum(np.mean([t.signal for t in all_], axis=0), TINY)
            differing = np.stack([tally.differing for tally in all_])
            if self.task == "tensor":
                errors = guides = (ratios if self.outputs else differing).mean(axis=1)
            else:
                errors = np.array([tally.divergence for tally in all_])
                guides = np.array([tally.softened for tally in all_]) + ratios @ np.concatenate(self._part_weights)
            error, guide = (np.average(values, weights=rows) for values in (errors, guides))
            measures = error, errors.std() / np.sqrt(len(errors)), guide, ratios.mean(axis=0).max(initial=0)

        def percent(values: list[float]) -> float | None:
            return 100 * float(np.average(values, weights=rows)) if values else None

        error, standard_error, guide, noise_ratio = (max(float(x), 0) if np.isfinite(x) else np.inf for x in measures)
        worst_part = (
            ratios[:, np.nan_to_num(ratios).clip(0, 1e30).mean(axis=0).argmax()] if ratios.size else np.zeros(len(rows))
        )
        worst_output = differing[:, differing.mean(axis=0).argmax()] if differing.size else np.zeros(len(rows))
        points = mismatches = of_drop(worst_output, rows, may_gain=False)
        if all(t.correct for t in all_):
            points = of_drop(np.array([t.correct[0] - t.correct[1] for t in all_ if t.correct]), rows, may_gain=True)
        elif self.has_scores:
            points = of_drop(np.array([1 - (t.agreement or 0) for t in all_]), rows, may_gain=False)
        return Quality(
            error,
            standard_error,
            guide,
            noise_ratio,
            discrete_mismatch=float(differing.mean(axis=0).max(initial=0)),
            agreement=percent([t.agreement for t in all_ if t.agreement is not None]),
            accuracy=percent([t.correct[1] for t in all_ if t.correct]),
            float_accuracy=percent([t.correct[0] for t in all_ if t.correct]),
            samples=len(all_),
            error_interval=of_error(errors, rows),
            noise_interval=of_error(worst_part, np.ones(len(rows))),
            mismatch_interval=mismatches,
            points_interval=points,
        )

    def slope(self, reference: Feed, result: Feed, labels: Array | None = None) -> Feed:
        """The gradient of one sample's `Quality.guide` at each float output. `labels` add a little cross-entropy."""
        slopes = {}
        for output, weights in zip(self.outputs, self._part_weights, strict=True):
            ref, y = aligned(reference[output.name], result[output.name])
            slopes[output.name] = (y - ref) * _curvature(output, weights, y)
        if self.task == "tensor":
            return slopes
        first = self.outputs[0].name
        ref, y = reference[first], result[first]
        if self.task == "embed":
            row_slopes = _across(unit_rows(y) - unit_rows(ref), y)
        else:
            p, q = (softmax(self._logits(x) / self.temperature) for x in (ref, y))
            if labels is not None:
                p = (1 - LABEL_WEIGHT) * p + LABEL_WEIGHT * (np.arange(p.shape[-1]) == labels.reshape(*p.shape[:-1], 1))
            row_slopes = self.temperature * (q - p) / (np.maximum(y, TINY) if self.probabilities else 1)
        slopes[first] += row_slopes / (y.size // y.shape[-1])
        return slopes

    def probe(self, values: Feed, rng: np.random.Generator) -> Feed:
        """A random v at each float output, such that a small change δ there costs ½·E[(v·δ)²] of `Quality.guide`."""
        probes = {}
        for output, weights in zip(self.outputs, self._part_weights, strict=True):
            y = np.asarray(values[output.name], np.float32)
            probes[output.name] = np.zeros_like(y)
            if weights.any():
                probes[output.name] += _signs(y, rng) * np.sqrt(_curvature(output, weights, y))
        if self.task != "tensor":
            y = np.asarray(values[self.outputs[0].name], np.float32)
            probes[self.outputs[0].name] += self._row_probes(y, _signs(y, rng)) / (y.size // y.shape[-1]) ** 0.5
        return probes

    def _row_probes(self, y: Array, signs: Array) -> Array:
        if self.task == "embed":
            return _across(signs, y)
        p = softmax(self._logits(y) / self.temperature)
        z = signs * np.sqrt(p)
        v = z - p * z.sum(-1, keepdims=True)  # its covariance is diag(p) − ppᵀ, the curvature of KL
        return v / np.maximum(y, TINY) if self.probabilities else v

    @cached_property
    def _part_weights(self) -> list[Array]:
        """By output: what each part's noise/signal ratio counts for in `Quality.guide`."""
        if self.task == "tensor":
            parts = sum(len(output.power) for output in self.outputs)
            return [np.full(len(output.power), 1 / parts) for output in self.outputs]
        first = self.noise_weight if self.has_scores else 0.0
        other = max(self.noise_weight, 1) / max(len(self.outputs) - 1, 1)  # a cache has dozens of outputs
        return [np.full(len(x.power), other if i else first) for i, x in enumerate(self.outputs)]

    def _logits(self, scores: Array) -> Array:
        return np.log(np.maximum(scores, TINY)) if self.probabilities else scores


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
    if task == "tensor":
        return Metric(task, outputs, discrete)
    if not floats or references[0][floats[0]].shape[-1:] < (2,):
        raise InputError(
            f"--task {task} needs a float output with two or more values on its last axis. Use --task tensor."
        )
    if task == "embed":
        return Metric(task, outputs, discrete)

    scores = [reference[floats[0]] for reference in references]
    rows = np.concatenate([x.reshape(-1, x.shape[-1])[-8:] for x in scores], dtype=np.float32)
    probabilities = bool(rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-2))
    logits = np.log(np.maximum(rows, TINY)) if probabilities else rows
    # A model that is sure of every calibration sample hides its damage from KL, so look at it through a warmer softmax.
    temperature = 1.0
    while temperature < 64 and 1 - np.square(softmax(logits / temperature)).sum(-1).mean() < MIN_DOUBT:
        temperature *= 2**0.5
    return Metric(task, outputs, discrete, probabilities, temperature, noise_weight)


def _curvature(output: Output, weights: Array, y: Array) -> Array:
    """Of the weighted noise/signal ratios, in a shape that broadcasts over `y`."""
    energy = output.power * output.by_part(np.broadcast_to(np.float32(1), y.shape))
    size = (2 * weights / np.where(energy > 0, energy, np.inf)).astype(np.float32)[output.part]
    return np.reshape(size, (-1,) * (y.ndim > 0) + (1,) * (y.ndim - output.axis - 1))


def _across(g: Array, y: Array) -> Array:
    """A gradient at the unit rows of `y`, taken back to `y`."""
    unit = unit_rows(y)
    return (g - unit * (g * unit).sum(-1, keepdims=True)) / np.maximum(np.linalg.norm(y, axis=-1, keepdims=True), 1e-12)


def _signs(like: Array, rng: np.random.Generator) -> Array:
    bits = np.unpackbits(np.frombuffer(rng.bytes(like.size // 8 + 1), np.uint8), count=like.size)
    return (bits.view(np.int8) * 2 - 1).astype(np.float32).reshape(like.shape)
