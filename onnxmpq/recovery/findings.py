"""What makes a layer hard to quantize, each with the remedy that it suggests."""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from onnxmpq.graph.layers import Layer
from onnxmpq.memory import shed
from onnxmpq.quant.statistics import Statistics

Class = Literal["critical", "moderate", "low"]

NOTABLE = 0.1  # of what the default goal allows the whole model
OUTLIER_SIGMAS, OUTLIER_CHANNELS = 20.0, 6.0
HEAVY_KURTOSIS = 9.0  # a normal distribution has 3, and Laplace's 6
BIMODAL = 0.6  # Sarle's coefficient: 1/3 for a normal distribution, 5/9 for a uniform one, 1 for two points
MIN_COLUMNS, MAX_VALUES = 16, 1 << 16

CRITICAL, OUTLIERS = "critical layer", "activation outliers"


def classify(prices: Mapping[float, float], input_price: float, allowed: float) -> Class:
    """From the weights' price at each width that is known. From the nearest of those, each bit quarters it."""

    def at(bits: int) -> float:
        nearest = min(prices, key=lambda width: abs(width - bits), default=None)
        return input_price + (0 if nearest is None else prices[nearest] * 4.0 ** (nearest - bits))

    return "critical" if at(8) > NOTABLE * allowed else "moderate" if at(4) > NOTABLE * allowed else "low"


def findings(layer: Layer, seen: Statistics | None, class_: str) -> Iterator[tuple[str, str, str]]:
    """The kind, the evidence and the remedy. `seen` describes the layer's input."""
    if class_ == "critical":
        evidence = "at 8 bits it alone takes over a tenth of the default goal's error"
        yield CRITICAL, evidence, "mixed precision: float arithmetic, or float16 or float weights"
    if seen and seen.is_bounded:
        yield from _outliers(seen)
    if layer.columns >= MIN_COLUMNS and np.isfinite(layer.reach):
        yield from _weight_shape(layer)


def _outliers(seen: Statistics) -> Iterator[tuple[str, str, str]]:
    reaches, mean = np.maximum(seen.high, -seen.low), seen.mean.mean()
    sigmas = (seen.reach - abs(mean)) / max(np.sqrt(max(seen.power.mean() - mean**2, 0)), 1e-30)
    ratio = seen.reach / np.median(reaches[reaches > 0]) if seen.reach else 0
    if ratio > OUTLIER_CHANNELS:
        evidence = f"the widest input channel reaches {ratio:.0f}× as far as the median one, and {sigmas:.0f}σ"
        yield OUTLIERS, evidence, "SmoothQuant, which moves that range into the weights"
    elif sigmas > OUTLIER_SIGMAS:
        evidence = f"its input reaches {sigmas:.0f}σ, in no channel in particular"
        yield OUTLIERS, evidence, "a clipped range, or a scale for each row at run time"


def _weight_shape(layer: Layer) -> Iterator[tuple[str, str, str]]:
    """Each row has its own scale, so the shape is that of the rows once they are of one size."""
    shed(layer.array.nbytes)
    w = layer.matrix[:: -(-layer.array.size // MAX_VALUES)].astype(np.float64)
    w -= w.mean(axis=1, keepdims=True)
    if not (live := w.any(axis=1)).any():
        return
    w = w[live] / w[live].std(axis=1, keepdims=True)
    squares = w * w
    skewness, kurtosis = (squares * w).mean(), (squares * squares).mean()
    if kurtosis > HEAVY_KURTOSIS:
        yield "heavy-tailed weights", f"kurtosis {kurtosis:.0f}", "coded weights, which clip nothing, or more bits"
    elif (coefficient := (skewness**2 + 1) / kurtosis) > BIMODAL:
        yield "bimodal weights", f"bimodality {coefficient:.2f}", "learned rounding or training (--effort max)"
