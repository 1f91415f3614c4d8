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
from onnxmpq.quantities import QUANTITIES, SIZE, tie_of
from onnxmpq.search.exact import Exact
from onnxmpq.search.moves import trade_offs
from onnxmpq.search.problem import Limits, pareto_front
from onnxmpq.tune.evaluator import Built, Evaluator

ROUNDS = 7  # most searches settle in two or three, and each costs a file
# Shares of a quantity's slack. After a miss the limit moves in by the first, which doubles at each further miss, so
# that the search lands inside at last. A limit that is raised stays short by the second.
BACK_OFF, HEADROOM = 1 / 16, 1 / 8
NEAR_FLOOR = 0.9  # of a budget; what a plan spends on accuracy is less than the rest
MIN_TIMING_MARGIN = 0.02
CLEARLY_FASTER = 0.85  # × the float model's latency, going by a timed file
SURELY_FASTER, SURE_MARGIN_MS = 0.8, 0.5  # ...and going by the summed costs alone
RIVAL_PRICE = 2.5  # × the best's; a sum of prices is seldom further than this from the truth
RIVAL_COST = 1.1  # × the best's, if a rival could win by having fewer wide weights

Method = Callable[[str, Limits], Array | None]  # from an objective and limits to a choice


@dataclass(frozen=True, eq=False)
class Candidate:
    choice: Array
    built: Built
    predicted: Mapping[str, float]  # by quantity

    @property
    def price(self) -> float:
        return self.predicted["error"]


