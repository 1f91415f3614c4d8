"""Search inside the budgets, and correct the search's predictions by what its files really take.

Costs are sums over layers, so they are near the truth and not on it. A budget is met by solving, measuring the file,
moving the limit by the miss, and solving again.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.goals import SLOWER, Check, Goals, worst
from onnxmpq.problem.space import SearchSpace
from onnxmpq.quant.allocation import Allocation
from onnxmpq.search.exact import TIE, Exact
from onnxmpq.search.moves import trade_offs
from onnxmpq.search.problem import Limits, pareto_front
from onnxmpq.tune.evaluator import Trial

ROUNDS = 7
NEAR_FLOOR = 0.9
MIN_TIMING_MARGIN = 0.02
CLEARLY_FASTER = 0.85  # × the float model's latency, going by a timed file
SURELY_FASTER, SURE_MARGIN_MS = 0.8, 0.5  # ...and going by the summed costs alone
# More of a budget than this left unspent is worth another search.
SLACK = {"bytes": 0.004, "latency_ms": 0.04, "energy_mj": 1.0}

Method = Callable[[str, Limits], Array | None]  # from an objective and limits to a choice


@dataclass(frozen=True, eq=False)
class Candidate:
    choice: Array
    trial: Trial
    predicted: Mapping[str, float]
    float_costs: Mapping[str, float]

    @property
    def speed(self) -> float | None:
        """Its latency as a share of the float model's, if it has been timed."""
        timing = vars(self.trial).get("timing")
        return timing.latency_ms / timing.float_ms if timing else None

    def measured(self, quantity: str) -> float:
        """As truly as it can be known. Latency is in step with the float model's, whatever else the machine does."""
        if quantity == "error":
            return self.trial.tuning.guide
        if quantity == "latency_ms" and (timing := self.trial.timing):
            return timing.latency_ms / timing.float_ms * self.float_costs[quantity]
        return self.trial.bytes if quantity == "bytes" else self.predicted[quantity]


