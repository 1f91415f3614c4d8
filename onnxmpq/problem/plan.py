"""What a run will do, given its goals, its effort and its time. Nothing else looks at the effort."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxmpq.goals import Goals
from onnxmpq.graph.layers import by_store
from onnxmpq.parallel import workers
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.rounding import FLOPS, compensation_flops
from onnxmpq.problem.allowed import Restrictions
from onnxmpq.problem.request import Request
from onnxmpq.quant.allocation import AllocationFile, Recipe
from onnxmpq.report.journal import ADAROUND, BASELINE, GPTQ, RESCALING, TRAINING

RESCALE_BITS_FOR_SIZE = 5  # about the width that a size budget ends at
GRIDS_FOR_SIZE = 12  # that each layer is then rounded on
FAST_GLANCE = 16  # samples
RUNS_TO_FINISH = 10  # about what pricing, searching and verifying take, in float runs per tuning sample
REFINING_SECONDS = {"fast": 1, "default": 300, "max": 1200}  # for AdaRound and training, without --time-budget


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    restrictions: Restrictions
    replay: AllocationFile | None
    left_out: Mapping[str, str]  # techniques of recovery, each with the reason
    baseline_obstacle: str  # why the baseline cannot end the run; empty if it may
    tries_uniform: bool  # the search runs the best single format too, where it is predicted close
    checks_mixing: bool  # ...and so does the end of the run, at the size and speed that were found
    refines_always: bool  # AdaRound and training run even if the goal is met
    refining_time: str | float  # for those two: --time-budget, or seconds of their own
    times_closely: bool
    needs_energy: bool


def has_size_to_spare(given: ModelAndData, request: Request) -> bool:
    """Whether plain 8-bit weights would meet the size budget, by estimate. It should then change nothing."""
    goals, size = request.goals, given.package.bytes
    if "bytes" not in goals.budgets or goals.minimize in ("bytes", "error") or goals.rewards_size or request.replay:
        return False
    floats = sum({layer.weight: layer.array.nbytes for layer in given.layers}.values())
    integers = sum(first.array.size for first, *_ in by_store(given.layers).values())
    return size - floats + integers <= goals.budgets["bytes"].of(size)


def make_plan(given: ModelAndData, request: Request, seconds: float, lean: bool = False) -> Plan:
    """For so many `seconds`. A `lean` plan spends none of the file's bytes or time on accuracy."""
    goals, is_fast, stored = request.goals, request.effort == "fast", request.replay and request.replay.recipe
    obstacle, left_out = _baseline_obstacle(request), _too_slow(given, goals, seconds)
    if lean:
        left_out[RESCALING] = "the budgets leave no room for its bytes and time"
    if is_fast:
        left_out = dict.fromkeys([RESCALING, GPTQ, ADAROUND, TRAINING], "--effort fast leaves it out")
        left_out |= {BASELINE: f"--effort fast leaves it out, as {obstacle}"} if obstacle else {}
    recipe = Recipe(
        rescale_bits=None if RESCALING in left_out else RESCALE_BITS_FOR_SIZE if goals.size_matters else 8,
        compensated=GPTQ not in left_out,
        corrected=True,
        compact=goals.size_matters,
        calibrator=request.calibrator,
        glance=FAST_GLANCE if is_fast else None,
        task=given.metric.task,
        noise_weight=goals.noise_weight(request.task_given),
        seed=request.seed,
        samples=request.samples,
        unscaled=tuple(request.restrictions.pinned(given.layers)),
        calibrated_for=tuple(target.graph for target in request.targets if len(request.targets) > 1),
    )
    restrictions = replace(
        request.restrictions,
        only_plain=goals.is_default,
        keeps_narrow=bool(goals.size_matters or request.restrictions.bits or request.replay or lean),
        coded=not is_fast or (lean and goals.size_matters),
        both_storages=request.restrictions.both_storages or lean,
    )
    return Plan(
        recipe=stored or recipe,
        restrictions=restrictions,
        replay=request.replay,
        left_out={} if stored else left_out,
        baseline_obstacle=obstacle,
        tries_uniform=not is_fast or goals.size_matters,  # at 8 bits, layers' errors add well enough
        checks_mixing=not is_fast,
        refines_always=request.effort == "max",
        refining_time=request.time_budget or REFINING_SECONDS[request.effort],
        times_closely="latency_ms" in goals.budgets,
        needs_energy=goals.needs_energy,
    )


def _too_slow(given: ModelAndData, goals: Goals, seconds: float) -> dict[str, str]:
    """The cheap techniques that would not fit in the time, by estimate."""
    samples, run, grids = given.samples, given.run_seconds, GRIDS_FOR_SIZE if goals.size_matters else 1
    rescaling = run * ((RUNS_TO_FINISH + 1) * len(samples.tune) + len(samples.fit) + len(samples.validation))
    rounding = rescaling + 2 * run * len(samples.fit) + compensation_flops(given.layers, grids) / FLOPS
    return {
        technique: f"the run would then take about {needed / workers():.0f} s more, beyond --time-budget"
        for technique, needed in ((RESCALING, rescaling), (GPTQ, rounding))
        if needed / workers() >= seconds
    }


def _baseline_obstacle(request: Request) -> str:
    goals = request.goals
    if goals.budgets or goals.minimize != "latency_ms":
        return "there is a budget to meet, or more than latency to minimise"
    if not goals.has_quality_goal:
        return "no goal was given, and ties go to less error"
    steered = request.effort == "max" or request.search != "ilp" or request.restrictions.bits or request.replay
    return "the options ask for more" if steered or len(request.targets) > 1 else ""
