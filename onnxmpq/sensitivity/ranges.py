"""Price every candidate range of an activation from one histogram of its gradient.

Σ g·δ depends on a value only through the bin that it falls in. So per draw, summing g in fine bins of x is enough to
price any range at any width, with the errors that add up across positions, such as a faint channel rounded to zero.
"""

from collections.abc import Iterable
from dataclasses import replace

import ml_dtypes
import numpy as np

from onnxmpq.formats import Array, Levels
from onnxmpq.quant.encoding import MIN_SPAN, Range

BINS = 8191
SHRINK, SHRINKS = 0.85, 16  # each end of the seen range is tried at these powers, and further for narrow widths
PIECE = 1 << 16  # values per pass, so that temporaries stay in cache


class RangeHistogram:
    def __init__(self, seen: Range, sums: Iterable[Array] = ()) -> None:
        self.seen = seen
        self._width = max(seen.high - seen.low, MIN_SPAN) / (BINS - 2)
        self._zero = int(np.ceil(-seen.low / self._width))  # zero is a bin's centre, since it is always exact
        self.sums = list(sums)  # by draw

    def add(self, x: Array, g: Array) -> None:
        x, g, sums = x.ravel(), g.ravel(), np.zeros(BINS)
        for start in range(0, len(x), PIECE):
            place = x[start : start + PIECE] * np.float32(1 / self._width) + np.float32(self._zero + 0.5)
            sums += np.bincount(np.clip(place, 0, BINS - 1, out=place).astype(np.intp), g[start : start + PIECE], BINS)
        self.sums.append(sums.astype(ml_dtypes.bfloat16))

    def price(self, levels: Levels, fixed: Range | None = None) -> tuple[Range, float]:
        """The cheapest range, unless one is `fixed`, and its price. The two ends are searched in turn."""
        if levels.bits > 8:  # finer than the bins; it needs no clipping, and errs a quarter as much for each bit
            return self.seen, self.price(replace(levels, bits=8), self.seen)[1] / 4 ** (levels.bits - 8)
        sums = np.stack(self.sums).astype(np.float32)
        used = np.flatnonzero(sums.any(axis=0))
        sums, centres = sums[:, used], ((used - self._zero) * self._width).astype(np.float32)
        spread = np.square(sums, dtype=np.float64).mean(axis=0)

        def cheapest(ranges: list[Range]) -> tuple[Range, float]:
            errors = np.stack([range_.rounded(centres, levels) - centres for range_ in ranges])
            together = np.square(errors @ sums.T, dtype=np.float64).mean(axis=1)
            # The same sum without the terms between bins is far less noisy, so no range wins by luck.
            prices = 0.25 * (together + np.square(errors) @ spread)
            return ranges[int(np.argmin(prices))], float(prices.min())

        if fixed:
            return cheapest([fixed])
        low, high = self.seen.low, self.seen.high
        shares = (SHRINK ** np.arange(SHRINKS + 2 * (8 - levels.bits))).tolist()
        best = cheapest([Range(low * share, high * share) for share in shares])
        if low and high and not levels.symmetric:
            best = cheapest([Range(low * share, best[0].high) for share in shares])
            best = cheapest([Range(best[0].low, high * share) for share in shares])
        return best
