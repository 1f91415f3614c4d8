"""Distances between the rows of an output and the float model's, with the slope and curvature that prices need."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.metrics.distances import MASKED, TINY, aligned, divergence, softmax, unit_rows
from onnxmpq.metrics.quality import Tally

LABEL_WEIGHT = 0.05
MIN_DOUBT = 0.2  # the least 1 − Σp² at which KL still feels a change in the logits


class Cosine:
    """1 − cosine."""

    def compare(self, tally: Tally, reference: Array, result: Array) -> Tally:
        ref, y = (values.reshape(-1, values.shape[-1]) for values in aligned(reference, result))
        distance = float(np.mean(0.5 * np.square(unit_rows(ref) - unit_rows(y)).sum(-1))) if len(ref) else 0.0
        return replace(tally, divergence=distance, softened=distance, rows=len(ref))

    def slope(self, reference: Array, y: Array, labels: Array | None) -> Array:
        return self.probe(y, unit_rows(y) - unit_rows(reference))

    def probe(self, y: Array, signs: Array) -> Array:
        """Takes a gradient at the unit rows of `y` back to `y`."""
        unit, length = unit_rows(y), np.maximum(np.linalg.norm(y, axis=-1, keepdims=True), 1e-12)
        return (signs - unit * (signs * unit).sum(-1, keepdims=True)) / length


@dataclass(frozen=True)
class Divergence:
    """KL between class scores."""

    probabilities: bool  # the scores have been through a softmax already
    temperature: float = 1.0

    @classmethod
    def fit(cls, outputs: list[Array]) -> Self:
        rows = np.concatenate([x.reshape(-1, x.shape[-1])[-8:] for x in outputs], dtype=np.float32)
        loss = cls(probabilities=bool(rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-2)))
        # A model that is sure of every calibration sample hides its damage from KL, so look through a warmer softmax.
        while loss.temperature < 64 and 1 - np.square(loss._softened(rows)).sum(-1).mean() < MIN_DOUBT:
            loss = replace(loss, temperature=loss.temperature * 2**0.5)
        return loss

    def compare(self, tally: Tally, reference: Array, result: Array) -> Tally:
        ref, y = (values.reshape(-1, values.shape[-1]) for values in aligned(reference, result))
        if not len(ref):  # such a sample weighs nothing
            return replace(tally, rows=0)
        hidden = ~(np.abs(reference) < MASKED).reshape(ref.shape)
        ref, y = (np.where(hidden, -MASKED, self.logits(v)) if hidden.any() else self.logits(v) for v in (ref, y))
        kl = divergence(ref, y)
        softened = kl if self.temperature == 1 else divergence(ref, y, self.temperature)
        return replace(tally, divergence=kl, softened=softened, rows=len(ref))

    def slope(self, reference: Array, y: Array, labels: Array | None) -> Array:
        p, q = self._softened(reference), self._softened(y)
        if labels is not None:
            p = (1 - LABEL_WEIGHT) * p + LABEL_WEIGHT * (np.arange(p.shape[-1]) == labels.reshape(*p.shape[:-1], 1))
        return self.temperature * (q - p) / (np.maximum(y, TINY) if self.probabilities else 1)

    def probe(self, y: Array, signs: Array) -> Array:
        p = self._softened(y)
        z = signs * np.sqrt(p)
        v = z - p * z.sum(-1, keepdims=True)  # its covariance is diag(p) − ppᵀ, the curvature of KL
        return v / np.maximum(y, TINY) if self.probabilities else v

    def logits(self, scores: Array) -> Array:
        return np.log(np.maximum(scores, TINY)) if self.probabilities else scores

    def _softened(self, scores: Array) -> Array:
        return softmax(self.logits(scores) / self.temperature)
