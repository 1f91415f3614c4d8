"""The dear steps of recovery, AdaRound and then training: whether to take each, and whether to keep it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onnxmpq.deadline import Deadline
from onnxmpq.errors import Declined
from onnxmpq.goals import worst
from onnxmpq.pipeline.request import Request
from onnxmpq.quant.allocation import Learning, Recipe, Training
from onnxmpq.report.journal import ADAROUND, TRAINING, Journal
from onnxmpq.runtime.session import RuntimeRefusal
from onnxmpq.tune.quality import Strategy, Verdict
from onnxmpq.tune.refinement import Encodings, Refinement

WITHIN_REACH = 2.0  # × the goal; these steps rarely halve an error
UNBUDGETED_SECONDS = {"fast": 1, "default": 300, "max": 1200}  # for both steps, where there is no --time-budget
LEARNING_SHARE = 0.45  # of the time
RESERVE_RUNS, RESERVE_SECONDS = 3, 5  # for writing and verifying a step's file: per sample, and besides


@dataclass(frozen=True, eq=False)
class Escalation:
    request: Request
    strategy: Strategy
    refinement: Refinement
    journal: Journal

    def run(self, verdict: Verdict, recipe: Recipe, deadline: Deadline) -> tuple[Verdict, Recipe]:
        refinement, given = self.refinement, self.refinement.given
        runs = RESERVE_RUNS * (len(given.tuning) + len(given.validation)) + 3 * refinement.checked_samples
        reserve = RESERVE_SECONDS + runs * given.run_seconds
        verdict, learning = self._step(ADAROUND, verdict, self._learn, deadline.part(LEARNING_SHARE, reserve))
        verdict, training = self._step(TRAINING, verdict, self._train, deadline.part(1, reserve))
        plans = {"learning": learning and Learning(**learning), "training": training and Training(**training)}
        return verdict, recipe.model_copy(update=plans)

    def _step(
        self,
        step: str,
        verdict: Verdict,
        refine: Callable[[Verdict, Deadline], tuple[Encodings, Any]],
        deadline: Deadline,
    ) -> tuple[Verdict, dict[str, Any] | None]:
        """The verdict to go on with, and the step's plan if it is kept."""
        start, old = time.perf_counter(), verdict.candidate
        refinement, bench = self.refinement, old.trial.bench

        def compute() -> tuple[Encodings, dict[str, Any], float, float]:
            bench.unload()
            weights, plan = refine(verdict, deadline)
            return weights, plan.model_dump(), refinement.error_of(old.trial.encodings), refinement.error_of(weights)

        cache = refinement.given.cache.under(old.trial.sha256, self.request.effort, self.request.time_budget)
        try:
            reason, (weights, plan, before, after) = self._reason(verdict), cache.stage(step, compute)
        except (Declined, RuntimeRefusal) as why:  # a model may refuse the variations of its inputs
            self.journal.skipped(step, str(why))
            return verdict, None
        extent = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in plan.items())
        self.journal.tried(step, f"{reason}; {extent}")
        trial = bench.write(
            refinement.pricing.base, refinement.allocation, weights, refinement.pricing.prices.ranges, step
        )
        new = self.strategy.verdict_on(replace(old, trial=trial))
        no_worse = (
            after < before
            and math.isfinite(trial.tuning.guide)
            and trial.validation.error <= old.trial.validation.error
        )
        kept = no_worse and new.can_replace(verdict)
        self.journal.measured(step, before, after, time.perf_counter() - start, kept)
        return (new, plan) if kept else (verdict, None)

    def _reason(self, verdict: Verdict) -> str:
        missed = [check for check in verdict.checks if check.excess > 1]
        if self.request.effort == "fast":
            raise Declined("--effort fast leaves it out")
        if any(check.is_resource for check in missed):
            raise Declined("what is missed is a budget, which better weights cannot meet")
        if self.request.effort == "max":
            return "--effort max asks for it"
        if not missed:
            raise Declined("the goal is met without it; --effort max would run it all the same")
        if (excess := worst(missed)) > WITHIN_REACH:
            raise Declined(f"the goal is missed by {excess:.1f}×, more than it can win back")
        return f"the goal is missed by {excess:.2f}×"

    def _learn(self, verdict: Verdict, deadline: Deadline) -> tuple[Encodings, Learning]:
        weights = verdict.candidate.trial.encodings
        return self.refinement.learned(weights, self.refinement.plan_learning(weights, deadline), deadline)

    def _train(self, verdict: Verdict, deadline: Deadline) -> tuple[Encodings, Training]:
        trial, limits = verdict.candidate.trial, {check.name: check.limit for check in verdict.checks}
        return self.refinement.trained(
            trial.encodings, limits.get("bytes", 1.005 * trial.bytes) - trial.bytes, deadline
        )
