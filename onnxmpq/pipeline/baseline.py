"""Naive quantization: every step at 8 bits, with nearest rounding and min/max ranges."""

from collections.abc import Callable

from onnxmpq.formats import FLOAT, INT8, Format
from onnxmpq.metrics import Metric, Quality
from onnxmpq.pipeline.bench import Bench, Trial
from onnxmpq.pipeline.calibrated import Calibrated, steps_on
from onnxmpq.pipeline.deployment import Deployment, grids_of
from onnxmpq.pipeline.offer import Restrictions, everything, feasible
from onnxmpq.pipeline.request import Request
from onnxmpq.pipeline.rounding import nearest_on
from onnxmpq.pipeline.study import Wanted

AS_FAST = 1.05


def naive(bench: Bench, base: Calibrated, restrictions: Restrictions, step: str) -> Trial:
    """Cheap to make, and also a fair judge of how well a model is scaled."""
    steps, target = steps_on(bench.target, base.model, base.layers), bench.target
    offer, pinned = feasible(everything(steps, target), steps, base.statistics), restrictions.pinned(base.layers)

    def plainest(name: str) -> Format:
        eight = [f for f in offer[name] if f.weight_bits == 8 and not (f.block or f.floating or f.dynamic)]
        return FLOAT if name in pinned else INT8 if INT8 in eight else max(eight, default=FLOAT)

    allocation, wanted = {name: plainest(name) for name in offer}, Wanted()
    wanted.add(steps, {name: [format_] for name, format_ in allocation.items()}, target)
    ranges = {site: base.statistics[site[0]].range for site in wanted.static}
    encodings = nearest_on(base, grids_of(allocation, steps, target), correct_bias=False)
    return bench.write(base, allocation, encodings, ranges, step)


def why_go_on(request: Request, metric: Metric, tuning: Quality, baseline: Callable[[], Trial]) -> str:
    """Empty if the baseline is certain to meet the user's goal, and only its speed remains to be checked."""
    goals = request.goals
    if not goals.has_quality_goal:
        return "no goal was given, and ties go to less error"
    if goals.budgets or goals.minimize != "latency_ms":
        return "there is a budget to meet, or more than latency to minimise"
    steered = request.effort == "max" or request.search != "ilp" or request.restrictions.bits or request.replay
    if steered or len(request.targets) > 1:
        return "the options ask for more"
    if not (goals.by_own_metric or all(check.excess <= 1 for check in goals.checks(metric, tuning))):
        return "it misses the goal"
    if not all(check.is_confirmed for check in goals.checks(metric, baseline().validation)):
        return "the validation samples cannot confirm that it meets the goal"
    return ""


def is_fastest(baseline: Trial, deployment: Deployment) -> bool:
    costs, timing = deployment.costs.steps, baseline.timing
    if any(format_ not in costs[name] for name, format_ in baseline.allocation.items()):
        return False
    own = sum(costs[name][format_]["latency_ms"] for name, format_ in baseline.allocation.items())
    least = sum(min(cost["latency_ms"] for cost in by_format.values()) for by_format in costs.values())
    whole = own + deployment.costs.fixed["latency_ms"]
    return whole <= AS_FAST * (whole - own + least) and not (timing and timing.latency_ms > timing.float_ms)
