"""The exact search: an integer program, solved by HiGHS.

There is one binary variable per option, and one variable per charge that each of its clauses forces up to 1.
"""

from collections.abc import Iterator, Mapping

import highspy
import numpy as np

from onnxmpq.formats import Array
from onnxmpq.search.problem import TOLERANCE, Limits, Problem

MAX_NODES = 300  # a count and not a time, so that runs repeat
PATIENT_NODES = 100_000  # if those found nothing, which does not show that there is no answer
ROW_SCALE = 1e3  # lifts a row far above the solver's absolute tolerance of 1e-6
MAX_COST = 1e13  # HiGHS takes much larger ones for infinite

Row = tuple[Mapping[int, float], float, float]  # coefficients, and the least and the most that their sum may be


def solve(
    problem: Problem, objective: str, limits: Limits, gap: float = 0.0, start: Array | None = None
) -> Array | None:
    """The choice with the least `objective`, to within `gap`, among those inside `limits`. None if there is none.

    `start` is a choice that is known to be inside them.
    """
    options, rows = len(problem.unit), list(_structure(problem))
    if not options:
        return problem.first
    allowed = np.ones(options + len(problem.charges))
    # Errors span many decades and the solver's tolerances are absolute, so each row is scaled to its own slack.
    for name, limit in limits.items():
        extra, floor = _above_cheapest(problem, name)
        slack = limit - floor + TOLERANCE * abs(limit)
        if slack < 0:
            return None
        allowed[extra > slack] = 0
        used = np.flatnonzero((extra > 0) & (extra <= slack))
        rows.append((dict(zip(used.tolist(), ROW_SCALE * extra[used] / slack, strict=True)), -np.inf, ROW_SCALE))
    extra, floor = _above_cheapest(problem, objective)
    unit = np.median(extra[extra > 0]) / ROW_SCALE if extra.any() else 1.0

    solver, everyone = highspy.Highs(), np.arange(len(allowed), dtype=np.int32)
    settings = {"output_flag": False, "mip_allow_restart": False, "mip_max_nodes": MAX_NODES if gap else 2**30}
    for option, value in (settings | {"mip_rel_gap": gap}).items():
        solver.setOptionValue(option, value)
    solver.addVars(len(allowed), np.zeros(len(allowed)), allowed)
    solver.changeColsCost(len(allowed), everyone, np.minimum(extra / unit, MAX_COST))
    solver.changeObjectiveOffset(floor / unit)
    solver.changeColsIntegrality(options, everyone[:options], np.ones(options, np.uint8))
    for terms, low, high in rows:
        solver.addRow(low, high, len(terms), np.array(list(terms), np.int32), np.array(list(terms.values()), float))
    if start is not None:
        solver.setSolution(options, everyone[:options], np.isin(everyone[:options], start).astype(float))
    solver.run()
    if not _has_answer(solver) and solver.getModelStatus() == highspy.HighsModelStatus.kSolutionLimit:
        solver.setOptionValue("mip_max_nodes", PATIENT_NODES)
        solver.setOptionValue("mip_max_improving_sols", 1)
        solver.run()
    if not _has_answer(solver):
        return start
    return np.flatnonzero(np.array(solver.getSolution().col_value[:options]) > 0.5)


def _has_answer(solver: highspy.Highs) -> bool:
    return bool(solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible)


def _structure(problem: Problem) -> Iterator[Row]:
    options = len(problem.unit)
    for group in np.split(np.arange(options), problem.first[1:]):
        yield dict.fromkeys(group.tolist(), 1.0), 1, 1
    for needed, by in problem.ties:
        yield dict.fromkeys(needed, 1.0) | dict.fromkeys(by, -1.0), 0, np.inf
    for index, charge in enumerate(problem.charges):
        for clause in charge.clauses:
            terms = {option: 1.0 for alternatives in clause for option in alternatives}
            yield terms | {options + index: -1.0}, -np.inf, len(clause) - 1


def _above_cheapest(problem: Problem, name: str) -> tuple[Array, float]:
    """What each variable adds to a quantity beyond its unit's cheapest option, and the sum of those cheapest."""
    least = np.minimum.reduceat(problem.costs[name], problem.first)
    charges = [charge.costs.get(name, 0.0) for charge in problem.charges]
    floor = float(least.sum()) + problem.fixed.get(name, 0.0)
    return np.concatenate([problem.costs[name] - least[problem.unit], charges]), floor
