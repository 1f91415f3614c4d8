"""What is known of a tensor's channels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.quant.encoding import Range


@dataclass(frozen=True, eq=False)
class Statistics:
    low: Array
    high: Array
    total: Array
    squares: Array
    count: int

    @classmethod
    def of(cls, values: Array, axis: int | None) -> Self:
        channels = 1 if axis is None else values.shape[axis]
        rows = (values if axis is None else np.moveaxis(values, axis, 0)).reshape(channels, values.size // channels)
        with np.errstate(all="ignore"):  # a mask may overflow; `is_bounded` then keeps the tensor in float
            total, squares = rows @ np.ones(rows.shape[1], rows.dtype), np.einsum("ij,ij->i", rows, rows)
        low, high = rows.min(axis=1, initial=np.inf), rows.max(axis=1, initial=-np.inf)
        return cls(low, high, total.astype(np.float64), squares.astype(np.float64), rows.shape[1])

    def __add__(self, other: "Statistics") -> "Statistics":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        with np.errstate(all="ignore"):
            total, squares = self.total + other.total, self.squares + other.squares
            return Statistics(low, high, total, squares, self.count + other.count)

    @property
    def is_bounded(self) -> bool:
        """False for a tensor that holds a mask, or that was always empty: no range can describe it."""
        return bool(self.count and np.abs([self.low, self.high]).max() < 1e8)

    @property
    def reach(self) -> float:
        """The largest magnitude; infinite unless the tensor is bounded."""
        return float(np.abs([self.low, self.high]).max()) if self.is_bounded else np.inf

    @property
    def range(self) -> Range:
        return Range(min(float(self.low.min()), 0.0), max(float(self.high.max()), 0.0))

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
        return Statistics(low, high, total / scale, np.maximum(squares, 0) / scale**2, self.count)
