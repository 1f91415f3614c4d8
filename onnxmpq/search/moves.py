"""Greedy moves that the heuristic searches share, each on a whole stack of choices at once."""

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.search.problem import Limits, Problem, overrun

MAX_PASSES = 40  # enough for every unit to move a dozen times
MOVE_ONE_IN = 3  # units at most in a pass, since each move opens another that may be better
RATES = 1e-2, 1e3  # λ, × the typical error per cost: from hardly minding the cost to minding nothing else


def marginal_costs(problem: Problem) -> dict[str, Array]:
    """Each option's own costs, plus an even share of the charges that it can bring about by itself."""
    costs = {name: cost.astype(float) for name, cost in problem.costs.items()}
    for charge in problem.charges:
        for (options,) in (clause for clause in charge.clauses if len(clause) == 1):
            for name, cost in charge.costs.items():
                costs[name][options] += cost / len(charge.clauses)
    return costs


def best_per_unit(problem: Problem, scores: Array) -> Array:
    """The choice with each unit's lowest score, for scores of shape [..., options]."""
    lowest = np.minimum.reduceat(scores, problem.first, axis=-1)[..., problem.unit]
    indices = np.where(scores == lowest, np.arange(len(problem.unit)), len(problem.unit))
    return np.minimum.reduceat(indices, problem.first, axis=-1)


def trade_offs(problem: Problem, cost: str, count: int = 32) -> Array:
    """A stack of choices, from the least `cost` to the least error: each makes error + λ·cost least, for its own λ."""
    if not len(problem.unit):
        return problem.first[None]
    marginal = marginal_costs(problem)
    scale = max(np.median(np.abs(marginal["error"])), 1e-12) / max(np.median(marginal[cost]), 1e-12)
    rates = scale * np.geomspace(*RATES, count)[:, None]
    return problem.tied(best_per_unit(problem, marginal["error"] + rates * marginal[cost]))


class Repair:
    """Brings choices inside the limits, by the moves that give up the least `value` for what they save."""

    def __init__(self, problem: Problem, value: Array, limits: Limits) -> None:
        self.problem, self.value, self.limits = problem, value, limits
        marginal = marginal_costs(problem)
        self.shares = {name: marginal[name] / (abs(limit) or 1) for name, limit in limits.items()}

    def __call__(self, choices: Array) -> Array:
        problem = self.problem
        choices = problem.tied(choices)
        for _ in range(MAX_PASSES):
            totals = problem.totals(choices)
            excess = overrun(totals, self.limits)
            if not (rows := np.flatnonzero(excess > 0)).size:
                break
            held = choices[rows][:, problem.unit]  # for each option, the one that it would replace
            over = {name: totals[name][rows, None] > limit for name, limit in self.limits.items()}
            saving = sum(over[name] * (share[held] - share) for name, share in self.shares.items())
            with np.errstate(divide="ignore", invalid="ignore"):
                rate = np.where(saving > 1e-12, (self.value - self.value[held]) / saving, np.inf)
            moves = best_per_unit(problem, rate)
            rates, savings = (np.take_along_axis(x, moves, axis=1) for x in (rate, saving))
            order = np.argsort(rates, axis=1)  # take the best moves, until they save enough
            ordered = np.take_along_axis(savings, order, axis=1)
            among_best = np.arange(len(order[0])) <= len(order[0]) // MOVE_ONE_IN
            wanted = (np.cumsum(ordered, axis=1) - ordered < excess[rows, None]) & among_best
            taken = np.take_along_axis(wanted, np.argsort(order, axis=1), axis=1) & np.isfinite(rates)
            if not taken.any():
                break
            choices[rows] = problem.tied(np.where(taken, moves, choices[rows]))
        return choices
