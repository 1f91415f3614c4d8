"""A task's error for one sample, with the slope and the curvature that training and the prices need."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import MASKED, TINY, aligned, divergence, sigmoid, signs, softmax, unit_rows

LABEL_WEIGHT = 0.05
MIN_DOUBT = 0.2  # the least 1 − Σp² at which KL still feels a change in the logits
SURE = 1e-7  # float32 cannot tell a probability that is nearer to 1


class Distance(NamedTuple):
    error: float  # a mean over the rows
    softened: float  # as the prices see it
    rows: int


class Loss(ABC):
    counts_labels: ClassVar[bool] = True  # integer outputs are judged beside it, value by value

    @property
    @abstractmethod
    def outputs(self) -> Sequence[str]:
        """Those that it speaks of."""

    def matched(self, reference: Feed, result: Feed) -> Feed:
        """`result`, in a form that can be compared value by value."""
        return result

    @abstractmethod
    def compare(self, reference: Feed, result: Feed) -> Distance: ...

    @abstractmethod
    def slope(self, reference: Feed, result: Feed, labels: Array | None) -> Feed: ...

    @abstractmethod
    def probe(self, values: Feed, rng: np.random.Generator) -> Feed: ...


@dataclass(frozen=True, eq=False)
class RowLoss(Loss):
    """A mean over the rows that one output has along `axis`. Without an axis, each value is a row."""

    output: str
    axis: int | None

    @property
    def outputs(self) -> Sequence[str]:
        return [self.output]

    def along(self, outputs: Feed) -> Array:
        """The output, with its rows along the last axis."""
        return (
            outputs[self.output][..., None] if self.axis is None else np.moveaxis(outputs[self.output], self.axis, -1)
        )

    def rows(self, outputs: Feed) -> Array:
        values = self.along(outputs)
        return np.asarray(values, np.float32).reshape(-1, values.shape[-1])

    def compare(self, reference: Feed, result: Feed) -> Distance:
        want = self.along(reference)
        ref, y = (values.reshape(-1, values.shape[-1]) for values in aligned(want, self.along(result)))
        if not len(ref):  # such a sample weighs nothing
            return Distance(0, 0, 0)
        masked = ~(np.abs(want) < MASKED).reshape(ref.shape) if want.size == ref.size else np.zeros(ref.shape, bool)
        return Distance(*self._distances(ref, y, masked), len(ref))

    def slope(self, reference: Feed, result: Feed, labels: Array | None) -> Feed:
        y = self.along(result)
        return self._laid_out(self._slope(self.along(reference), y, labels) / (y.size // y.shape[-1]))

    def probe(self, values: Feed, rng: np.random.Generator) -> Feed:
        y = np.asarray(self.along(values), np.float32)
        return self._laid_out(self._probe(y, signs(y, rng)) / (y.size // y.shape[-1]) ** 0.5)

    def _laid_out(self, rows: Array) -> Feed:
        return {self.output: rows[..., 0] if self.axis is None else np.moveaxis(rows, -1, self.axis)}

    @abstractmethod
    def _distances(self, ref: Array, y: Array, masked: Array) -> tuple[float, float]: ...

    @abstractmethod
    def _slope(self, ref: Array, y: Array, labels: Array | None) -> Array: ...

    @abstractmethod
    def _probe(self, y: Array, signs: Array) -> Array: ...


class Cosine(RowLoss):
    def _distances(self, ref: Array, y: Array, masked: Array) -> tuple[float, float]:
        distance = float(np.mean(0.5 * np.square(unit_rows(ref) - unit_rows(y)).sum(-1)))  # = 1 − cosine
        return distance, distance

    def _slope(self, ref: Array, y: Array, labels: Array | None) -> Array:
        return self._probe(y, unit_rows(y) - unit_rows(ref))

    def _probe(self, y: Array, signs: Array) -> Array:
        """Takes a gradient at the unit rows of `y` back to `y`."""
        unit, length = unit_rows(y), np.maximum(np.linalg.norm(y, axis=-1, keepdims=True), 1e-12)
        return (signs - unit * (signs * unit).sum(-1, keepdims=True)) / length


@dataclass(frozen=True, eq=False)
class Divergence(RowLoss):
    """KL between class scores."""

    probabilities: bool = False  # the scores have been through a softmax already
    temperature: float = 1.0

    def fitted(self, references: Sequence[Feed]) -> Self:
        rows = np.concatenate([x[-8:] if len(x) <= 1024 else x[:: len(x) // 256] for x in map(self.rows, references)])
        loss = replace(self, probabilities=bool(rows.min(initial=0) >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-2)))
        # A model that is sure of every calibration sample hides its damage from KL, so look through a warmer softmax.
        while loss.temperature < 64 and 1 - np.square(loss._softened(rows)).sum(-1).mean() < MIN_DOUBT:
            loss = replace(loss, temperature=loss.temperature * 2**0.5)
        return loss

    def logits(self, scores: Array) -> Array:
        return np.log(np.maximum(scores, TINY)) if self.probabilities else scores

    def _distances(self, ref: Array, y: Array, masked: Array) -> tuple[float, float]:
        ref, y = (np.where(masked, -MASKED, self.logits(v)) if masked.any() else self.logits(v) for v in (ref, y))
        kl = divergence(ref, y)
        return kl, kl if self.temperature == 1 else divergence(ref, y, self.temperature)

    def _slope(self, ref: Array, y: Array, labels: Array | None) -> Array:
        p, q = self._softened(ref), self._softened(y)
        if labels is not None and labels.size * p.shape[-1] == p.size:
            named = np.arange(p.shape[-1]) == labels.reshape(*p.shape[:-1], 1)
            p = p + LABEL_WEIGHT * (named - p) * named.any(-1, keepdims=True)
        return self.temperature * (q - p) / (np.maximum(y, TINY) if self.probabilities else 1)

    def _probe(self, y: Array, signs: Array) -> Array:
        p = self._softened(y)
        z = signs * np.sqrt(p)
        v = z - p * z.sum(-1, keepdims=True)  # its covariance is diag(p) − ppᵀ, the curvature of KL
        return v / np.maximum(y, TINY) if self.probabilities else v

    def _softened(self, scores: Array) -> Array:
        return softmax(self.logits(scores) / self.temperature)


@dataclass(frozen=True, eq=False)
class BinaryDivergence(RowLoss):
    """KL between yes-or-no scores, for each yes that the float model expects. The many sure noes do not thin it."""

    probabilities: bool = False  # the scores have been through a sigmoid already
    yes_share: float = 1.0

    def fitted(self, references: Sequence[Feed]) -> Self:
        inside = all(np.all((x[self.output] >= 0) & (x[self.output] <= 1)) for x in references)
        loss = replace(self, probabilities=inside)
        yeses = [sigmoid(loss.logits(x)).mean() for x in map(self.rows, references) if x.size]
        return replace(loss, yes_share=max(float(np.mean(yeses or 1)), 1e-4))

    def logits(self, scores: Array) -> Array:
        if not self.probabilities:
            return scores
        p = np.clip(scores, SURE, 1 - SURE, dtype=np.float32)
        return np.log(p / (1 - p))

    def _distances(self, ref: Array, y: Array, masked: Array) -> tuple[float, float]:
        a, b = (self.logits(x).astype(np.float64) for x in (ref, y))
        kl = float(np.mean(sigmoid(a) * (a - b) + np.logaddexp(0, b) - np.logaddexp(0, a))) / self.yes_share
        return kl, kl

    def _slope(self, ref: Array, y: Array, labels: Array | None) -> Array:
        p, q = (sigmoid(self.logits(x)) for x in (ref, y))
        return (q - p) / self.yes_share / (q * (1 - q) if self.probabilities else 1)

    def _probe(self, y: Array, signs: Array) -> Array:
        p = sigmoid(self.logits(y))
        return signs * np.sqrt(p * (1 - p) / self.yes_share) / (p * (1 - p) if self.probabilities else 1)


@dataclass(frozen=True, eq=False)
class Unexplained(RowLoss):
    """1 − R²: each column's squared error as a share of its variance."""

    weights: Array | float = 1.0

    def fitted(self, references: Sequence[Feed]) -> Self:
        rows = np.concatenate([aligned(x, x)[0] for x in map(self.rows, references)], dtype=np.float64)
        variance = np.where(rows.var(0) > 0, rows.var(0), np.square(rows).mean(0))  # a constant has only its size
        return replace(self, weights=1 / np.where(variance > 0, variance, np.inf) / len(variance))

    def _distances(self, ref: Array, y: Array, masked: Array) -> tuple[float, float]:
        share = float(np.mean((np.square(y - ref) * self.weights).sum(-1)))
        return share, share

    def _slope(self, ref: Array, y: Array, labels: Array | None) -> Array:
        return 2 * (y - ref) * self.weights

    def _probe(self, y: Array, signs: Array) -> Array:
        return signs * np.sqrt(2 * self.weights)
