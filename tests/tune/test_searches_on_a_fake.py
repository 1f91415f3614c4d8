"""The budget and quality searches, against an evaluator that follows formulas. Enumeration is the oracle."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from graphs import normal

from onnxmpq.deadline import Deadline
from onnxmpq.formats import FLOAT, Format
from onnxmpq.goals import SLOWER, Budget, Goals
from onnxmpq.metrics import fit_metric
from onnxmpq.problem.space import SearchSpace
from onnxmpq.runtime.timing import Timing
from onnxmpq.search.problem import Problem
from onnxmpq.tune.budgets import BudgetSearch
from onnxmpq.tune.evaluator import Built
from onnxmpq.tune.quality import QualitySearch

FORMATS = [Format(2, 8), Format(3, 8), Format(4, 8), Format(6, 8), Format(8, 8), FLOAT]
WEIGHTS = np.array([9e3, 4e4, 2e4, 7e4])
SENSITIVITY = np.array([3, 0.2, 1, 0.1])
OUTPUTS = [{"y": normal(1, 500, seed=seed)} for seed in range(16)]
METRIC = fit_metric("tensor", OUTPUTS)


def predicted(layer, format_):
    bits = format_.weight_bits
    return {
        "error": 0 if format_.is_float else SENSITIVITY[layer] / 4**bits,
        "bytes": WEIGHTS[layer] * bits / 8,
        "wide_bytes": WEIGHTS[layer] * max(bits / 8 - 1, 0),
        "own_kernels": float(format_.has_own_kernel),
        "latency_ms": WEIGHTS[layer] / (1e4 if format_.is_float else 3e4),
    }


@dataclass
class Fake:
    """Its files are larger, and err by another amount, than predicted."""

    extra_bytes: int = 0
    error_factor: float = 1
    validation_factor: float = 1
    kernel_slowdown: float | None = None  # of the integer kernels on the clock; None if there is no clock

    def __post_init__(self):
        self.built, self.timed = {}, {}

    def total(self, formats, quantity):
        return sum(predicted(layer, format_)[quantity] for layer, format_ in enumerate(formats))

    def size(self, formats):
        return self.total(formats, "bytes") + self.extra_bytes

    def error(self, formats):
        return self.error_factor * self.total(formats, "error")

    def build(self, allocation):
        formats = tuple(allocation.values())
        return self.built.setdefault(
            formats, Built("search", allocation, {}, None, {"bytes": self.size(formats)}, 17, "")
        )

    def tuning_quality(self, built, factor=1):
        gain = np.float32(1 + (factor * self.error(built.allocation.values())) ** 0.5)
        return METRIC.total([METRIC.compare(y, {"y": gain * y["y"]}) for y in OUTPUTS])

    def validation_quality(self, built):
        return self.tuning_quality(built, self.validation_factor)

    def timing(self, built):
        if self.kernel_slowdown:
            formats = list(built.allocation.values())
            own = [
                predicted(i, x)["latency_ms"] * (self.kernel_slowdown if x.has_own_kernel else 1)
                for i, x in enumerate(formats)
            ]
            self.timed[built] = Timing(self.total([FLOAT] * len(WEIGHTS), "latency_ms"), sum(own), 0)
        return self.timed.get(built)

    def tie_ms(self, built, timing):
        return timing.float_ms


@dataclass(frozen=True)
class Step:
    name: str
    layer: bool = True


def search(fake, **goals):
    options = [(layer, format_) for layer in range(len(WEIGHTS)) for format_ in FORMATS]
    costs = {name: np.array([predicted(*option)[name] for option in options], float) for name in predicted(0, FLOAT)}
    problem = Problem(np.array([layer for layer, _ in options]), costs)
    space = SearchSpace([(Step(str(layer)), format_) for layer, format_ in options], problem)
    floats = {name: fake.total([FLOAT] * len(WEIGHTS), name) for name in ("bytes", "latency_ms")}
    verdict = QualitySearch(BudgetSearch(space, fake, Goals(**goals), floats), METRIC, Deadline()).run()
    return verdict, list(verdict.candidate.built.allocation.values())


def every():
    return itertools.product(FORMATS, repeat=len(WEIGHTS))


@pytest.mark.parametrize("extra_bytes", [-8000, 0, 15_000])
def test_a_size_budget_holds_for_the_file_and_is_spent_well(extra_bytes):
    fake = Fake(extra_bytes)
    verdict, formats = search(fake, budgets={"bytes": Budget(85_000, False)}, minimize="error")
    assert (verdict.is_met, fake.size(formats) <= 85_000) == (True, True)
    assert fake.error(formats) <= 1.05 * min(fake.error(x) for x in every() if fake.size(x) <= 85_000)


@pytest.mark.parametrize("error_factor", [0.1, 1, 8])
def test_a_quality_goal_is_found_however_far_off_the_prices_are(error_factor):
    fake = Fake(error_factor=error_factor)
    verdict, formats = search(fake, max_error=0.01, minimize="bytes")
    assert (verdict.is_met, fake.error(formats) <= 0.01, len(fake.built) < 12) == (True, True, True)
    assert fake.size(formats) <= min(fake.size(x) for x in every() if fake.error(x) <= 0.007)


def test_a_miss_on_validation_tightens_the_search():
    verdict, formats = search(fake := Fake(validation_factor=3), max_error=0.01, minimize="bytes")
    assert (verdict.is_met, 0.002 < 3 * fake.error(formats) <= 0.01) == (True, True)


def test_a_budget_below_the_floor_is_named_with_the_least_file():
    verdict, formats = search(Fake(), budgets={"bytes": Budget(1000, False)})
    assert (verdict.is_met, verdict.out_of_reach, set(formats)) == (False, "bytes", {FORMATS[0]})


def test_a_budget_can_relax_the_default_goal_but_not_a_given_one():
    budgets = {"bytes": Budget(60_000, False)}
    default, given = (search(Fake(), budgets=budgets, **goal)[0] for goal in ({}, {"max_error": 0.005}))
    assert (default.is_met, default.relaxed, given.is_met, given.out_of_reach) == (True, True, False, None)


@pytest.mark.parametrize(("slowdown", "integer"), [(1.2, True), (5, False)])
def test_kernels_that_the_clock_shows_to_be_slow_are_given_up(slowdown, integer):
    verdict, formats = search(Fake(kernel_slowdown=slowdown))
    assert (verdict.is_met, {format_.has_own_kernel for format_ in formats}) == (True, {integer})
    assert SLOWER not in [check.name for check in verdict.checks]
