"""How many answers will flip on fresh data, where too few flip in the samples to be counted.

An answer flips when noise takes more from its margin than the margin has. Every sample shows a margin and some
noise, so each narrow margin's noise is tried against all the margins.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.metrics.intervals import Interval, margin_factor

KEPT = 32  # of a sample's margins, the narrowest
NARROW = 1.5  # × √(margins): how many are narrow. Fewer would give a shakier estimate, and more a biased one
COUNTABLE = 12  # flips at which their count and the estimate weigh the same
LEAST_HARM = 0.25  # with labels, flips that mend an answer nearly cancel those that spoil one, but not reliably


class Margins(NamedTuple):
    """Of one sample's closest answers."""

    widths: Array  # in the float model
    losses: Array  # [answers, 2]: what the noise took from each, and what the opposite noise would take
    harms: Array  # of a flip: 1 if it spoils a right answer, −1 if it mends a wrong one, or else 0


def narrowest(widths: Array) -> Array:
    return np.argsort(widths)[:KEPT]


def expected_drop(
    margins: Sequence[Margins], groups: Array, flips: float, points_per_flip: float, counted: tuple[float, Interval]
) -> tuple[float, Interval]:
    """`counted` is the drop that the `flips` among these samples made. The more they are, the more it is trusted."""
    widths, losses, harms = (np.concatenate(part) for part in zip(*margins, strict=True))
    if not len(widths) or not np.isfinite(losses).all():
        return counted
    order = np.argsort(widths)
    narrow = order[: _narrow_count(widths)]  # noise is often largest where margins are narrow
    # The number of margins under each width. The narrow ones are taken as evenly spread from zero.
    ranks = np.arange(len(narrow), len(widths) + 1)
    chances = np.interp(losses[narrow], [0, *widths[order[len(narrow) - 1 :]] + 1e-30], [0, *ranks - 1 / 2]).mean(1)
    if not (expected := float(chances.mean())):
        return (0.0, (0.0, 0.0)) if not flips else counted
    observed = len(np.unique(np.repeat(groups, [len(x.widths) for x in margins])[narrow]))
    factor = margin_factor(math.sqrt((1 + chances.var() / expected**2) / observed), len(np.unique(groups)))
    estimate = expected * points_per_flip * max(float(harms[narrow].mean()), LEAST_HARM)
    trust = (seen := max(flips, expected)) ** 2 / (seen**2 + COUNTABLE**2)
    value, low, high = (
        trust * x + (1 - trust) * min(estimate * scale, 100)
        for x, scale in zip((counted[0], *counted[1]), (1, 1 / factor, factor), strict=True)
    )
    return value, (min(low, value), max(high, value))


def border_divergence(margins: Sequence[Margins], rows: float) -> tuple[float, float]:
    """The mean KL that narrow margins will bring on fresh data, and the upper end of its interval.

    A confident model's KL comes from the few answers near a border, and a few samples may have none. So the narrowest
    margins are taken as evenly spread from 0 to w. Noise δ costs ½·p(1 − p)·δ², whose mean is then ¼·tanh(w/2)·δ²/w.
    """
    widths, losses, _ = (np.concatenate(part) for part in zip(*margins, strict=True))
    narrow = np.argsort(widths)[: _narrow_count(widths)]
    if not len(narrow) or not np.isfinite(losses).all():
        return 0.0, 0.0
    widest, power = float(widths[narrow].max()) + 1e-9, float(np.square(losses[narrow], dtype=float).mean())
    divergence = len(narrow) / rows * math.tanh(widest / 2) / widest * power / 4
    return divergence, divergence * margin_factor(math.sqrt(3 / len(narrow)), len(margins))  # χ² and count


def _narrow_count(widths: Array) -> int:
    return math.ceil(NARROW * math.sqrt(len(widths)))
