"""The allocation problem, as arrays."""

import itertools
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from onnxmpq.formats import Array

Limits = Mapping[str, float]  # by quantity
Evaluate = Callable[[Array], float]  # a choice's error, from real forward passes
TOLERANCE = 1e-9  # of a limit: sums in another order differ in their last bits


@dataclass(frozen=True, eq=False)
class Charge:
    """A cost that is paid once if any of its clauses holds, such as converting a tensor that several layers read.

    A clause is a list of option sets, each from one unit, and holds when an option of every set is chosen.
    """

    clauses: Sequence[Sequence[Sequence[int]]]
    costs: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Problem:
    """A choice is an array with one option's index per unit. A unit's options are adjacent."""

    unit: Array  # of each option
    costs: Mapping[str, Array]  # by quantity, such as "error" or "bytes": what each option adds
    fixed: Mapping[str, float] = field(default_factory=dict)  # what every choice pays
    charges: Sequence[Charge] = ()
    ties: Sequence[tuple[Sequence[int], Sequence[int]]] = ()  # one of the first is chosen if one of the second is

    @cached_property
    def first(self) -> Array:
        """Each unit's first option."""
        return np.flatnonzero(np.diff(self.unit, prepend=-1))

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.unit)

    def totals(self, choices: Array) -> dict[str, Array]:
        """Every quantity, for one choice or for a stack of them."""
        totals = {name: cost[choices].sum(axis=-1) + self.fixed.get(name, 0.0) for name, cost in self.costs.items()}
        if not any(charge.clauses for charge in self.charges):
            return totals
        members, clauses, needed, charges, prices = self._charge_tables
        stack = choices.reshape(-1, choices.shape[-1])
        chosen = np.zeros((len(stack), len(self.unit) + 1), np.uint8)
        np.put_along_axis(chosen, stack, 1, axis=1)
        holds = np.add.reduceat(chosen[:, members], clauses, axis=1, dtype=np.uint8) == needed
        paid = np.logical_or.reduceat(holds, charges, axis=1)
        return {name: total + (paid @ prices[name]).reshape(choices.shape[:-1]) for name, total in totals.items()}

    def tied(self, choices: Array) -> Array:
        """A stack of choices in which each broken tie is mended, by moving the later unit to its nearest option."""
        choices = choices.copy()
        for needed, by in self.ties:
            if needed and self.unit[needed[0]] > self.unit[by[0]]:
                unit, options = self.unit[needed[0]], np.array(needed)
                broken = np.isin(choices[:, self.unit[by[0]]], by)
                choices[broken, unit] = options[np.abs(choices[broken, unit, None] - options).argmin(axis=1)]
        return choices

    @cached_property
    def _charge_tables(self) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        """All clauses' options end to end, where each clause starts, its sets, where each charge starts, and its costs.

        `reduceat` cannot take an empty run, so each clause has one more option, which is never chosen.
        """
        charges = [charge for charge in self.charges if charge.clauses]
        clauses = [clause for charge in charges for clause in charge.clauses]
        members = [[len(self.unit), *itertools.chain(*clause)] for clause in clauses]
        needed = np.array([len(clause) for clause in clauses])
        prices = {name: np.array([charge.costs.get(name, 0.0) for charge in charges]) for name in self.costs}
        return np.concatenate(members), _starts(members), needed, _starts([x.clauses for x in charges]), prices


def overrun(totals: Mapping[str, Array], limits: Limits) -> Array:
    """How far each choice is outside its limits, as a sum of shares of them. 0 if it is inside."""
    shares = [np.maximum(totals[q] - limit * (1 + TOLERANCE), 0) / (abs(limit) or 1) for q, limit in limits.items()]
    return sum(shares, np.zeros_like(totals["error"]))


def pareto_front(error: Array, cost: Array) -> Array:
    """The indices of the points that no other beats on both, by rising cost."""
    order = np.lexsort((error, cost))
    return order[error[order] < np.concatenate([[np.inf], np.minimum.accumulate(error[order])[:-1]])]


def _starts(runs: Sequence[Sized]) -> Array:
    return np.cumsum([0, *map(len, runs[:-1])])
