"""What the user asks for: budgets on resources, goals on quality, and what to make least."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from onnxmpq.errors import InputError
from onnxmpq.metrics import Metric, Quality
from onnxmpq.metrics.intervals import DROP_CARE, bound
from onnxmpq.metrics.tasks import DEFAULT_KL, DEFAULT_NOISE, TASKS
from onnxmpq.quantities import ERROR, QUANTITIES, is_of_files

DEFAULT_DISCRETE_MISMATCH = 0.08
INFERRED_NOISE_WEIGHT = 0.1
# The least quality of any file: the points of its answers that change, and its dB.
FLOOR, FLOOR_UNDER_MAX_DROP = (20.0, 10.0), (50.0, 6.0)
FLOOR_ERROR = 0.05  # what the guard on variation takes the floor to allow
DROP, MISMATCH = "drop in", "share of integer outputs changed"  # names of checks
VARIATION, CHANGED = "share of the variation between samples lost", "percentage of answers changed"
SLOWER = "latency in ms, beside the float model's,"

ROUNDING = 1e-9  # a share by which a value that is at its limit may pass it: 100 − 100·(99/100) is not 1 in floats
MAX_EXTRAPOLATION = 100  # an interval that would have to narrow more than this says nothing of the samples needed
LEAST_STEERED_DROP = 0.1  # points; a search for no drop at all has to start from some price


@dataclass(frozen=True)
class Budget:
    amount: float
    relative: bool  # a share of the float model's, and not an absolute figure

    @classmethod
    def parse(cls, text: str | int, quantity: str, called: str = "") -> Self:
        of = QUANTITIES[quantity]
        option, example, units = called or of.option, of.example, of.typed_units
        if isinstance(text, int) and "b" in units:
            text = f"{text}B"
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\S+)\s*", str(text).lower())
        if not match or match[2] not in {*units, "%"} or not float(match[1]):
            raise InputError(
                f"{option} {text} is not a budget. Give an amount with its unit, such as {example} or 60%."
            )
        return cls(float(match[1]) * units.get(match[2], 0.01), match[2] == "%")

    def of(self, float_amount: float) -> float:
        return self.amount * float_amount if self.relative else self.amount


@dataclass(frozen=True)
class Check:
    """One limit on quality, and what was measured. Less is better."""

    name: str
    value: float
    limit: float
    upper: float | None = None  # the end of the value's confidence interval
    bound: float | None = None  # what fresh data will seldom pass; it must be inside the limit too

    @property
    def most(self) -> float:
        return self.value if self.bound is None else max(self.value, self.bound)

    @property
    def excess(self) -> float:
        """At most 1 if the check holds."""
        if not self.limit:
            return math.inf if self.value > ROUNDING else 0.0
        return 1.0 if math.isclose(self.most, self.limit, rel_tol=ROUNDING) else self.most / self.limit

    @property
    def is_resource(self) -> bool:
        return self.name in QUANTITIES or self.name == SLOWER

    @property
    def is_confirmed(self) -> bool:
        return self.excess <= 1 and (self.upper is None or self.upper <= self.limit)

    def samples_to_confirm(self, samples: int) -> int | None:
        """An estimate, for a check that holds on so many samples: the interval narrows with their square root."""
        if self.upper is None or self.is_confirmed or self.excess >= 1 or not self.limit or self.upper == math.inf:
            return None
        ratio = (self.upper - self.value) / (self.limit - self.value)
        return math.ceil(samples * ratio**2) if ratio < MAX_EXTRAPOLATION else None


@dataclass(frozen=True)
class Goals:
    budgets: Mapping[str, Budget] = field(default_factory=dict)  # by quantity
    max_drop: float | None = None
    max_error: float | None = None
    minimize: str = "latency_ms"
    rewards_size: bool = False  # the search has a use for small files of its own, as QuIDE's has
    by_own_metric: bool = False  # `max_drop` is in the units of the user's metric
    spare_size: Budget | None = None  # a size budget that is checked, but that the search takes no notice of

    def __post_init__(self) -> None:
        for option, value in ("--max-drop", self.max_drop), ("--max-error", self.max_error):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{option} {value} is not a goal. Give a number that is zero or more.")

    def with_size_to_spare(self) -> "Goals":
        budgets = dict(self.budgets)
        return replace(self, spare_size=budgets.pop("bytes"), budgets=budgets)

    @property
    def has_quality_goal(self) -> bool:
        return self.max_drop is not None or self.max_error is not None

    @property
    def size_matters(self) -> bool:
        return self.rewards_size or any(map(is_of_files, (*self.budgets, self.minimize)))

    @property
    def traded(self) -> str:
        """What error is traded for, of size and latency."""
        return "bytes" if self.size_matters else "latency_ms"

    @property
    def needs_energy(self) -> bool:
        return "energy_mj" in (*self.budgets, self.minimize)

    def noise_weight(self, task_given: bool) -> float:
        """What the noise/signal ratio of class scores counts for in the prices, beside their KL.

        KL is blind to a shift of all the scores. The default goal is not, and nor is a regression head that only
        looks like a classifier.
        """
        if not (self.has_quality_goal or any(map(is_of_files, self.budgets)) or self.minimize == ERROR):
            return DEFAULT_KL / DEFAULT_NOISE
        return 0.0 if task_given else INFERRED_NOISE_WEIGHT

    def check_applies_to(self, metric: Metric) -> None:
        if self.max_drop is not None and not (metric.has_drop or self.by_own_metric):
            raise InputError(
                f"--max-drop needs class scores or another measure, but the task is {metric.task}. "
                "Use --max-error, or name the task with --task."
            )

    @property
    def is_default(self) -> bool:
        is_asked = self.budgets or self.has_quality_goal or self.rewards_size
        return not is_asked and self.minimize in ("latency_ms", "error")

    def checks(self, metric: Metric, quality: Quality, look: int = 1) -> list[Check]:
        """The user's quality goals or, without any, the default goal. `look` is 1 more than the files that failed."""
        checks, rule = [], TASKS[metric.task]

        def of_error(name: str, limit: float) -> Check:
            upper = quality.error_interval[1]
            return Check(name, quality.error, limit, upper, bound(quality.expected_error, upper, look))

        if self.max_error is not None:
            checks.append(of_error(ERROR, self.max_error))
        if self.max_drop is not None and self.by_own_metric and not quality.own:  # only validation knows that metric
            checks.append(Check(ERROR, quality.guide, rule.default_error))
        elif self.max_drop is not None:
            name, points, most = f"{DROP} {quality.own.name if quality.own else 'points'}", quality.points, None
            # A drop of 0 can only be asked of the samples at hand.
            if self.max_drop and not quality.own and points.expected_drop is not None and points.expected_interval:
                most = bound(points.expected_drop, points.expected_interval[1], look, DROP_CARE)
            checks.append(Check(name, quality.drop, self.max_drop, quality.drop_interval[1], most))
        if quality.guard and not self.by_own_metric:
            allowed = self.max_error if self.max_error is not None else rule.default_error * (self.max_drop or 1)
            limit = quality.guard.limit(allowed, self.max_drop)
            checks.append(Check(VARIATION, quality.variation_lost, limit, quality.variation_interval[1]))
        if self.has_quality_goal:
            return checks + self.collapse_checks(quality)
        if metric.outputs:
            noise, upper = quality.noise_ratio, quality.noise_interval[1]
            checks.append(Check("noise/signal", noise, DEFAULT_NOISE, upper, bound(noise, upper, look)))
        if metric.loss and rule.bounds_error:
            checks.append(of_error(rule.error_name, rule.default_error))
        if metric.measure and metric.measure.default_change and quality.agreement is not None:
            checks.append(Check(CHANGED, 100 - quality.agreement, metric.measure.default_change))
        if metric.discrete:
            upper = quality.mismatch_interval[1] / 100
            checks.append(Check(MISMATCH, quality.discrete_mismatch, DEFAULT_DISCRETE_MISMATCH, upper))
        return checks

    def collapse_checks(self, quality: Quality) -> list[Check]:
        """What any model must pass, unless the user allowed its error outright."""
        if self.max_error is not None:
            return []
        points, sqnr_db = FLOOR if self.max_drop is None else FLOOR_UNDER_MAX_DROP
        points = points if self.by_own_metric else max(points, self.max_drop or 0)
        checks = [Check("noise/signal", quality.noise_ratio, most_noise := 10 ** (-sqnr_db / 10))]
        if quality.agreement is not None:
            checks.append(Check(CHANGED, 100 - quality.agreement, points))
        if quality.discrete_mismatch:
            checks.append(Check(MISMATCH, quality.discrete_mismatch, points / 100))
        if quality.guard and self.max_drop is None:
            checks.append(Check(VARIATION, quality.variation_lost, max(quality.guard.limit(FLOOR_ERROR), most_noise)))
        return checks

    def first_guess(self, metric: Metric) -> float:
        """The summed price at which to start looking for the quality goal."""
        if self.max_error is not None:
            return self.max_error
        if self.max_drop is not None and not self.by_own_metric:
            return TASKS[metric.task].error_per_point * (self.max_drop or LEAST_STEERED_DROP)
        return TASKS[metric.task].default_error


def worst(checks: list[Check]) -> float:
    return max((check.excess for check in checks), default=0.0)
