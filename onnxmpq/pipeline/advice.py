"""After a miss: looser budgets and goals to search for, and which of them were met."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnxmpq.goals import CHANGED, DROP, SLOWER, Budget, Goals
from onnxmpq.metrics.intervals import bound
from onnxmpq.quantities import ERROR, QUANTITIES
from onnxmpq.report.verdict import suggested
from onnxmpq.tune.quality import AIM, MAX_STRIDE, QualitySearch, Verdict

STRIDES = (
    1,
    1.03,
    1.06,
    1.12,
    1.25,
    1.5,
    2,
)  # the least by which each try loosens the last, should its estimate fall short
TIMING_MARGIN = 1.05  # the next run is timed anew


class Advice:
    """Search for each of `tries`, and `record` the result before asking for the next."""

    def __init__(self, goals: Goals, search: QualitySearch, missed: Verdict) -> None:
        self._goals, self._deadline, self._first_needs = goals, search.deadline, _needs(search, missed)
        self._needs: Mapping[str, float] | None = None  # of the latest try; None if it was met
        self.would_do: dict[str, float] = {}  # each alone or, failing that, all `together`
        self.together = False

    def tries(self) -> Iterator[Goals]:
        for name in self._first_needs:
            yield from self._loosening([name])
        if not self.would_do:
            yield from self._loosening([*QUANTITIES, "drop", ERROR])
            self.together = len(self.would_do) > 1

    def record(self, search: QualitySearch, verdict: Verdict) -> None:
        self._needs = None if verdict.is_met else _needs(search, verdict)

    def _loosening(self, names: Collection[str]) -> Iterator[Goals]:
        """One limit at a time, since each changes what the others need."""
        needs, values, strides = self._first_needs, dict[str, float](), {name: iter(STRIDES) for name in names}
        while name := next((x for x in needs if x in names), None):
            if not (stride := next(strides[name], None)) or (values and self._deadline.left < 0):
                return
            values[name] = max(needs[name], values.get(name, 0) * stride)
            yield _as_typed(self._goals, values)
            if self._needs is None:
                self.would_do |= values
                return
            needs = self._needs


def _needs(search: QualitySearch, verdict: Verdict) -> Mapping[str, float]:
    """By estimate, what each budget or goal would have to be, if the others stay."""
    candidate, budgets = verdict.candidate, search.budgets
    needs = {"latency_ms" if x.name == SLOWER else x.name: x.value for x in verdict.missed if x.is_resource}
    # Answers change in proportion to the noise's amplitude, and prices are of its power.
    excesses = [x.excess ** (1 + x.name.startswith((DROP, CHANGED))) for x in verdict.missed if not x.is_resource]
    is_within_budgets, excess = not needs, max(excesses, default=0)
    limits = budgets.limits | ({ERROR: candidate.price * AIM / min(excess, MAX_STRIDE)} if excess else {})
    for name in (x for x in limits if x in search.goals.budgets and x not in needs and not verdict.out_of_reach):
        least = budgets.exact.least(name, {other: limit for other, limit in limits.items() if other != name})
        measured, predicted = budgets.measure(candidate, name), candidate.predicted[name]
        needs[name] = least + measured - predicted if name == "bytes" else least * (measured / (predicted or 1))
    for check in verdict.missed * is_within_budgets:
        if check.name.startswith(DROP):
            needs["drop"] = check.most
        else:  # the limit on the variation that is lost grows with the error that is allowed
            quality = search.evaluator.validation_quality(candidate.built)
            own = check.most if check.name == ERROR else bound(quality.expected_error, quality.error_interval[1], 1)
            needs[ERROR] = max(needs.get(ERROR, 0), own, (search.goals.max_error or 0) * check.excess)
    margins = {"latency_ms": TIMING_MARGIN if search.evaluator.backend.is_timed else 1}
    return {name: value * margins.get(name, 1) for name, value in needs.items() if 0 < value < math.inf}


def _as_typed(goals: Goals, values: Mapping[str, float]) -> Goals:
    typed = {name: suggested(name, value)[1] for name, value in values.items()}
    quality: dict[str, Any] = {f"max_{name}": float(typed.pop(name)) for name in ("drop", ERROR) if name in typed}
    budgets = {**goals.budgets, **{name: Budget.parse(text, name) for name, text in typed.items()}}
    return replace(goals, budgets={name: budgets[name] for name in QUANTITIES if name in budgets}, **quality)
