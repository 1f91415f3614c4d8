"""What the stages of a run hand on: all that is prepared, what a search found, and what was measured of it."""

import time
from dataclasses import dataclass

from onnxmpq.metrics import Quality
from onnxmpq.prepare.calibration import Calibrated
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.pricing import Pricing
from onnxmpq.problem.deployment import Deployment
from onnxmpq.problem.plan import Plan
from onnxmpq.problem.request import Request
from onnxmpq.problem.space import search_space
from onnxmpq.quant.allocation import Recipe
from onnxmpq.quantities import QUANTITIES, is_of_files
from onnxmpq.report.journal import Journal
from onnxmpq.report.records import Attempt, SearchRecord
from onnxmpq.runtime.timing import Timing
from onnxmpq.tune.budgets import BudgetSearch
from onnxmpq.tune.evaluator import Evaluator
from onnxmpq.tune.improve import only_candidate
from onnxmpq.tune.methods import Methods
from onnxmpq.tune.quality import QualitySearch, Verdict


@dataclass(frozen=True, eq=False)
class Prepared:
    given: ModelAndData
    plan: Plan
    recipe: Recipe  # the plan's, as far as it was kept
    plain: Calibrated  # before any rescaling
    pricing: Pricing
    deployments: list[Deployment]  # by target, as are the evaluators
    evaluators: list[Evaluator]
    journal: Journal
    seconds: float  # of rounding and pricing
    is_settled: bool  # there is nothing to choose: a stored allocation, a baseline that will do, or no layers


@dataclass(frozen=True, eq=False)
class Found:
    prepared: Prepared
    search: QualitySearch
    methods: Methods
    verdict: Verdict
    seconds: float


@dataclass(frozen=True)
class Measurements:
    """Of the file that is written, and of the search for it."""

    tuning: Quality
    validation: Quality
    timing: Timing | None
    attempts: list[Attempt]
    search: SearchRecord


def search_on(prepared: Prepared, request: Request, target: int) -> Found:
    given, deployment, evaluator = prepared.given, prepared.deployments[target], prepared.evaluators[target]
    space = search_space(prepared.pricing, deployment)
    methods = Methods(evaluator, deployment, space, request)
    floats = {**deployment.costs.of_float_model, **dict.fromkeys(filter(is_of_files, QUANTITIES), given.package.bytes)}
    budgets = BudgetSearch(space, evaluator, request.goals, floats, methods.chosen())
    restricted = bool(request.restrictions.bits or request.replay) or request.search in ("uniform", "quide")
    search = QualitySearch(budgets, given.metric, request.deadline, restricted, prepared.plan.tries_uniform)
    start = time.perf_counter()
    verdict = search.verdict_on(only_candidate(budgets, prepared.recipe)) if prepared.is_settled else search.run()
    return Found(prepared, search, methods, verdict, time.perf_counter() - start)


def measurements(found: Found, verdict: Verdict) -> Measurements:
    evaluator, budgets, methods = found.search.evaluator, found.search.budgets, found.methods
    written, space, attempts = verdict.candidate.built, budgets.space, []
    measured = evaluator.tuning_quality(written), evaluator.validation_quality(written), evaluator.timing(written)
    for built, tuning in evaluator.tuned.items():
        ms = float(space.problem.totals(space.choice(built.allocation))["latency_ms"])
        attempts.append(
            Attempt(built.technique, built.amounts["bytes"], ms, tuning.error, tuning.guide, built is written)
        )
    method, front = "replay" if methods.request.replay else methods.request.search, methods.front or budgets.front()
    search = SearchRecord(method, len(attempts) + methods.evaluations, found.seconds, front, budgets.goals.traded)
    return Measurements(*measured, attempts, search)
