"""What a comparison with the float model found."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.metrics.distances import TINY
from onnxmpq.metrics.flips import Margins
from onnxmpq.metrics.guard import Guard
from onnxmpq.metrics.intervals import Interval
from onnxmpq.metrics.losses import Distance


class Marks(NamedTuple):
    """One sample's answers, as the task's measure marked them."""

    before: Array  # the float model's, against the labels or else its own answers
    after: Array
    agreed: Array  # against the float model's answers
    is_labelled: bool
    margins: Margins | None = None
    classes: Array | None = None  # that the float model answered


@dataclass(frozen=True)
class Points:
    """By the task's measure."""

    drop: float
    interval: Interval
    expected_drop: float | None  # on fresh data, and smooth in the noise; None where answers can only be counted
    expected_interval: Interval | None
    agreement: float | None = None
    float_accuracy: float | None = None
    accuracy: float | None = None
    distinct_answers: int | None = None


@dataclass(frozen=True, eq=False)
class Tally:
    """The comparison of one sample."""

    noise: Array  # per part of each float output
    signal: Array
    guarded_noise: Array  # per guarded part
    variation: Array
    differing: Array  # per discrete output: the share of values that differ
    distance: Distance  # by the task's loss
    marks: Marks | None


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
    expected_error: float  # on fresh data; more, if the samples happen to lie far from every border between classes
    standard_error: float
    guide: float  # the error as the prices see it; a steadier way to rank candidates
    noise_ratio: float  # of the worst part of any float output
    discrete_mismatch: float  # of the worst integer, boolean or text output
    samples: int  # a group counts as one
    error_interval: Interval
    noise_interval: Interval
    mismatch_interval: Interval  # in points
    points: Points
    errors: tuple[float, ...]  # each sample's, in order
    varying_share: float | None  # of the power of the float model's first float output: what differs between samples
    guard: Guard | None
    variation_lost: float  # noise as a share of the variation between samples, in the worst guarded part
    variation_interval: Interval
    own: OwnScore | None = None

    @property
    def drop(self) -> float:
        """Points of the task's measure lost. With the user's metric, in its units."""
        return (self.own or self.points).drop

    @property
    def drop_interval(self) -> Interval:
        return (self.own or self.points).interval

    @property
    def agreement(self) -> float | None:
        """The task's measure in percent, with the float model's answers as the truth."""
        return self.points.agreement

    @property
    def accuracy(self) -> float | None:
        """The same against the labels."""
        return self.points.accuracy

    @property
    def float_accuracy(self) -> float | None:
        return self.points.float_accuracy

    @property
    def distinct_answers(self) -> int | None:
        """The classes that the float model answered."""
        return self.points.distinct_answers

    @property
    def sqnr_db(self) -> float:
        return float(-10 * np.log10(max(self.noise_ratio, TINY)))