class Budgeting:
    def __init__(
        self,
        space: SearchSpace,
        goals: Goals,
        float_costs: Mapping[str, float],
        write: Callable[[Allocation], Trial],
        method: Method | None,
        with_rivals: bool = True,
    ) -> None:
        """`float_costs` holds the float model's bytes too. Without a `method`, the search is the exact one."""
        self.space, self.goals, self.float_costs, self._write, self._method = space, goals, float_costs, write, method
        self.exact, self._with_rivals = Exact(space.problem), with_rivals
        self.limits: dict[str, float] = {}  # on the predictions
        self.blocker: str | None = None  # a quantity whose budget even the best allocation for it misses
        self.is_near_a_floor = False  # some budget leaves little room, or none, above the least that it can be
        self._tried: dict[bytes, Candidate] = {}
        self._loosened: set[str] = set()
        # Unless a budget says otherwise, nothing slower than the float kernels is acceptable.
        floats = math.inf if "latency_ms" in goals.budgets else self.exact.least("latency_ms", {"own_kernels": 0})
        self._outruns_float = floats < math.inf
        if self._outruns_float:
            self.limits["latency_ms"] = floats

    def out_of_reach(self) -> Candidate | None:
        """Set the first limits. If even the best allocation for some budget misses it, that allocation."""
        extremes = {q: self.candidate(self._exact(q, {}, wide_first=False)) for q in self.goals.budgets}
        self.limits |= {quantity: self._corrected(extreme, quantity) for quantity, extreme in extremes.items()}
        self.blocker = next((q for q, extreme in extremes.items() if self._check(extreme, q).excess > 1), None)
        self.is_near_a_floor = any(self._check(x, q).excess > NEAR_FLOOR for q, x in extremes.items())
        return extremes[self.blocker] if self.blocker else None

    def candidate(self, choice: Array | None) -> Candidate:
        assert choice is not None  # without limits there always is one
        if choice.tobytes() not in self._tried:
            predicted = {name: float(total) for name, total in self.space.problem.totals(choice).items()}
            self._tried[choice.tobytes()] = Candidate(
                choice, self._write(self.space.allocation(choice)), predicted, self.float_costs
            )
        return self._tried[choice.tobytes()]

    def checks(self, candidate: Candidate) -> list[Check]:
        budgets = [self._check(candidate, quantity) for quantity in self.goals.budgets]
        if spare := self.goals.spare_size:
            budgets.insert(0, Check("bytes", candidate.trial.bytes, spare.of(self.float_costs["bytes"])))
        if worst(budgets) <= 1 and self._is_slow(candidate):  # a file that is over a budget is not worth timing
            return budgets + self._speed_checks(candidate)
        return budgets

    def fits(self, candidate: Candidate) -> bool:
        over = any(self._check(candidate, quantity).excess > 1 for quantity in self.goals.budgets)
        return not (over or (self._may_be_slow(candidate) and self._is_slow(candidate)))

    def best(self, objective: str, limits: Limits) -> Candidate | None:
        """The best candidate inside `limits` whose file keeps every budget."""
        fitting = None
        for attempt in range(ROUNDS):
            if (choice := self._search(objective, {**self.limits, **limits})) is None:
                break
            found = self.candidate(choice)
            if over := next((q for q in self.goals.budgets if self._check(found, q).excess > 1), None):
                self.limits[over] = self._corrected(found, over) * (1 - SLACK[over] / 16 * 2**attempt)
                self._loosened.add(over)
            elif self._may_be_slow(found) and self._is_slow(found):
                limits = {**limits, "own_kernels": 0}
            elif not self._loosen(fitting := found):
                break
        return fitting

    def front(self) -> list[dict[str, float]]:
        """Predicted points that nothing found beats on both error and cost, for the report."""
        problem, cost = self.space.problem, self.goals.traded
        totals = problem.totals(np.vstack([*trade_offs(problem, cost), *(x.choice for x in self._tried.values())]))
        front = pareto_front(totals["error"], totals[cost])
        return [{name: float(totals[name][index]) for name in ("error", *self.float_costs)} for index in front]

    def closest(self) -> Candidate:
        """For budgets that cannot hold together: the best for the last of them, inside the others if possible."""
        *others, last = list(self.goals.budgets) or ["latency_ms"]
        choice = self._exact(last, {quantity: self.limits[quantity] for quantity in others}, wide_first=False)
        return self.candidate(self._exact(last, {}, wide_first=False) if choice is None else choice)

    def uniform_rival(self, best: Candidate, objective: str) -> Candidate | None:
        """Layers interact, which no sum shows. So the best uniform allocation is run too, if it is predicted close."""
        if not self._with_rivals:
            return None
        limits = self.limits | {"error": 2.5 * best.predicted["error"], "wide_bytes": best.predicted["wide_bytes"]}
        if objective != "error":
            reach = 1.1 if best.predicted["wide_bytes"] else 1 + TIE[objective] + SLACK["bytes"]  # or it cannot win
            limits[objective] = min(limits.get(objective, math.inf), reach * best.predicted[objective])
        choice = self.space.best_uniform(objective, limits)
        return rival if choice is not None and self.fits(rival := self.candidate(choice)) else None

    def _check(self, candidate: Candidate, quantity: str) -> Check:
        budget, value = self.goals.budgets[quantity], candidate.measured(quantity)
        limit = budget.of(self.float_costs[quantity])
        if quantity == "latency_ms" and (timing := candidate.trial.timing):
            value, limit = timing.latency_ms * (1 + max(timing.noise, MIN_TIMING_MARGIN)), budget.of(timing.float_ms)
        return Check(quantity, value, limit)

    def _corrected(self, candidate: Candidate, quantity: str) -> float:
        """The prediction that would just meet the budget, if predictions err as this candidate's did."""
        check, predicted = self._check(candidate, quantity), candidate.predicted[quantity]
        return predicted + check.limit - check.value if quantity == "bytes" else predicted / max(check.excess, 1e-9)

    def _loosen(self, found: Candidate) -> bool:
        """Raise, once, a limit that held the search back though the file had room to spare."""
        for quantity in self.goals.budgets.keys() - self._loosened:
            binding = found.predicted[quantity] > self.limits[quantity] * (1 - SLACK[quantity])
            if binding and self._corrected(found, quantity) > self.limits[quantity] * (1 + SLACK[quantity]):
                self.limits[quantity] = self._corrected(found, quantity) * (1 - SLACK[quantity] / 8)
                self._loosened.add(quantity)
                return True
        return False

    def _may_be_slow(self, candidate: Candidate) -> bool:
        """Timing takes a while. It waits for the end, if the costs or the files timed so far leave no doubt."""
        fast = [x.predicted["latency_ms"] * CLEARLY_FASTER / x.speed for x in self._tried.values() if x.speed]
        foreseen = SURELY_FASTER * self.float_costs["latency_ms"] - SURE_MARGIN_MS
        is_doubtful = candidate.predicted["latency_ms"] > max(fast, default=foreseen)
        return bool(candidate.predicted["own_kernels"]) and is_doubtful

    def _is_slow(self, candidate: Candidate) -> bool:
        return worst(self._speed_checks(candidate)) > 1

    def _speed_checks(self, candidate: Candidate) -> list[Check]:
        """On the float kernels a model ties with the float model, so there the clock's noise is allowed for."""
        if not (self._outruns_float and (timing := candidate.trial.timing)):
            return []
        limit = timing.float_ms if candidate.predicted["own_kernels"] else candidate.trial.tie_ms(timing)
        return [Check(SLOWER, timing.latency_ms, limit)]

    def _search(self, objective: str, limits: Limits) -> Array | None:
        if not self._method or objective != self.goals.minimize:
            return self._exact(objective, limits, wide_first=not self.goals.size_matters)
        if not self.goals.size_matters:
            limits = {**limits, "wide_bytes": self.exact.least("wide_bytes", limits)}
        return None if math.inf in limits.values() else self._method(objective, limits)

    def _exact(self, objective: str, limits: Limits, wide_first: bool) -> Array | None:
        """With `wide_first`, weights stay at 8 bits or fewer unless a layer needs more."""
        tie_break = "latency_ms" if objective == "error" else "error"
        return self.exact.best(["wide_bytes"] * wide_first + [objective, tie_break], limits)
