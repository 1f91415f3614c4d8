"""After a miss: looser budgets and goals, each of which a search has met."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from onnxmpq.deadline import Deadline
from onnxmpq.goals import DROP, SLOWER, Budget, Goals, worst
from onnxmpq.quantities import ERROR, QUANTITIES
from onnxmpq.report.verdict import suggested
from onnxmpq.tune.budgets import Budgeting
from onnxmpq.tune.quality import AIM, Verdict

Found = tuple[Budgeting, Verdict]
STEPS = 1.03, 1.06, 1.12, 1.25, 1.5, 2  # the least by which each try loosens the last, should its estimate fall short
TIMING_MARGIN = 1.05  # the next run is timed anew


def what_would_do(
    goals: Goals, missed: Found, search: Callable[[Goals], Found], deadline: Deadline
) -> tuple[dict[str, float], bool]:
    """Limits by name that each do alone or, failing that, that do together; and whether it is the latter."""

    def loosened(names: Collection[str]) -> dict[str, float]:
        found, values = missed, dict[str, float]()
        for step in STEPS:
            needed = {name: value for name, value in _needs(*found).items() if name in names}
            if not needed or (values and deadline.left < 0):
                break
            if len(names) > 1:  # one at a time, since each changes what the others need
                needed = dict([next(iter(needed.items()))])
            values |= {name: max(value, values.get(name, 0) * step) for name, value in needed.items()}
            if (found := search(_with(goals, values)))[1].is_met:
                return values
        return {}

    alone = {name: value for name in _needs(*missed) for value in loosened([name]).values()}
    together = {} if alone else loosened([*goals.budgets, "latency_ms", "drop", ERROR])
    return alone or together, len(together) > 1


def _needs(search: Budgeting, verdict: Verdict) -> dict[str, float]:
    """By estimate, what each budget or goal would have to be, if the others stay."""
    candidate, missed = verdict.candidate, [check for check in verdict.checks if check.excess > 1]
    margins = {"latency_ms": TIMING_MARGIN if candidate.trial.timing else 1}
    needs = {"latency_ms" if x.name == SLOWER else x.name: x.value for x in missed if x.is_resource}
    if not search.blocker:
        excess = worst([check for check in missed if not check.is_resource])
        price = candidate.predicted["error"] * AIM / min(excess, 10) if excess else math.inf
        for quantity in (quantity for quantity in search.limits if quantity in search.goals.budgets):
            limits = {**search.limits, "error": price} if excess else dict(search.limits)
            del limits[quantity]
            if quantity not in needs and (least := search.exact.least(quantity, limits)) < math.inf:
                scale = candidate.measured(quantity) / (candidate.predicted[quantity] or 1)
                needs[quantity] = (
                    least + candidate.trial.bytes - candidate.predicted["bytes"]
                    if quantity == "bytes"
                    else least * scale
                )
    if not any(check.is_resource for check in missed):
        quality = candidate.trial.validation
        for check in missed:
            needs |= {"drop": quality.drop} if check.name.startswith(DROP) else {ERROR: quality.error}
    return {name: value * margins.get(name, 1) for name, value in needs.items() if 0 < value < math.inf}


def _with(goals: Goals, values: Mapping[str, float]) -> Goals:
    """As the user would type them."""
    typed = {name: suggested(name, value)[1] for name, value in values.items()}
    quality = {f"max_{name}": float(typed.pop(name)) for name in ("drop", ERROR) if name in typed}
    budgets = {**goals.budgets, **{name: Budget.parse(text, name) for name, text in typed.items()}}
    return replace(goals, budgets={name: budgets[name] for name in QUANTITIES if name in budgets}, **quality)  # type: ignore[arg-type]
