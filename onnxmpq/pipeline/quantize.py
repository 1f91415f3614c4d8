"""The main job on one target: search, verify, escalate and report."""

import copy
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onnxmpq.deadline import Deadline
from onnxmpq.errors import Declined
from onnxmpq.pipeline.bench import Bench, Trial
from onnxmpq.pipeline.budgeting import Budgeting, Candidate
from onnxmpq.pipeline.deployment import Deployment
from onnxmpq.pipeline.escalation import UNBUDGETED_SECONDS, Escalation
from onnxmpq.pipeline.journal import GPTQ, MIXED
from onnxmpq.pipeline.menu import build_menu
from onnxmpq.pipeline.methods import Methods
from onnxmpq.pipeline.preparation import Preparation
from onnxmpq.pipeline.refinement import Refinement, Weights
from onnxmpq.pipeline.reporting import Run, build_report
from onnxmpq.pipeline.request import Request
from onnxmpq.pipeline.rounding import nearest_on
from onnxmpq.pipeline.strategy import Strategy, Verdict
from onnxmpq.pipeline.subject import Subject
from onnxmpq.quant.allocation import Allocation, dump_allocation
from onnxmpq.report.records import Report
from onnxmpq.search.exact import TIE


@dataclass(frozen=True)
class Outcome:
    report: Report
    allocation: str  # as JSON
    model: Path  # in the scratch folder


def quantize_for(
    deployment: Deployment, subject: Subject, prepared: Preparation, request: Request, scratch: Path
) -> Outcome:
    job = _Job(deployment, subject, prepared, request, scratch)
    start = time.perf_counter()
    verdict = job.strategy.judge(job.only()) if prepared.settled else job.strategy.run()
    seconds = time.perf_counter() - start
    if not prepared.settled and subject.layers:
        verdict = job.check_rounding(job.check_mixing(verdict, seconds))
        verdict = job.escalate(verdict)
    trial = verdict.candidate.trial
    run = Run(subject, request, prepared, deployment, job.search, job.methods, job.journal, verdict, seconds)
    return Outcome(
        build_report(run),
        dump_allocation(trial.allocation, deployment.steps, job.recipe, deployment.target.name),
        trial.path,
    )


class _Job:
    def __init__(
        self, deployment: Deployment, subject: Subject, prepared: Preparation, request: Request, scratch: Path
    ) -> None:
        self.deployment, self.subject, self.prepared, self.request = deployment, subject, prepared, request
        self.study, self.recipe, self.journal = prepared.study, prepared.recipe, copy.deepcopy(prepared.journal)
        closely = "latency_ms" in request.goals.budgets
        self.bench = Bench(subject, deployment.target, prepared.feed, scratch, self.recipe.compact, closely)
        self.menu = build_menu(self.study, deployment)
        self.methods = Methods(subject, self.study, deployment, self.menu, request)
        float_costs = {**deployment.costs.of_float_model, "bytes": subject.source.bytes}
        rivals = request.effort != "fast" or request.goals.size_matters  # at 8 bits, layers' errors add well enough
        self.search = Budgeting(self.menu, request.goals, float_costs, self._write, self.methods.chosen(), rivals)
        restricted = bool(request.restrictions.bits or request.replay) or request.search in ("uniform", "quide")
        self.strategy = Strategy(self.search, subject.metric, restricted, request.deadline)

    def only(self) -> Candidate:
        return self.search.candidate(self.menu.problem.first)

    def check_mixing(self, verdict: Verdict, seconds: float) -> Verdict:
        """Against the best single format that takes no more bytes and time. That one is taken, if it errs less."""
        found = verdict.candidate
        limits = {name: found.predicted[name] * (1 + TIE[name]) for name in found.float_costs}
        formats = {found.trial.allocation[layer.name] for layer in self.study.base.layers}
        self.journal.tried(MIXED, f"the layers differ in price and cost; formats chosen: {len(formats)}")
        choice = self.menu.best_uniform("error", limits)
        if choice is None or self.request.effort == "fast" or self.request.deadline.left < 0:
            return verdict
        uniform = self.search.candidate(choice)
        before, after = uniform.measured("error"), found.measured("error")
        if before < after and (rival := self.strategy.judge(uniform)).can_replace(verdict):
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
        encodings = nearest_on(self.study.base, {store: x.grid for store, x in found.trial.encodings.items()})
        trial = self.bench.write(
            self.study.base, found.trial.allocation, encodings, self.study.prices.ranges, "nearest rounding"
        )
        before, after = trial.tuning.guide, found.measured("error")
        rival = self.strategy.judge(replace(found, trial=trial)) if before < after else None
        kept = not (rival and rival.can_replace(verdict))
        self.journal.measured(GPTQ, before, after, self.prepared.seconds, kept)
        self.recipe = self.recipe.model_copy(update={"compensated": kept})
        return rival if rival and not kept else verdict

    def escalate(self, verdict: Verdict) -> Verdict:
        request = self.request
        deadline = request.deadline if request.time_budget else Deadline.after(UNBUDGETED_SECONDS[request.effort])
        waiting = len(request.targets) - request.targets.index(self.deployment.target)
        refinement = Refinement(self.subject, self.study, self.deployment, verdict.candidate.trial.allocation)
        escalation = Escalation(request, self.strategy, refinement, self.journal)
        verdict, self.recipe = escalation.run(verdict, self.recipe, deadline.part(1 / waiting))
        return verdict

    def _write(self, allocation: Allocation) -> Trial:
        """A stored recipe's learning and training are done again, however long they take."""
        weights: Weights = self.study.encodings_for(allocation, self.deployment.steps, self.deployment.target)
        refinement = Refinement(self.subject, self.study, self.deployment, allocation)
        with suppress(Declined):  # the allocation was edited, and left nothing to learn
            if self.recipe.learning:
                weights = refinement.learned(weights, self.recipe.learning, Deadline())[0]
            if self.recipe.training:
                weights = refinement.retrained(weights, self.recipe.training)
        return self.bench.write(self.study.base, allocation, weights, self.study.prices.ranges)
