"""Several criteria in order of rank, each made least by the integer program."""

import math
from collections.abc import Sequence

from onnxmpq.formats import Array
from onnxmpq.quantities import tie_of
from onnxmpq.search.ilp import solve
from onnxmpq.search.problem import Limits, Problem

GAP, ERROR_GAP = 0.004, 0.03  # of the solver; prices are far less certain than costs


class Exact:
    """No question is solved twice."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._solved: dict[object, Array | None] = {}

    def best(self, criteria: Sequence[str], limits: Limits, start: Array | None = None) -> Array | None:
        """Make each criterion least in turn, among the choices that tie on those before it. None if none is inside."""
        limits, choice = dict(limits), start
        for name in criteria:
            if (key := (name, *sorted(limits.items()))) not in self._solved:
                self._solved[key] = solve(self.problem, name, limits, ERROR_GAP if name == "error" else GAP, choice)
            if (choice := choice if self._solved[key] is None else self._solved[key]) is None:
                break
            least = float(self.problem.totals(choice)[name])
            tie = tie_of(name) if limits else 0
            limits[name] = max(min(least + abs(least) * tie, limits.get(name, math.inf)), least)
        return choice

    def least(self, objective: str, limits: Limits) -> float:
        """Infinite if no choice is inside the limits."""
        choice = self.best([objective], limits)
        return math.inf if choice is None else float(self.problem.totals(choice)[objective])
