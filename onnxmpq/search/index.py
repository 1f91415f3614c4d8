"""QuIDE's intelligence index (Jiang, 2026): compression, quality and latency in one number.

    I = C·P / log₂(T + 1)        I′ = C·max(P − threshold, 0) / log₂(T + 1)

C is the float model's size over this one's, P is accuracy as a share, and T is latency in milliseconds. The threshold
is max(1/K, P of the float model − δ) for K classes. It keeps I′ from rewarding a model that is small but useless.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array

DEFAULT_DELTA = 0.15  # wide enough that a few near ties among 64 samples do not gate a sound model


@dataclass(frozen=True)
class Index:
    float_bytes: float
    threshold: float

    def of(self, size: Array | float, latency_ms: Array | float, performance: Array | float) -> tuple[Array, Array]:
        """I and I′."""
        per_performance = self.float_bytes / size / np.log2(np.maximum(latency_ms, 1e-6) + 1)
        return per_performance * performance, per_performance * np.maximum(performance - self.threshold, 0)


def never_rising(values: Sequence[float]) -> Array:
    """The nearest such curve in squared error, by isotonic regression's min-max formula."""
    places = range(len(values))
    curve = [min(max(np.mean(values[a : b + 1]) for b in places[i:]) for a in places[: i + 1]) for i in places]
    return np.array(curve, float)
