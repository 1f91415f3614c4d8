"""95% confidence intervals, from one value per sample. The rows of a sample, such as its tokens, count as one."""

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from onnxmpq.formats import Array

Interval = tuple[float, float]


class Care(NamedTuple):
    """How far above a value its bound is put."""

    risk: float  # on one set of samples. A file must pass on two, and a search stops short of its limit besides
    most: float  # × the value, since a handful of samples would ask for every bit


# A drop rests on the samples' few narrow margins, which both sets can lack, and is then counted in whole answers.
ERROR_CARE, DROP_CARE = Care(0.15, 8), Care(0.05, 4)
FOLDS = 16
UNSEEN = 2  # changed answers that the samples may have been spared by chance


def pooled(values: Array, rows: Array, groups: Array) -> tuple[Array, Array]:
    """Each group's mean over its rows, and their number as if groups had one sample each. Groups count from 0."""
    sizes = np.bincount(groups, rows)
    return np.bincount(groups, values * rows) / np.maximum(sizes, 1), sizes * len(sizes) / len(groups)


def margin(standard_error: float, count: int) -> float:
    """Student's, for an estimate from `count` values."""
    return _student(count - 1) * standard_error if count > 1 else math.inf


def margin_factor(standard_error: float, count: int) -> float:
    """The `margin` of a value's logarithm, as a finite factor on the value."""
    return math.exp(min(margin(standard_error, count), 700))


def bound(value: float, upper: float, look: int, care: Care = ERROR_CARE) -> float:
    """What the true value is below, but for the risk that `care` allows; given the `upper` end of its 95% interval.

    A search that tries file after file on the same samples stops at a lucky one, so each later `look` gets less risk.
    """
    reach = NormalDist().inv_cdf(1 - care.risk / look) / NormalDist().inv_cdf(0.975)
    if not 0 < value < math.inf:
        return value + reach * (upper - value) if math.isfinite(upper) else upper
    return value * min((upper / value) ** reach, care.most)


def of_error(errors: Array, rows: Array) -> Interval:
    """Errors are skewed, with a few samples making most of the mean, so the interval is for the mean's logarithm."""
    mean, standard_error = _mean(errors, rows)
    if not 0 < mean < math.inf:
        return (0.0, 0.0) if mean <= 0 else (math.inf, math.inf)
    factor = margin_factor(log_spread(mean, standard_error), len(errors))
    return mean / factor, mean * factor


def log_spread(error: float, standard_error: float) -> float:
    """The standard error of the mean's logarithm. Where one sample makes most of the mean, the next may be worse."""
    share = standard_error / error if 0 < error < math.inf else 0
    return share / max(1 - share, 0.25)


def of_drop(lost: Array, rows: Array, may_gain: bool) -> Interval:
    """In points, from the share of each sample's rows that went wrong, less the share that came right.

    Few samples often show no change at all, which proves little. So some made-up rows are added: one lost and one
    gained (after Bonett and Price) or, where none can be gained, two lost and two kept (after Agresti and Coull).
    """
    made_up = [1, -1] if may_gain else [1, 1, 0, 0]
    mean, standard_error = _mean(np.append(lost, made_up), np.append(rows, np.ones(len(made_up))))
    half = margin(standard_error, len(lost))
    return 100 * max(mean - half, -may_gain), 100 * min(mean + half, 1)


def of_folds(drop: Callable[[Array], float], groups: Array, step: float, may_gain: bool) -> Interval:
    """For a `drop` of any set of samples, by a jackknife. `step` is what one changed answer adds to it."""
    value, folds = drop(np.arange(len(groups))), min(FOLDS, int(groups.max()) + 1)
    if not math.isfinite(value):
        return math.inf, math.inf
    others = [drop(np.flatnonzero(groups % folds != fold)) for fold in range(folds) if folds > 1]
    standard_error = float(np.std(others or 0)) * math.sqrt(folds - 1)
    unseen = UNSEEN * step * len(groups) / int(groups.max() + 1)
    if may_gain or value <= 0:
        half = max(margin(standard_error, folds), unseen)
        return value - half * may_gain, value + half
    factor = margin_factor(log_spread(value, standard_error), folds)
    return value / factor, min(max(value * factor, value + unseen), value + 100)


def _mean(values: Array, rows: Array) -> tuple[float, float]:
    """Over all rows, with its standard error."""
    with np.errstate(all="ignore"):
        mean = float(values @ rows / rows.sum())
        return mean, float(np.linalg.norm((values - mean) * rows) / rows.sum())


@cache
def _student(degrees: int) -> float:
    """The t that |T| stays below 95% of the time. With t = √ν·tan θ, the density of θ is cos^(ν−1) θ."""
    edges = np.linspace(0, min(np.pi / 2, 8 / degrees**0.5), 2001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1)))
    return degrees**0.5 * math.tan(np.interp(0.95 * mass[-1], mass, edges))
