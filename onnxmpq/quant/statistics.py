"""What is known of a tensor's channels."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.quant.encoding import Range

# Of a tensor that some samples leave empty, as an expert's input. Fresh rows pass the range of n others once in n + 1.
MIN_ROWS, MIN_SAMPLES = 32, 4
HEADROOM = 2  # for a rare tensor, on a target that must quantize it


@dataclass(frozen=True, eq=False)
class Statistics:
    low: Array
    high: Array
    total: Array
    squares: Array
    count: int
    rows: Mapping[int, int]  # in each distinct sample that gave it any, by a mark of that sample
    misses: int  # the samples that left it empty

    @classmethod
    def of(cls, values: Array, axis: int | None) -> Self:
        channels = 1 if axis is None else values.shape[axis]
        rows = (values if axis is None else np.moveaxis(values, axis, 0)).reshape(channels, values.size // channels)
        with np.errstate(all="ignore"):  # a mask may overflow; `is_bounded` then keeps the tensor in float
            total, squares = rows @ np.ones(rows.shape[1], rows.dtype), np.einsum("ij,ij->i", rows, rows)
        low, high = rows.min(axis=1, initial=np.inf), rows.max(axis=1, initial=-np.inf)
        width = values.shape[-1] if axis is None and values.ndim > 1 else channels
        reached = {zlib.crc32(squares.tobytes()): values.size // width} if values.size else {}
        return cls(low, high, total.astype(np.float64), squares.astype(np.float64), rows.shape[1], reached, not reached)

    def __add__(self, other: "Statistics") -> "Statistics":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        with np.errstate(all="ignore"):
            total, squares = self.total + other.total, self.squares + other.squares
        rows = {**self.rows, **other.rows}
        return Statistics(low, high, total, squares, self.count + other.count, rows, self.misses + other.misses)

    @property
    def is_bounded(self) -> bool:
        """False for a tensor that holds a mask, or that was always empty: no range can describe it."""
        return bool(self.count and np.abs([self.low, self.high]).max() < 1e8)

    @property
    def is_rare(self) -> bool:
        """Whether so few rows reach it that nothing may be fitted to them, nor their prices trusted."""
        few_samples = len(self.rows) < MIN_SAMPLES and len(self.rows) < self.misses
        return bool(self.misses) and (few_samples or sum(self.rows.values()) < MIN_ROWS)

    @property
    def can_be_fitted(self) -> bool:
        return self.is_bounded and not self.is_rare

    @property
    def reach(self) -> float:
        """The largest magnitude; infinite unless the tensor is bounded."""
        return float(np.abs([self.low, self.high]).max()) if self.is_bounded else np.inf

    @property
    def range(self) -> Range:
        room = HEADROOM if self.is_rare else 1
        return Range(room * min(float(self.low.min()), 0.0), room * max(float(self.high.max()), 0.0))

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def power(self) -> Array:
        return self.squares / self.count

    def transformed(self, shift: Array, scale: Array) -> "Statistics":
        """The statistics of (x − shift) / scale, for a positive scale."""
        squares = self.squares - 2 * shift * self.total + self.count * shift**2
        low, high, total = (self.low - shift) / scale, (self.high - shift) / scale, self.total - self.count * shift
        return replace(self, low=low, high=high, total=total / scale, squares=np.maximum(squares, 0) / scale**2)
