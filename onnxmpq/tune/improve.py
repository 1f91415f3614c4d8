"""After the search, each technique proposes a rival to the file in hand, and one loop accepts it or not.

Mixed precision and GPTQ are in the file already, so their rivals go without them. AdaRound and training are dear, and
their rivals add them.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnxmpq.deadline import Deadline
from onnxmpq.errors import Declined
from onnxmpq.goals import worst
from onnxmpq.prepare.rounding import Encodings, nearest_on
from onnxmpq.problem.plan import Plan
from onnxmpq.quant.allocation import Learning, Recipe, Training
from onnxmpq.quantities import tie_of
from onnxmpq.report.journal import ADAROUND, GPTQ, MIXED, TRAINING, Journal
from onnxmpq.runtime.session import RuntimeRefusal
from onnxmpq.tune.budgets import BudgetSearch, Candidate
from onnxmpq.tune.quality import QualitySearch, Verdict
from onnxmpq.tune.refinement import Refinement

WITHIN_REACH = 2.0  # × the goal; AdaRound and training rarely halve an error
LEARNING_SHARE = 0.45  # of their time
GROWTH = 1.005  # × its size is what training may make of a file that has no budget


@dataclass(frozen=True)
class Proposal:
    reason: str  # for trying the technique
    rival: Candidate | None = None
    errors: tuple[float, float] = (0, 0)  # without the technique, and with it
    adds: bool = False  # the rival is the one with it
    recipe: Mapping[str, Any] = field(default_factory=dict)  # what changes if the rival is accepted
    is_sound: bool = True  # nothing else that is known of the rival speaks against it


@dataclass(eq=False)
class Improvement:
    search: QualitySearch
    plan: Plan
    journal: Journal
    verdict: Verdict
    recipe: Recipe

    def run(self, spent: Mapping[str, float], time_share: float) -> tuple[Verdict, Recipe]:
        """`spent` has the seconds of the techniques that are done. The dear ones get a share of the time."""
        for technique, propose in (x for x in self._proposers(time_share) if x[0] not in self.plan.left_out):
            start = time.perf_counter()
            try:
                proposal = propose()
            except (Declined, RuntimeRefusal) as why:  # a model may refuse the variations of its inputs
                self.journal.skipped(technique, str(why))
                continue
            self.journal.tried(technique, proposal.reason)
            if not proposal.rival:
                continue
            (without, with_), accepted = proposal.errors, False
            if proposal.is_sound and (with_ < without if proposal.adds else without < with_):
                verdict = replace(self.search.verdict_on(proposal.rival), out_of_reach=self.verdict.out_of_reach)
                if accepted := verdict.can_replace(self.verdict):
                    self.verdict, self.recipe = verdict, self.recipe.model_copy(update=proposal.recipe)
            seconds = spent.get(technique, time.perf_counter() - start)
            self.journal.measured(technique, without, with_, seconds, kept=accepted == proposal.adds)
        return self.verdict, self.recipe

    def _proposers(self, time_share: float) -> Iterator[tuple[str, Callable[[], Proposal]]]:
        yield MIXED, self._uniform
        yield GPTQ, self._nearest
        refinement = Refinement(self.search.evaluator, self.verdict.candidate.built.allocation)
        deadline = asked if (asked := self.search.deadline) != Deadline() else Deadline.after(self.plan.refining_time)
        deadline, reserve = deadline.part(time_share), refinement.reserve_seconds
        yield ADAROUND, partial(self._refined, ADAROUND, refinement, deadline.part(LEARNING_SHARE, reserve))
        yield TRAINING, partial(self._refined, TRAINING, refinement, deadline.part(1, reserve))

    def _uniform(self) -> Proposal:
        """The best single format that takes no more bytes and time."""
        held, budgets = self.verdict.candidate, self.search.budgets
        formats = {held.built.allocation[layer.name] for layer in self.search.evaluator.given.layers}
        reason = f"the layers differ in price and cost; formats chosen: {len(formats)}"
        limits = {name: held.predicted[name] * (1 + tie_of(name)) for name in budgets.float_costs}
        choice = budgets.space.best_uniform("error", limits)
        if choice is None or not self.plan.checks_mixing or self.search.deadline.left < 0:
            return Proposal(reason)
        rival = budgets.candidate(choice)
        return Proposal(reason) if rival.built is held.built else Proposal(reason, rival, self._errors(rival, held))

    def _nearest(self) -> Proposal:
        held = self.verdict.candidate
        if not (grids := {store: encoding.grid for store, encoding in held.built.encodings.items()}):
            raise Declined("no layer is quantized")
        rival = self._rebuilt(nearest_on(self.search.evaluator.pricing.base, grids), "nearest rounding")
        reason = "it costs only one pass over the fitting samples"
        return Proposal(reason, rival, self._errors(rival, held), recipe={"compensated": False})

    def _refined(self, technique: str, refinement: Refinement, deadline: Deadline) -> Proposal:
        reason, held, evaluator = self._reason_to_refine(), self.verdict.candidate.built, self.search.evaluator

        def refine() -> tuple[Encodings, dict[str, Any], tuple[float, float]]:
            evaluator.unload()
            size, old = held.amounts["bytes"], held.encodings
            room = next((x.limit for x in self.verdict.checks if x.name == "bytes"), GROWTH * size) - size
            new, extent = (
                refinement.learned(old, refinement.plan_learning(old, deadline), deadline)
                if technique == ADAROUND
                else refinement.trained(old, room, deadline)
            )
            return new, extent.model_dump(), (refinement.error_of(old), refinement.error_of(new))

        cache = evaluator.given.cache.under(held.sha256, self.plan.refining_time)
        encodings, extent, errors = cache.stage(technique, refine)
        rival = self._rebuilt(encodings, technique)
        before, after = (evaluator.validation_quality(x).error for x in (held, rival.built))
        return Proposal(
            f"{reason}; {', '.join(f'{key} {value}'.replace('_', ' ') for key, value in extent.items())}",
            rival,
            errors,
            adds=True,
            recipe={"learning": Learning(**extent)} if technique == ADAROUND else {"training": Training(**extent)},
            is_sound=after <= before and math.isfinite(evaluator.tuning_quality(rival.built).guide),
        )

    def _reason_to_refine(self) -> str:
        if any(check.is_resource for check in self.verdict.missed):
            raise Declined("what is missed is a budget, which better weights cannot meet")
        if self.plan.refines_always:
            return "--effort max asks for it"
        if self.verdict.is_met:
            raise Declined("the goal is met without it; --effort max would run it all the same")
        if (excess := worst(self.verdict.missed)) > WITHIN_REACH:
            raise Declined(f"the goal is missed by {excess:.1f}×, more than it can win back")
        return f"the goal is missed by {excess:.2f}×"

    def _rebuilt(self, encodings: Encodings, technique: str) -> Candidate:
        held = self.verdict.candidate
        built = self.search.evaluator.build(held.built.allocation, encodings, technique)
        return self.search.budgets.candidate(held.choice, built)

    def _errors(self, without: Candidate, with_: Candidate) -> tuple[float, float]:
        return self.search.budgets.measure(without, "error"), self.search.budgets.measure(with_, "error")


def only_candidate(budgets: BudgetSearch, recipe: Recipe) -> Candidate:
    """Of a space with one allocation. A stored recipe's learning and training are redone, however long they take."""
    evaluator, choice = budgets.evaluator, budgets.space.problem.first
    allocation = budgets.space.allocation(choice)
    encodings, refinement = evaluator.encodings(allocation), Refinement(evaluator, allocation)
    with suppress(Declined):  # the allocation was edited, and left nothing to learn
        if recipe.learning:
            encodings = refinement.learned(encodings, recipe.learning, Deadline())[0]
        if recipe.training:
            encodings = refinement.retrained(encodings, recipe.training)
    return budgets.candidate(choice, evaluator.build(allocation, encodings))
