"""One run, from top to bottom: plan, calibrate, cost, price, search, improve and report."""

import copy
import time
from dataclasses import dataclass, replace
from pathlib import Path

from onnxmpq.backends import backend_for
from onnxmpq.pipeline import baseline
from onnxmpq.pipeline.advice import Advice
from onnxmpq.pipeline.reporting import build_report
from onnxmpq.pipeline.stages import Found, Prepared, measurements, search_on
from onnxmpq.prepare.calibration import Calibration
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.pricing import Wanted, price_formats
from onnxmpq.problem.deployment import deploy
from onnxmpq.problem.plan import Plan, has_size_to_spare, make_plan
from onnxmpq.problem.request import Request
from onnxmpq.quant.allocation import dump_allocation
from onnxmpq.report.journal import GPTQ, MIXED, Journal
from onnxmpq.report.records import Decision, Report
from onnxmpq.tune.evaluator import Evaluator
from onnxmpq.tune.improve import Improvement


@dataclass(frozen=True)
class Outcome:
    report: Report
    allocation: str  # as JSON
    model: Path  # in the scratch folder


class Run:
    """Its targets share what is prepared for a plan, and so do the searches for looser goals after a miss."""

    def __init__(self, given: ModelAndData, request: Request, scratch: Path) -> None:
        request.goals.check_applies_to(given.metric)
        self.given, self.request, self.scratch, self._seconds = given, request, scratch, request.deadline.left
        self._prepared: dict[str, Prepared] = {}

    def outcome(self, target: int) -> Outcome:
        found = self.search(self.request, target)
        prepared, search, verdict = found.prepared, found.search, found.verdict
        journal, recipe = copy.deepcopy(prepared.journal), prepared.recipe
        if not prepared.is_settled:
            spent, share = {MIXED: found.seconds, GPTQ: prepared.seconds}, 1 / (len(self.request.targets) - target)
            verdict, recipe = Improvement(search, prepared.plan, journal, verdict, recipe).run(spent, share)
        report = build_report(self.request, prepared, target, verdict, measurements(found, verdict), journal)

        if not verdict.is_met:
            advice = Advice(self.request.goals, search, verdict)
            for goals in advice.tries():
                again = self.search(replace(self.request, goals=goals), target)
                advice.record(again.search, again.verdict)
            report = replace(report, would_do=advice.would_do, would_do_together=advice.together)
        built = verdict.candidate.built
        return Outcome(
            report, dump_allocation(built.allocation, search.evaluator.steps, recipe, report.target), built.path
        )

    def search(self, request: Request, target: int) -> Found:
        """A size budget that 8 bits meet should change nothing. One that is barely in reach is worth a lean plan."""
        if has_size_to_spare(self.given, request):
            plain = replace(request, goals=request.goals.with_size_to_spare())
            if (found := search_on(self.prepare(plain), plain, target)).verdict.is_met:
                return found
        found = search_on(self.prepare(request), request, target)
        if found.verdict.is_met or request.replay or not found.search.budgets.is_near_a_floor():
            return found
        return min(
            found, search_on(self.prepare(request, lean=True), request, target), key=lambda x: x.verdict.shortfall
        )

    def prepare(self, request: Request, lean: bool = False) -> Prepared:
        for earlier in self._prepared.values():
            for evaluator in earlier.evaluators:
                evaluator.unload()
        plan = make_plan(self.given, request, self._seconds, lean)
        if (key := repr(plan)) not in self._prepared:
            self._prepared[key] = self._prepare(plan, request)
        return self._prepared[key]

    def _prepare(self, plan: Plan, request: Request) -> Prepared:
        recipe, backends = plan.recipe, [backend_for(target) for target in request.targets]
        given = self.given.weighing_noise(recipe.noise_weight)
        journal = Journal([Decision(technique, False, reason) for technique, reason in plan.left_out.items()])
        calibration = Calibration(
            given, [*recipe.calibrated_for, request.targets[0].graph], recipe.glance, recipe.unscaled
        )

        naive = baseline.Baseline(given, calibration, backends[0], plan, journal, self.scratch)
        if sufficient := naive.sufficient(request.goals):
            base, recipe = calibration.plain, recipe.model_copy(update=baseline.RECIPE)
        else:
            base = naive.best_scaled()
        del naive  # with its file, which is still loaded
        deployments = [sufficient or deploy(given, base, backend, plan) for backend in backends]
        given.reference.make_room()

        wanted, start = Wanted(), time.perf_counter()
        for deployment in deployments:
            wanted.add(deployment.steps, deployment.allowed, deployment.backend.target)
        pricing = price_formats(given, base, wanted, recipe.rounding, recipe.calibrator, glance=recipe.glance)
        recipe, seconds = recipe.model_copy(update={"rescale_bits": base.rescale_bits}), time.perf_counter() - start
        evaluators = [
            Evaluator(given, pricing, x.backend, x.feed, self.scratch, recipe.compact, plan.times_closely)
            for x in deployments
        ]
        facts = given, plan, recipe, calibration.plain, pricing, deployments, evaluators, journal, seconds
        return Prepared(*facts, is_settled=bool(sufficient or plan.replay or not given.layers))
