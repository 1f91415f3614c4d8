"""What a comparison with the float model found."""

from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.metrics.distances import TINY
from onnxmpq.metrics.intervals import Interval


@dataclass(frozen=True, eq=False)
class Tally:
    """The comparison of one sample."""

    noise: Array  # per part of each float output
    signal: Array
    differing: Array  # per discrete output: the share of values that differ
    divergence: float = 0.0  # this and the following are means over the sample's rows
    softened: float = 0.0
    agreement: float | None = None
    correct: tuple[float, float] | None = None  # the float model's accuracy, then this one's
    rows: int = 1


@dataclass(frozen=True)
class OwnScore:
    """By the user's metric."""

    name: str
    float_value: float
    value: float
    drop: float
    interval: Interval


@dataclass(frozen=True)
class Quality:
    error: float  # the task's
    standard_error: float
    guide: float  # the error as the prices see it; a steadier way to rank candidates
    noise_ratio: float  # of the worst part of any float output
    discrete_mismatch: float  # of the worst integer, boolean or text output
    agreement: float | None  # top-1, in percent, as are the accuracies
    accuracy: float | None
    float_accuracy: float | None
    samples: int
    error_interval: Interval
    noise_interval: Interval
    mismatch_interval: Interval  # in points
    points_interval: Interval  # of the drop in accuracy or agreement
    own: OwnScore | None = None

    @property
    def drop_interval(self) -> Interval:
        return self.own.interval if self.own else self.points_interval

    @property
    def drop(self) -> float:
        """Points of accuracy lost; without labels, of agreement. With the user's metric, in its units."""
        if self.own:
            return self.own.drop
        if self.accuracy is not None and self.float_accuracy is not None:
            return self.float_accuracy - self.accuracy
        return 100 * self.discrete_mismatch if self.agreement is None else 100 - self.agreement

    @property
    def sqnr_db(self) -> float:
        return float(-10 * np.log10(max(self.noise_ratio, TINY)))
