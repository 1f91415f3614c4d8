"""Turn goals into searches: find the limit on the summed prices at which the real file just meets its quality goal."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxmpq.deadline import Deadline
from onnxmpq.goals import DROP, SLOWER, Check, worst
from onnxmpq.metrics import Metric, Quality
from onnxmpq.metrics.intervals import bound
from onnxmpq.quantities import tie_of
from onnxmpq.tune.budgets import ROUNDS, BudgetSearch, Candidate
from onnxmpq.tune.evaluator import Built

AIM = 0.94  # of a quality limit, on the tuning samples, so that other inputs stay inside it too
NEAR_ENOUGH = 0.85  # of the aim; what is left buys under a tenth of a bit
SECANT_AIM = 0.95  # of the aim, which is the middle of what is near enough, or a little above
MAX_STRIDE = 10  # × the price in one round, since errors grow in proportion to prices only so far
MIN_STRIDE = 1.08  # × a price that passed; less would find the same file
RETREAT = 0.9  # × a price that failed, while none has passed
MAX_SHRINK = 0.25  # × the aim, after a miss on validation, which one sample may have caused
WIDENING = 2.5  # × the aim, while the user's own metric has that much room
ERROR_ALLOWANCE = 1.5  # × the least error, where the budgets rule out the default goal
LEAST_CAREFUL_PRICE = 0.05  # × the first guess; for KL, 0.001 a point: a third of what int8 costs an ImageNet model
WIDE_AIM, WIDE_FLOOR = AIM / 2, 1.05  # wide weights are priced roughly; and the last 5% of error would widen them all

Checker = Callable[[Quality], list[Check]]


@dataclass(frozen=True, eq=False)
class Verdict:
    candidate: Candidate
    checks: list[Check]  # the budgets, and the quality goal on the validation samples
    relaxed: bool = False  # the budgets left no room for the default goal
    out_of_reach: str | None = None  # a budget that no allocation meets

    @property
    def is_met(self) -> bool:
        return worst(self.checks) <= 1

    @property
    def missed(self) -> list[Check]:
        return [check for check in self.checks if check.excess > 1]

    @property
    def shortfall(self) -> tuple[float, float]:
        """Less is nearer to being met: first in the budgets, and then in quality."""
        return max(worst([check for check in self.checks if check.is_resource]), 1), max(worst(self.checks), 1)

    def can_replace(self, other: "Verdict") -> bool:
        """Whether it is met or, where `other` is not either, misses by no more."""
        return worst(self.checks) <= max(worst(other.checks), 1) and self.relaxed <= other.relaxed


@dataclass(eq=False)
class QualitySearch:
    budgets: BudgetSearch
    metric: Metric
    deadline: Deadline
    restricted: bool = False  # the user limited the formats, which like a budget can rule out the default goal
    tries_uniform: bool = True

    def __post_init__(self) -> None:
        self.goals, self.evaluator = self.budgets.goals, self.budgets.evaluator
        self._may_relax = not self.goals.has_quality_goal and (self.restricted or bool(self.goals.budgets))
        self._ceiling = math.inf  # on the price: one this high has failed validation
        self._looks: dict[Built, int] = {}  # at the validation samples

    def run(self) -> Verdict:
        """A file that the costs call fast is timed last. If it proves slow, a second search knows better."""
        verdict = self._searched()
        return self._searched() if any(check.name == SLOWER for check in verdict.missed) else verdict

    def verdict_on(self, candidate: Candidate) -> Verdict:
        checks = self._validation_checks(candidate)
        if relaxed := self._may_relax and worst(checks) > 1:
            checks = self.goals.collapse_checks(self.evaluator.validation_quality(candidate.built))
        return Verdict(candidate, self.budgets.checks(candidate) + checks, relaxed)

    def _searched(self) -> Verdict:
        if quantity := self.budgets.set_limits():
            floor = self.budgets.floors()[quantity]
            return Verdict(floor, self.budgets.checks(floor), out_of_reach=quantity)
        if self.goals.minimize != "error" and (found := self._verified()):
            return self.verdict_on(self._with_room(found))
        if not (best := self._least_error()):
            return self.verdict_on(self.budgets.closest())
        if self.goals.minimize != "error" and self._may_relax and self.verdict_on(best).relaxed:
            allowed, self._ceiling = ERROR_ALLOWANCE * self._error(best), math.inf

            def near_best(quality: Quality) -> list[Check]:
                return [Check("error", quality.guide, allowed), *self.goals.collapse_checks(quality)]

            faster = self._reach(near_best, AIM * ERROR_ALLOWANCE * best.price, 1.0, best)
            if faster and (verdict := self.verdict_on(faster)).is_met:
                return verdict
        return self.verdict_on(best)

    def _checks(self, quality: Quality) -> list[Check]:
        return self.goals.checks(self.metric, quality)

    def _validation_checks(self, candidate: Candidate) -> list[Check]:
        """A file that follows one that passed is no second chance, so it does not count as another look."""
        failed = sum(worst(self._checks_at(built)) > 1 for built in self._looks)
        self._looks.setdefault(candidate.built, failed + 1)
        return self._checks_at(candidate.built)

    def _checks_at(self, built: Built) -> list[Check]:
        return self.goals.checks(self.metric, self.evaluator.validation_quality(built), self._looks[built])

    def _excess(self, candidate: Candidate, checks: Checker | None = None) -> float:
        """On the tuning samples."""
        return worst((checks or self._checks)(self.evaluator.tuning_quality(candidate.built)))

    def _error(self, candidate: Candidate) -> float:
        return self.budgets.measure(candidate, "error")

    def _verified(self) -> Candidate | None:
        """The best candidate that meets the quality goal on the validation samples too."""
        aim, price, passed = AIM, AIM * self.goals.first_guess(self.metric), None
        for _ in range(ROUNDS):
            if not (found := self._reach(self._checks, price, aim)) or found is passed:
                break
            if (excess := worst(self._validation_checks(found))) <= 1:
                # Only the validation samples know the user's own metric, so only they can show that there is room.
                if not self.goals.by_own_metric or excess > 1 / WIDENING or self._ceiling < math.inf:
                    return found
                aim, price, passed = aim * WIDENING, price * WIDENING, found
            elif passed or found.price >= self._ceiling:  # the latter is already the least that there is
                break
            else:
                shrink = max(AIM / excess, MAX_SHRINK)
                aim = (min(aim, self._excess(found)) or aim) * shrink
                self._ceiling, price = found.price, found.price * shrink
        return passed

    def _with_room(self, found: Candidate) -> Candidate:
        """For a drop that can only be counted. A few samples may show none by chance, however coarse the file.

        A drop grows with the noise's amplitude, and a price with its power. So the price is cut by the square of how
        far the drop may be over its limit.
        """
        for check in self._validation_checks(found):
            if check.name.startswith(DROP) and check.limit and check.bound is None and check.upper:
                most = bound(0, check.upper - max(check.value, 0), 1) + max(check.value, 0)
                least = LEAST_CAREFUL_PRICE * self.goals.first_guess(self.metric)
                if (price := max(found.price * (check.limit / max(most, check.limit)) ** 2, least)) < found.price:
                    safer = self.budgets.best(self.goals.minimize, {"error": price}) or self._least_error()
                    return safer if safer and worst(self._validation_checks(safer)) <= 1 else found
        return found

    def _reach(self, checks: Checker, price: float, aim: float, best: Candidate | None = None) -> Candidate | None:
        """The best candidate whose checks stay within `aim` on the tuning samples, by the secant method."""
        objective, passed, failed = self.goals.minimize, 0.0, self._ceiling
        ideal = self.budgets.exact.least(objective, self.budgets.limits) * (1 + tie_of(objective))
        for _ in range(ROUNDS):
            within = self.budgets.best(objective, {"error": price})
            if not (found := within or self._least_error()):
                break
            if (excess := self._excess(found, checks)) <= aim:
                best, passed = self._better(best, found), max(passed, price, found.price)
                if excess >= NEAR_ENOUGH * aim or found.predicted[objective] <= ideal or self.deadline.left < 0:
                    break
            elif not within:
                break
            else:
                failed = min(failed, found.price)
            stride = float(np.clip(SECANT_AIM * aim / max(excess, 1e-9), 1 / MAX_STRIDE, MAX_STRIDE))
            if not passed < (price := (found.price or price) * stride) < failed:
                price = math.sqrt(passed * failed) if passed else RETREAT * failed
            if not MIN_STRIDE * passed < price < math.inf:
                break
        rival = self._uniform_rival(best, objective)
        if rival and rival.price < self._ceiling and self._excess(rival, checks) <= aim:
            return self._better(best, rival)
        return best

    def _least_error(self) -> Candidate | None:
        """Where a quality goal needs it, with weights wider than 8 bits."""
        best = self.budgets.best("error", {})
        if best and (rival := self._uniform_rival(best, "error")) and self._error(rival) < self._error(best):
            best = rival
        if best and not self._may_relax and (excess := self._excess(best)) > AIM:
            floor = WIDE_FLOOR * self.budgets.exact.least("error", self.budgets.limits)
            best = self.budgets.best("error", {"error": max(best.price * WIDE_AIM / excess, floor)}) or best
        return best

    def _uniform_rival(self, best: Candidate | None, objective: str) -> Candidate | None:
        return self.budgets.uniform_rival(best, objective) if best and self.tries_uniform else None

    def _better(self, held: Candidate | None, new: Candidate) -> Candidate:
        if held is None or held is new:
            return new
        if not self.goals.size_matters and held.predicted["wide_bytes"] != new.predicted["wide_bytes"]:
            return min(held, new, key=lambda candidate: candidate.predicted["wide_bytes"])
        objective = self.goals.minimize

        def cost(candidate: Candidate) -> float:
            """Between two close files, the summed latencies are steadier than a brief timing."""
            return candidate.built.amounts.get(objective, candidate.predicted[objective])

        is_tie = math.isclose(cost(held), cost(new), rel_tol=tie_of(objective))
        return min(held, new, key=self._error if is_tie else cost)
