"""AdamW (Loshchilov and Hutter, 2019), on one array."""

import numpy as np

from onnxmpq.formats import Array

MOMENTUM, MEMORY = 0.9, 0.99


class Adam:
    def __init__(self, start: Array) -> None:
        self.value = start.astype(np.float32)
        self._mean, self._square, self._updates = np.zeros_like(self.value), np.zeros_like(self.value), 0

    def update(self, gradient: Array, rate: Array | float, decay: float = 0.0) -> None:
        """`decay` is the share of the value that this update takes away."""
        self._updates += 1
        self._mean += (1 - MOMENTUM) * (gradient - self._mean)
        self._square += (1 - MEMORY) * (np.square(gradient) + 1e-30 - self._square)  # never a slow denormal number
        if decay:
            self.value *= 1 - decay
        unbiased = (1 - MEMORY**self._updates) ** 0.5 / (1 - MOMENTUM**self._updates)
        self.value -= self._mean / np.sqrt(self._square) * (rate * unbiased)
