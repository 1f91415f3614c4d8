"""The main job on one target: search, verify, escalate and report."""

import copy
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onnxmpq.deadline import Deadline
from onnxmpq.errors import Declined
from onnxmpq.goals import Goals
from onnxmpq.graph.layers import by_store
from onnxmpq.pipeline.advice import what_would_do
from onnxmpq.pipeline.preparation import Preparation, prepare_search
from onnxmpq.pipeline.reporting import Run, build_report
from onnxmpq.pipeline.request import Request
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.rounding import nearest_on
from onnxmpq.problem.deployment import Deployment
from onnxmpq.problem.space import search_space
from onnxmpq.quant.allocation import Allocation, dump_allocation
from onnxmpq.report.journal import GPTQ, MIXED
from onnxmpq.report.records import Report
from onnxmpq.search.exact import TIE
from onnxmpq.tune.budgets import Budgeting
from onnxmpq.tune.evaluator import Bench, Trial
from onnxmpq.tune.improve import UNBUDGETED_SECONDS, Escalation
from onnxmpq.tune.methods import Methods
from onnxmpq.tune.quality import Strategy, Verdict
from onnxmpq.tune.refinement import Encodings, Refinement


@dataclass(frozen=True)
class Outcome:
    report: Report
    allocation: str  # as JSON
    model: Path  # in the scratch folder


class Quantizer:
    """Searches for any goals on any of the request's targets. Searches that can share a preparation do."""

    def __init__(self, given: ModelAndData, request: Request, scratch: Path) -> None:
        self.given, self.request, self.scratch = given, request, scratch
        self._prepared: dict[object, tuple[ModelAndData, Preparation]] = {}
        self._benches: dict[object, tuple[Bench, dict[object, Trial]]] = {}

    def outcome(self, target: int) -> Outcome:
        job = self._best(target, self.request.goals)
        verdict = job.verdict
        if not job.prepared.settled and self.given.layers:
            verdict = job.escalate(job.check_rounding(job.check_mixing(verdict, job.seconds)))
        trial, deployment = verdict.candidate.trial, job.deployment
        facts = job.given, job.request, job.prepared, deployment, job.search, job.methods, job.journal
        report = build_report(Run(*facts, verdict, job.seconds))
        if not verdict.is_met:

            def retry(goals: Goals) -> tuple[Budgeting, Verdict]:
                again = self._best(target, goals)
                return again.search, again.verdict

            would_do, together = what_would_do(self.request.goals, (job.search, verdict), retry, self.request.deadline)
            report = replace(report, would_do=would_do, would_do_together=together)
        self._benches.clear()
        allocation = dump_allocation(trial.allocation, deployment.steps, job.recipe, deployment.target.name)
        return Outcome(report, allocation, trial.path)

    def _best(self, target: int, goals: Goals) -> "_Job":
        """A size budget that 8 bits meet should change nothing. One that is missed is worth a try without frills."""
        request = replace(self.request, goals=goals)
        if self._has_size_to_spare(goals):
            job = self._searched(target, replace(request, goals=goals.with_size_to_spare()))
            if job.verdict.is_met:
                return job
        job = self._searched(target, request)
        if job.verdict.is_met or request.replay or not job.search.is_near_a_floor:
            return job
        lean = self._searched(target, replace(request, lean=True))
        return min(job, lean, key=lambda x: x.verdict.shortfall)

    def _has_size_to_spare(self, goals: Goals) -> bool:
        if "bytes" not in goals.budgets or goals.minimize in ("bytes", "error") or goals.rewards_size:
            return False
        layers, size = self.given.layers, self.given.source.bytes
        floats = sum({layer.weight: layer.array.nbytes for layer in layers}.values())
        integers = sum(first.array.size for first, *_ in by_store(layers).values())
        return not self.request.replay and size - floats + integers <= goals.budgets["bytes"].of(size)

    def _searched(self, target: int, request: Request) -> "_Job":
        goals, weight = request.goals, request.noise_weight
        key = weight, goals.size_matters, bool(goals.budgets), goals.has_quality_goal, request.lean
        if key not in self._prepared:
            metric, cache = replace(self.given.metric, noise_weight=weight), self.given.cache.under(weight)
            given = replace(self.given, metric=metric, cache=cache)
            self._prepared[key] = given, prepare_search(given, request, self.scratch)
        given, prepared = self._prepared[key]
        deployment, closely = prepared.deployments[target], "latency_ms" in goals.budgets
        for bench, _ in self._benches.values():
            bench.unload()
        bench = Bench(given, deployment.target, prepared.feed, self.scratch, prepared.recipe.compact, closely)
        return _Job(deployment, given, prepared, request, *self._benches.setdefault((key, closely), (bench, {})))


