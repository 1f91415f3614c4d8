"""A model on one target, at the shapes that it is deployed with: its steps, their formats and their costs."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

from onnxmpq.backends import Backend
from onnxmpq.costs.costs import AllowedFormats, Costs
from onnxmpq.formats import Feed
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.work import Workload
from onnxmpq.ops import workload
from onnxmpq.prepare.calibration import Calibrated, steps_on
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.problem.allowed import everything, feasible, worthwhile
from onnxmpq.problem.plan import Plan
from onnxmpq.problem.replay import replayed
from onnxmpq.problem.request import no_energy
from onnxmpq.problem.shapes import deployed_feed, trace_at


@dataclass(frozen=True, eq=False)
class Deployment:
    backend: Backend
    feed: Feed  # of the deployed shapes
    steps: Sequence[Step]
    allowed: AllowedFormats
    work: Workload
    costs: Costs


def deploy(given: ModelAndData, base: Calibrated, backend: Backend, plan: Plan) -> Deployment:
    target, shapes = backend.target, given.package.scenario.shapes
    feed, steps = deployed_feed(base.steady, shapes, given.example), steps_on(target, base.model, base.layers)
    allowed = everything(steps, target)
    if plan.replay:
        allowed = replayed(plan.replay, base.model, steps, feasible(allowed, steps, base.statistics, False))
    else:
        allowed = feasible(plan.restrictions.apply(allowed, base.layers), steps, base.statistics)
    work = workload(base.model, steps, trace_at(base.steady, feed) if shapes else base.seen)

    def find_costs() -> Costs:
        return backend.costs(base.steady, steps, allowed, work, feed)

    cache = base.cache.under(platform.uname(), target, allowed, shapes)
    costs = cache.stage("costs", find_costs) if backend.is_timed else find_costs()  # estimates take no time
    if plan.needs_energy and "energy_mj" not in costs.fixed:
        raise no_energy(target)
    allowed = worthwhile(allowed, costs, plan.restrictions.keeps_narrow)
    allowed = feasible(allowed, steps, base.statistics, careful=not plan.replay)  # sharers must agree again
    return Deployment(backend, feed, steps, allowed, work, costs)
