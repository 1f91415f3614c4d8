"""Turn goals into searches: find the limit on the summed prices at which the real file just meets its quality goal."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxmpq.deadline import Deadline
from onnxmpq.goals import SLOWER, Check, Goals, worst
from onnxmpq.metrics import Metric, Quality
from onnxmpq.search.exact import TIE
from onnxmpq.tune.budgets import ROUNDS, Budgeting, Candidate

AIM = 0.94  # of a quality limit, on the tuning samples, so that other inputs stay inside it too
NEAR_ENOUGH = 0.85  # of the aim
WIDENING = 2.5
ERROR_ALLOWANCE = 1.5  # × the least error, where the budgets rule out the default goal

Checker = Callable[[Quality], list[Check]]


@dataclass(frozen=True, eq=False)
class Verdict:
    candidate: Candidate
    checks: list[Check]  # the budgets, and the quality goal on the validation samples
    relaxed: bool = False  # the budgets left no room for the default goal

    @property
    def is_met(self) -> bool:
        return worst(self.checks) <= 1

    @property
    def shortfall(self) -> tuple[float, float]:
        """Less is nearer to being met: first in the budgets, and then in quality."""
        return max(worst([check for check in self.checks if check.is_resource]), 1), max(worst(self.checks), 1)

    def can_replace(self, other: "Verdict") -> bool:
        """Whether it is met or, where `other` is not either, misses by no more."""
        return worst(self.checks) <= max(worst(other.checks), 1) and self.relaxed <= other.relaxed


class Strategy:
    def __init__(self, search: Budgeting, metric: Metric, restricted: bool, deadline: Deadline) -> None:
        """`restricted` says that the user limited the formats, which like a budget can rule out the default goal."""
        self.search, self.metric, self.deadline = search, metric, deadline
        self.goals: Goals = search.goals
        self._may_relax = not self.goals.has_quality_goal and (restricted or bool(self.goals.budgets))
        self._ceiling = math.inf  # on the price: one this high has failed validation

    def run(self) -> Verdict:
        """A file that the costs call fast is timed last. If it proves slow, a second search knows better."""
        verdict = self._searched()
        return self._searched() if any(x.name == SLOWER and x.excess > 1 for x in verdict.checks) else verdict

    def _searched(self) -> Verdict:
        if extreme := self.search.out_of_reach():
            return Verdict(extreme, self.search.checks(extreme))
        if self.goals.minimize != "error" and (found := self._verified()):
            return self.verdict_on(found)
        if not (best := self._least_error()):
            return self.verdict_on(self.search.closest())
        if self.goals.minimize != "error" and self._may_relax and self.verdict_on(best).relaxed:
            allowed, self._ceiling = ERROR_ALLOWANCE * best.measured("error"), math.inf

            def near_best(quality: Quality) -> list[Check]:
                return [Check("error", quality.guide, allowed), *self.goals.collapse_checks(quality)]

            faster = self._reach(near_best, AIM * ERROR_ALLOWANCE * best.predicted["error"], 1.0, best)
            if faster and (verdict := self.verdict_on(faster)).is_met:
                return verdict
        return self.verdict_on(best)

    def verdict_on(self, candidate: Candidate) -> Verdict:
        quality = candidate.trial.validation
        checks = self._checks(quality)
        relaxed = self._may_relax and worst(checks) > 1
        return Verdict(
            candidate,
            self.search.checks(candidate) + (self.goals.collapse_checks(quality) if relaxed else checks),
            relaxed,
        )

    def _checks(self, quality: Quality) -> list[Check]:
        return self.goals.checks(self.metric, quality)

    def _verified(self) -> Candidate | None:
        """The best candidate that meets the quality goal on the validation samples too."""
        aim, price, passed = AIM, AIM * self.goals.first_guess(self.metric), None
        for _ in range(ROUNDS):
            if not (found := self._reach(self._checks, price, aim)) or found is passed:
                break
            if (excess := worst(self._checks(found.trial.validation))) <= 1:
                # Only the validation samples know the user's own metric, so only they can show that there is room.
                if not self.goals.by_own_metric or excess > 1 / WIDENING or self._ceiling < math.inf:
                    return found
                aim, price, passed = aim * WIDENING, price * WIDENING, found
            elif passed or found.predicted["error"] >= self._ceiling:  # the latter is already the least that there is
                break
            else:
                shrink = max(AIM / excess, 0.25)
                aim = (min(aim, worst(self._checks(found.trial.tuning))) or aim) * shrink
                self._ceiling, price = found.predicted["error"], found.predicted["error"] * shrink
        return passed

    def _reach(self, checks: Checker, price: float, aim: float, best: Candidate | None = None) -> Candidate | None:
        """The best candidate whose checks stay within `aim` on the tuning samples, by the secant method."""
        objective, passed, failed = self.goals.minimize, 0.0, self._ceiling
        ideal = self.search.exact.least(objective, self.search.limits)
        for _ in range(ROUNDS):
            within = self.search.best(objective, {"error": price})
            if not (found := within or self._least_error()):
                break
            excess = worst(checks(found.trial.tuning))
            if excess <= aim:
                best, passed = self._better(best, found), max(passed, price, found.predicted["error"])
                is_ideal = found.predicted[objective] <= ideal * (1 + TIE[objective])
                if excess >= NEAR_ENOUGH * aim or is_ideal or self.deadline.left < 0:
                    break
            elif not within:
                break
            else:
                failed = min(failed, found.predicted["error"])
            price = (found.predicted["error"] or price) * float(np.clip(0.95 * aim / max(excess, 1e-9), 0.1, 10))
            if not passed < price < failed:
                price = math.sqrt(passed * failed) if passed else 0.9 * failed
            if not 1.08 * passed < price < math.inf:
                break
        rival = best and self.search.uniform_rival(best, objective)
        if rival and rival.predicted["error"] < self._ceiling and worst(checks(rival.trial.tuning)) <= aim:
            return self._better(best, rival)
        return best

    def _least_error(self) -> Candidate | None:
        """Where a quality goal needs it, with weights wider than 8 bits."""
        best = self.search.best("error", {})
        rival = best and self.search.uniform_rival(best, "error")
        if best and rival and rival.measured("error") < best.measured("error"):
            best = rival
        if best and not self._may_relax and worst(self._checks(best.trial.tuning)) > AIM:
            floor = self.search.exact.least("error", self.search.limits)
            wanted = best.predicted["error"] * AIM / 2 / worst(self._checks(best.trial.tuning))
            best = self.search.best("error", {"error": max(wanted, floor * 1.05)}) or best
        return best

    def _better(self, held: Candidate | None, new: Candidate) -> Candidate:
        if held is None or held is new:
            return new
        if not self.goals.size_matters and held.predicted["wide_bytes"] != new.predicted["wide_bytes"]:
            return min(held, new, key=lambda candidate: candidate.predicted["wide_bytes"])
        objective = self.goals.minimize

        def cost(candidate: Candidate) -> float:
            """Between two close files, the summed latencies are steadier than a brief timing."""
            return candidate.predicted[objective] if objective == "latency_ms" else candidate.measured(objective)

        tied = math.isclose(cost(held), cost(new), rel_tol=TIE[objective])
        return min(held, new, key=lambda candidate: candidate.measured("error") if tied else cost(candidate))
