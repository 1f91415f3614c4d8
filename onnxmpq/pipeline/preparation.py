"""The work that all targets and budgets share: calibrate, try the baseline, rescale, cost, round and price."""

import platform
import time
from dataclasses import dataclass, replace
from pathlib import Path

from onnxmpq.backends.former import costs_on
from onnxmpq.costs.costs import Costs
from onnxmpq.formats import Feed
from onnxmpq.hardware.schema import Measured
from onnxmpq.hardware.target import Target
from onnxmpq.ops import workload
from onnxmpq.parallel import workers
from onnxmpq.pipeline.baseline import Baseline
from onnxmpq.pipeline.request import Request, no_energy
from onnxmpq.prepare.calibration import Calibrated, Calibration, steps_on
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.pricing import Pricing, Wanted, price_formats
from onnxmpq.prepare.rounding import FLOPS, compensation_flops
from onnxmpq.problem.allowed import everything, feasible, worthwhile
from onnxmpq.problem.deployment import Deployment, deployed_feed, trace_at
from onnxmpq.problem.replay import replayed
from onnxmpq.quant.allocation import Recipe
from onnxmpq.report.journal import GPTQ, RESCALING, Journal
from onnxmpq.tune.evaluator import Bench

RESCALE_BITS_FOR_SIZE = 5
FAST_GLANCE = 16  # samples
RUNS_TO_FINISH = 10  # about what pricing, searching and verifying take, in float runs per tuning sample


@dataclass(frozen=True, eq=False)
class Preparation:
    feed: Feed  # of the deployed shapes
    plain: Calibrated  # before any rescaling
    pricing: Pricing
    deployments: list[Deployment]
    recipe: Recipe
    journal: Journal
    seconds: float  # of the study
    settled: bool  # the offer has one allocation: a stored one, or a baseline that will do


def prepare_search(given: ModelAndData, request: Request, scratch: Path) -> Preparation:
    request.goals.check_applies_to(given.metric)
    journal, stored = Journal(), request.replay.recipe if request.replay else None
    recipe = stored or _recipe(given, request, journal)
    calibration = Calibration(given, [*recipe.calibrated_for, request.targets[0].graph], recipe.glance, recipe.unscaled)
    base, deployments = calibration.plain, list[Deployment]()
    feed = deployed_feed(base.steady, request.shapes, given.example)

    if stored or not given.layers:
        base = calibration.rescaled(recipe.rescale_bits) if recipe.rescale_bits else base
    else:
        bench = Bench(given, request.targets[0], feed, scratch, closely=False)
        baseline = Baseline(bench, calibration, request, journal)
        if sufficient := baseline.sufficient(lambda: _deployment(calibration.plain, bench.target, request, feed)):
            deployments = [sufficient]
            recipe = recipe.model_copy(update={"compensated": False, "corrected": False, "calibrator": "minmax"})
        elif recipe.rescale_bits:
            base = baseline.best_scaled(recipe.rescale_bits)
        bench.unload()
    settled = bool(deployments or request.replay)
    deployments = deployments or [_deployment(base, target, request, feed) for target in request.targets]
    given.reference.make_room()

    wanted, start = Wanted(), time.perf_counter()
    for deployment in deployments:
        wanted.add(deployment.steps, deployment.allowed, deployment.target)
    found = price_formats(given, base, wanted, recipe.rounding, recipe.calibrator, glance=recipe.glance)
    recipe, seconds = recipe.model_copy(update={"rescale_bits": base.rescale_bits}), time.perf_counter() - start
    return Preparation(feed, calibration.plain, found, deployments, recipe, journal, seconds, settled)


def _recipe(given: ModelAndData, request: Request, journal: Journal) -> Recipe:
    """The cheap steps of recovery, as far as the effort and the time allow."""
    size_matters, samples, run = request.goals.size_matters, given.samples, given.run_seconds
    finishing = run * (RUNS_TO_FINISH * len(samples.tune) + len(samples.fit) + len(samples.validation))
    rescaling = run * len(samples.tune)
    rounding = 2 * run * len(samples.fit) + compensation_flops(given.layers, 11 if size_matters else 1) / FLOPS
    taken = {}
    for step, needed in (RESCALING, rescaling), (GPTQ, rescaling + rounding):
        seconds = (finishing + needed) / workers()
        taken[step] = request.effort != "fast" and seconds < request.deadline.left
        if not taken[step]:
            late = f"the run would then take about {seconds:.0f} s more, beyond --time-budget"
            journal.skipped(step, "--effort fast leaves it out" if request.effort == "fast" else late)
    if request.lean and taken[RESCALING]:
        taken[RESCALING] = False
        journal.skipped(RESCALING, "the budgets leave no room for its bytes and time")
    return Recipe(
        calibrated_for=tuple(target.graph for target in request.targets if len(request.targets) > 1),
        unscaled=tuple(request.restrictions.pinned(given.layers)),
        rescale_bits=(RESCALE_BITS_FOR_SIZE if size_matters else 8) if taken[RESCALING] else None,
        compensated=taken[GPTQ],
        corrected=True,
        compact=size_matters,
        calibrator=request.calibrator,
        glance=FAST_GLANCE if request.effort == "fast" else None,
        task=given.metric.task,
        noise_weight=given.metric.noise_weight,
        seed=request.seed,
        samples=request.samples,
    )


def _deployment(base: Calibrated, target: Target, request: Request, feed: Feed) -> Deployment:
    steps = steps_on(target, base.model, base.layers)
    allowed = everything(steps, target)
    if request.replay:
        allowed = replayed(request.replay, base.model, steps, feasible(allowed, steps, base.statistics))
    else:
        restrictions = replace(request.restrictions, both_storages=True) if request.lean else request.restrictions
        coded = request.effort != "fast" or (request.lean and request.goals.size_matters)
        allowed = restrictions.apply(allowed, base.layers, request.goals, coded)
        allowed = feasible(allowed, steps, base.statistics)
    work = workload(base.model, steps, trace_at(base.steady, feed) if request.shapes else base.seen)

    def find_costs() -> Costs:
        return costs_on(target, base.steady, steps, allowed, work, feed)

    if isinstance(target.costs, Measured):  # the others take no time to find
        costs = base.cache.under(platform.uname(), target, allowed, request.shapes).stage("costs", find_costs)
    else:
        costs = find_costs()
    if request.goals.needs_energy and "energy_mj" not in costs.fixed:
        raise no_energy(target)
    keep_narrow = bool(request.goals.size_matters or request.restrictions.bits or request.replay or request.lean)
    allowed = feasible(worthwhile(allowed, costs, keep_narrow), steps, base.statistics)  # sharers must agree again
    return Deployment(target, steps, allowed, work, costs)