class BudgetSearch:
    def __init__(
        self,
        space: SearchSpace,
        evaluator: Evaluator,
        goals: Goals,
        float_costs: Mapping[str, float],
        method: Method | None = None,
    ) -> None:
        """`float_costs` has every quantity. Without a `method`, the search is the exact one."""
        self.space, self.evaluator, self.goals, self.float_costs = space, evaluator, goals, float_costs
        self.exact, self._method = Exact(space.problem), method
        self.limits: dict[str, float] = {}  # on the predictions
        self._tried: dict[bytes, Candidate] = {}
        self._loosened: set[str] = set()
        # Unless a budget says otherwise, nothing slower than the float kernels is acceptable.
        floats = math.inf if "latency_ms" in goals.budgets else self.exact.least("latency_ms", {"own_kernels": 0})
        self._outruns_float = floats < math.inf
        if self._outruns_float:
            self.limits["latency_ms"] = floats

    def floors(self) -> dict[str, Candidate]:
        """For each budget, the allocation that takes the least of it."""
        return {name: self.candidate(self._exact(name, {}, wide_first=False)) for name in self.goals.budgets}

    def set_limits(self) -> str | None:
        """The first ones, from the floors. Returns a quantity whose floor is over its budget, if there is one."""
        floors = self.floors()
        self.limits |= {quantity: self._corrected(floor, quantity) for quantity, floor in floors.items()}
        return next((quantity for quantity, floor in floors.items() if self._check(floor, quantity).excess > 1), None)

    def is_near_a_floor(self) -> bool:
        return any(self._check(floor, quantity).excess > NEAR_FLOOR for quantity, floor in self.floors().items())

    def candidate(self, choice: Array | None, built: Built | None = None) -> Candidate:
        """With the weights that were priced, unless it is `built` with others."""
        assert choice is not None  # without limits there always is one
        predicted = {name: float(total) for name, total in self.space.problem.totals(choice).items()}
        if built:
            return Candidate(choice, built, predicted)
        built = self.evaluator.build(self.space.allocation(choice))
        return self._tried.setdefault(choice.tobytes(), Candidate(choice, built, predicted))

    def measure(self, candidate: Candidate, quantity: str) -> float:
        """As truly as it can be known. Latency is in proportion to the float model's cost."""
        if quantity == "error":
            return self.evaluator.tuning_quality(candidate.built).guide
        if quantity == "latency_ms" and (timing := self.evaluator.timing(candidate.built)):
            return timing.ratio * self.float_costs[quantity]
        return candidate.built.amounts.get(quantity, candidate.predicted[quantity])

    def checks(self, candidate: Candidate) -> list[Check]:
        checks = [self._check(candidate, quantity) for quantity in self.goals.budgets]
        if spare := self.goals.spare_size:
            checks.insert(0, Check("bytes", candidate.built.amounts["bytes"], spare.of(self.float_costs["bytes"])))
        slow = worst(checks) <= 1 and self._slowness(candidate)  # a file that is over a budget is not worth timing
        return [*checks, slow] if slow else checks

    def best(self, objective: str, limits: Limits) -> Candidate | None:
        """The best candidate inside `limits` whose file keeps every budget."""
        fitting = None
        for attempt in range(ROUNDS):
            if (choice := self._search(objective, {**self.limits, **limits})) is None:
                break
            if over := self._over(found := self.candidate(choice)):
                back_off = QUANTITIES[over].slack * BACK_OFF * 2**attempt
                self.limits[over] = self._corrected(found, over) * (1 - back_off)
                self._loosened.add(over)
            elif self._may_be_slow(found) and self._slowness(found):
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
        limits = self.limits | {"error": RIVAL_PRICE * best.price, "wide_bytes": best.predicted["wide_bytes"]}
        if objective != "error":
            reach = RIVAL_COST if best.predicted["wide_bytes"] else 1 + tie_of(objective) + SIZE.slack
            limits[objective] = min(limits.get(objective, math.inf), reach * best.predicted[objective])
        if (choice := self.space.best_uniform(objective, limits)) is None or self._over(
            rival := self.candidate(choice)
        ):
            return None
        return None if self._may_be_slow(rival) and self._slowness(rival) else rival

    def _over(self, candidate: Candidate) -> str | None:
        return next((quantity for quantity in self.goals.budgets if self._check(candidate, quantity).excess > 1), None)

    def _check(self, candidate: Candidate, quantity: str) -> Check:
        budget = self.goals.budgets[quantity]
        if quantity == "latency_ms" and (timing := self.evaluator.timing(candidate.built)):
            return Check(
                quantity, timing.latency_ms * (1 + max(timing.noise, MIN_TIMING_MARGIN)), budget.of(timing.float_ms)
            )
        return Check(quantity, self.measure(candidate, quantity), budget.of(self.float_costs[quantity]))

    def _corrected(self, candidate: Candidate, quantity: str) -> float:
        """The prediction that would just meet the budget, if predictions err as this candidate's did."""
        check, predicted = self._check(candidate, quantity), candidate.predicted[quantity]
        return predicted + check.limit - check.value if quantity == "bytes" else predicted / max(check.excess, 1e-9)

    def _loosen(self, found: Candidate) -> bool:
        """Raise, once, a limit that held the search back though the file had room to spare."""
        for quantity in (quantity for quantity in self.goals.budgets if quantity not in self._loosened):
            limit, slack = self.limits[quantity], QUANTITIES[quantity].slack
            if found.predicted[quantity] > limit * (1 - slack) and self._corrected(found, quantity) > limit * (
                1 + slack
            ):
                self.limits[quantity] = self._corrected(found, quantity) * (1 - slack * HEADROOM)
                self._loosened.add(quantity)
                return True
        return False

    def _may_be_slow(self, candidate: Candidate) -> bool:
        """Timing takes a while. It waits for the end, if the costs or the files timed so far leave no doubt."""
        timed = ((x, self.evaluator.timed.get(x.built)) for x in self._tried.values())
        fast = [x.predicted["latency_ms"] * CLEARLY_FASTER / timing.ratio for x, timing in timed if timing]
        foreseen = SURELY_FASTER * self.float_costs["latency_ms"] - SURE_MARGIN_MS
        is_doubtful = candidate.predicted["latency_ms"] > max(fast, default=foreseen)
        return bool(candidate.predicted["own_kernels"]) and is_doubtful

    def _slowness(self, candidate: Candidate) -> Check | None:
        """The check that a file fails by being slower than the float model. On the float kernels, it need only tie."""
        if not (self._outruns_float and (timing := self.evaluator.timing(candidate.built))):
            return None
        limit = (
            timing.float_ms if candidate.predicted["own_kernels"] else self.evaluator.tie_ms(candidate.built, timing)
        )
        return Check(SLOWER, timing.latency_ms, limit) if timing.latency_ms > limit else None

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
