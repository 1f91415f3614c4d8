"""How far a model's outputs are from the float model's, and how to probe the curvature of that."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import TINY, aligned, mismatch, signs
from onnxmpq.metrics.flips import border_divergence
from onnxmpq.metrics.guard import Guard
from onnxmpq.metrics.intervals import of_drop, of_error, pooled
from onnxmpq.metrics.losses import Distance, Divergence, Loss
from onnxmpq.metrics.measures import Measure
from onnxmpq.metrics.outputs import Output
from onnxmpq.metrics.quality import Points, Quality, Tally
from onnxmpq.metrics.tasks import TASKS
from onnxmpq.task_names import Task


@dataclass(frozen=True, eq=False)
class Metric:
    task: Task
    outputs: Sequence[Output]  # floats, and then integers that are quantities
    discrete: Mapping[str, Array | None] = field(default_factory=dict)  # labels; for a mask, each class's weight
    loss: Loss | None = None
    noise_weight: float = 0.0  # of the scores' own noise/signal ratio in `Quality.guide`, beside their KL
    measure: Measure | None = None
    varying_share: float | None = None
    guard: Guard | None = None
    guarded: Sequence[tuple[Output, Array]] = ()  # each output's varying power, and its weights in `Quality.guide`
    inner: Sequence["Metric"] = ()  # of the float tensors that integer outputs are made from; only probes see them

    @property
    def has_scores(self) -> bool:
        return isinstance(self.loss, Divergence)

    @property
    def has_drop(self) -> bool:
        return bool(self.measure or self.discrete)

    @property
    def temperature(self) -> float:
        return self.loss.temperature if isinstance(self.loss, Divergence) else 1.0

    @property
    def probed(self) -> list[str]:
        """The tensors at which a backward pass from `probe` starts."""
        return list(dict.fromkeys(x.name for metric in (self, *self.inner) for x in metric.outputs))

    def compare(self, reference: Feed, result: Feed, labels: Array | None = None) -> Tally:
        with np.errstate(all="ignore"):  # a broken candidate overflows, and `total` turns that into infinite error
            matched = self.loss.matched(reference, result) if self.loss else result
            pairs = {x.name: aligned(reference[x.name], matched[x.name]) for x in self.outputs}
            squares = {name: np.square(y - ref) for name, (ref, y) in pairs.items()}
            return Tally(
                _joined(x.by_part(squares[x.name]) for x in self.outputs),
                _joined(x.by_part(np.square(pairs[x.name][0])) for x in self.outputs),
                _joined(x.by_part(squares[x.name]) for x, _ in self.guarded),
                _joined(x.energy(squares[x.name]) for x, _ in self.guarded),
                np.array([mismatch(reference[name], result[name], x) for name, x in self.discrete.items()]),
                self.loss.compare(reference, result) if self.loss else Distance(0, 0, 1),
                self.measure.compare(reference, result, labels) if self.measure else None,
            )

    def total(self, tallies: Iterable[Tally], groups: Iterable[Hashable] | None = None) -> Quality:
        """`groups` has an id for each sample. Samples that share one, such as a clip's frames, are one observation."""
        all_, places = list(tallies), dict[Hashable, int]()
        ids = np.array([places.setdefault(x, len(places)) for x in (range(len(all_)) if groups is None else groups)])
        errors, softened, rows = np.array([tally.distance for tally in all_]).T
        rows, evenly = rows if rows.any() else rows + 1, np.ones(len(all_))
        with np.errstate(all="ignore"):
            ratios = _shares([t.noise for t in all_], [t.signal for t in all_])
            lost = _shares([t.guarded_noise for t in all_], [t.variation for t in all_])
            differing = np.stack([tally.differing for tally in all_])
            guides = softened + ratios @ _joined(self._part_weights) + lost @ _joined(x for _, x in self._guard_weights)
            if not self.loss:
                errors = (ratios if self.outputs else differing).mean(axis=1)
                guides = guides if self.outputs else errors
            by_group, noises, changes = pooled(errors, rows, ids), _worst(ratios), _worst(differing)
            changed, mismatches = min(float(changes.mean()), 1), of_drop(*pooled(changes, rows, ids), may_gain=False)
            points = Points(100 * changed, mismatches, None, None)
            error, (low, high) = _bounded(np.average(errors, weights=rows)), of_error(*by_group)
            margins = [t.marks.margins for t in all_ if t.marks and t.marks.margins and self.has_scores]
            at_borders, most = border_divergence(margins, float(rows.sum())) if margins else (0, 0)
            return Quality(
                error=error,
                expected_error=max(error, at_borders),
                standard_error=_bounded(by_group[0].std() / np.sqrt(len(places))),
                guide=_bounded(np.average(guides, weights=rows)),
                noise_ratio=_bounded(noises.mean()),
                discrete_mismatch=changed,
                samples=len(places),
                error_interval=(low, max(high, most)),
                noise_interval=of_error(*pooled(noises, evenly, ids)),
                mismatch_interval=mismatches,
                points=self.measure.total([t.marks for t in all_ if t.marks], ids) if self.measure else points,
                errors=tuple(map(_bounded, errors)),
                varying_share=self.varying_share,
                guard=self.guard if self.guarded else None,
                variation_lost=_bounded(_worst(lost).mean()),
                variation_interval=of_error(*pooled(_worst(lost), evenly, ids)),
            )

    def slope(self, reference: Feed, result: Feed, labels: Array | None = None) -> Feed:
        """The gradient of one sample's `Quality.guide` at each float output. `labels` add a little cross-entropy."""
        slopes = {}
        for name, curvature in self._curvatures(result).items():
            ref, y = aligned(reference[name], result[name])
            slopes[name] = (y - ref) * curvature
        return _added(slopes, self.loss.slope(reference, result, labels) if self.loss else {})

    def probe(self, values: Feed, rng: np.random.Generator) -> Feed:
        """A random v at each float output, such that a small change δ there costs ½·E[(v·δ)²] of `Quality.guide`."""
        probes = {}
        for name, curvature in self._curvatures(values).items():
            probes[name] = np.zeros(values[name].shape, np.float32)
            if curvature.any():
                probes[name] += signs(values[name], rng) * np.sqrt(curvature)
        probes = _added(probes, self.loss.probe(values, rng) if self.loss else {})
        for inner in (x for x in self.inner if x.outputs[0].name in values):
            scale = (TASKS[self.task].default_error / TASKS[inner.task].default_error) ** 0.5
            probes = _added(probes, {name: scale * v for name, v in inner.probe(values, rng).items()})
        return probes

    def _curvatures(self, values: Feed) -> Feed:
        """Of the weighted shares of noise, in shapes that broadcast over the outputs."""
        found: Feed = {}
        for output, weights in (*zip(self.outputs, self._part_weights, strict=True), *self._guard_weights):
            y = values[output.name]
            energy = output.energy(y)
            size = (2 * weights / np.where(energy > 0, energy, np.inf)).astype(np.float32)[output.part]
            found = _added(found, {output.name: size.reshape((-1,) * (y.ndim > 0) + (1,) * (y.ndim - output.axis - 1))})
        return found

    @property
    def _guard_weights(self) -> list[tuple[Output, Array]]:
        """They follow `noise_weight`, and not whether the guard holds, since a replay knows only the first."""
        return [(x, weights * (self.noise_weight > 0 or not self.loss)) for x, weights in self.guarded]

    @cached_property
    def _part_weights(self) -> list[Array]:
        """By output: what each part's noise/signal ratio counts for in `Quality.guide`."""
        if not self.loss:
            parts = sum(len(output.power) for output in self.outputs)
            return [np.full(len(output.power), 1 / parts) for output in self.outputs]
        own = self.noise_weight if self.has_scores else 0.0
        other = max(self.noise_weight, 1) / max(len(self.outputs) - 1, 1)  # a cache has dozens of outputs
        return [np.full(len(x.power), own if x.name in self.loss.outputs else other) for x in self.outputs]


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([[], *parts])


def _added(some: Feed, more: Feed) -> Feed:
    return some | {name: np.asarray(some.get(name, 0) + x, np.float32) for name, x in more.items()}


def _shares(noise: Sequence[Array], signal: Sequence[Array]) -> Array:
    """Each sample's share of each part's noise-to-signal ratio, scaled so that their mean is the ratio."""
    return np.stack(noise) / np.maximum(np.mean(signal, axis=0), TINY)


def _worst(columns: Array) -> Array:
    """The one with the largest mean."""
    means = np.nan_to_num(columns, nan=1e30).clip(0, 1e30).mean(axis=0)
    return columns[:, means.argmax()] if means.size else np.zeros(len(columns))


def _bounded(error: float) -> float:
    return max(float(error), 0) if np.isfinite(error) else np.inf