class _Job:
    def __init__(
        self,
        deployment: Deployment,
        given: ModelAndData,
        prepared: Preparation,
        request: Request,
        bench: Bench,
        written: dict[object, Trial],
    ) -> None:
        self.deployment, self.given, self.prepared, self.request = deployment, given, prepared, request
        self.pricing, self.recipe, self.journal = prepared.pricing, prepared.recipe, copy.deepcopy(prepared.journal)
        self.bench, self._written = bench, written
        self.space = search_space(self.pricing, deployment)
        self.methods = Methods(given, self.pricing, deployment, self.space, request)
        float_costs = {**deployment.costs.of_float_model, "bytes": given.source.bytes}
        rivals = request.effort != "fast" or request.goals.size_matters  # at 8 bits, layers' errors add well enough
        self.search = Budgeting(self.space, request.goals, float_costs, self._write, self.methods.chosen(), rivals)
        restricted = bool(request.restrictions.bits or request.replay) or request.search in ("uniform", "quide")
        self.strategy, start = Strategy(self.search, given.metric, restricted, request.deadline), time.perf_counter()
        if prepared.settled:
            self.verdict = self.strategy.verdict_on(self.search.candidate(self.space.problem.first))
        else:
            self.verdict = self.strategy.run()
        self.seconds = time.perf_counter() - start

    def check_mixing(self, verdict: Verdict, seconds: float) -> Verdict:
        """Against the best single format that takes no more bytes and time. That one is taken, if it errs less."""
        found = verdict.candidate
        limits = {name: found.predicted[name] * (1 + TIE[name]) for name in found.float_costs}
        formats = {found.trial.allocation[layer.name] for layer in self.pricing.base.layers}
        self.journal.tried(MIXED, f"the layers differ in price and cost; formats chosen: {len(formats)}")
        choice = self.space.best_uniform("error", limits)
        if choice is None or self.request.effort == "fast" or self.request.deadline.left < 0:
            return verdict
        uniform = self.search.candidate(choice)
        before, after = uniform.measured("error"), found.measured("error")
        if before < after and (rival := self.strategy.verdict_on(uniform)).can_replace(verdict):
            self.journal.measured(MIXED, before, after, seconds, kept=False)
            return rival
        if after < before:
            self.journal.measured(MIXED, before, after, seconds, kept=True)
        return verdict

    def check_rounding(self, verdict: Verdict) -> Verdict:
        """Against the same allocation with nearest rounding. That one is taken, if it errs less."""
        found = verdict.candidate
        if not (self.recipe.compensated and found.trial.encodings):
            return verdict
        self.journal.tried(GPTQ, "it costs only one pass over the fitting samples")
        encodings = nearest_on(self.pricing.base, {store: x.grid for store, x in found.trial.encodings.items()})
        trial = self.bench.write(
            self.pricing.base, found.trial.allocation, encodings, self.pricing.prices.ranges, "nearest rounding"
        )
        before, after = trial.tuning.guide, found.measured("error")
        rival = self.strategy.verdict_on(replace(found, trial=trial)) if before < after else None
        kept = not (rival and rival.can_replace(verdict))
        self.journal.measured(GPTQ, before, after, self.prepared.seconds, kept)
        self.recipe = self.recipe.model_copy(update={"compensated": kept})
        return rival if rival and not kept else verdict

    def escalate(self, verdict: Verdict) -> Verdict:
        request = self.request
        deadline = request.deadline if request.time_budget else Deadline.after(UNBUDGETED_SECONDS[request.effort])
        waiting = len(request.targets) - request.targets.index(self.deployment.target)
        refinement = Refinement(self.given, self.pricing, self.deployment, verdict.candidate.trial.allocation)
        escalation = Escalation(request, self.strategy, refinement, self.journal)
        verdict, self.recipe = escalation.run(verdict, self.recipe, deadline.part(1 / waiting))
        return verdict

    def _write(self, allocation: Allocation) -> Trial:
        """A stored recipe's learning and training are done again, however long they take."""
        if (key := tuple(allocation.values())) in self._written:
            return self._written[key]
        weights: Encodings = self.pricing.encodings_for(allocation, self.deployment.steps, self.deployment.target)
        refinement = Refinement(self.given, self.pricing, self.deployment, allocation)
        with suppress(Declined):  # the allocation was edited, and left nothing to learn
            if self.recipe.learning:
                weights = refinement.learned(weights, self.recipe.learning, Deadline())[0]
            if self.recipe.training:
                weights = refinement.retrained(weights, self.recipe.training)
        self._written[key] = self.bench.write(self.pricing.base, allocation, weights, self.pricing.prices.ranges)
        return self._written[key]
