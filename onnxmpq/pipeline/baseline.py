"""Naive quantization: every step at 8 bits, with nearest rounding and min/max ranges.

It is cheap to make. It may already meet the goal, and it is a fair judge of whether rescaling helps.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from onnxmpq.formats import FLOAT, INT8, Format
from onnxmpq.metrics import Quality
from onnxmpq.pipeline.request import Request
from onnxmpq.prepare.calibration import Calibrated, Calibration, steps_on
from onnxmpq.prepare.pricing import Wanted
from onnxmpq.prepare.rounding import nearest_on
from onnxmpq.problem.allowed import everything, feasible
from onnxmpq.problem.deployment import Deployment, grids_of
from onnxmpq.report.journal import BASELINE, RESCALING, Journal
from onnxmpq.report.records import Attempt
from onnxmpq.tune.evaluator import Bench, Trial

AS_FAST = 1.05


@dataclass(frozen=True, eq=False)
class Baseline:
    bench: Bench
    calibration: Calibration
    request: Request
    journal: Journal

    def sufficient(self, deploy: Callable[[], Deployment]) -> Deployment | None:
        """If naive quantization leaves nothing to gain: the deployment that offers it alone."""
        reason = _why_it_cannot_do(self.request)
        if reason and self.request.effort == "fast":
            self.journal.skipped(BASELINE, f"--effort fast leaves it out, as {reason}")
            return None
        made = cache(lambda: self._written(self.calibration.plain, BASELINE))
        tuning = self._attempt(BASELINE, made)
        if not (reason := reason or self._why_it_misses(tuning, made)):
            if _is_fastest(made(), deployment := deploy()):
                self.journal.tried(
                    BASELINE, "naive 8-bit quantization meets the goal, and nothing is faster, so the run stops"
                )
                return replace(deployment, allowed={name: [format_] for name, format_ in made().allocation.items()})
            reason = "it meets the goal, but other formats are faster"
        self.journal.tried(
            BASELINE, f"naive 8-bit quantization has an error of {tuning.error:.2g}; the run goes on, as {reason}"
        )
        return None

    def best_scaled(self, bits: int) -> Calibrated:
        """The rescaled model, if it errs less than the baseline when it is quantized as naively."""
        start, before, journal = time.perf_counter(), self.journal.attempts[0].guide, self.journal
        if not (groups := self.calibration.transforms(bits)):
            journal.skipped(RESCALING, "no layer's input channels differ enough in range for SmoothQuant to help")
            return self.calibration.plain
        journal.tried(RESCALING, f"layers whose input channels differ in range: {sum(len(x.readers) for x in groups)}")
        rescaled = cache(lambda: self.calibration.rescaled(bits))
        after = self._attempt(RESCALING, cache(lambda: self._written(rescaled(), RESCALING)), bits).guide
        journal.measured(RESCALING, before, after, time.perf_counter() - start, after < before)
        return rescaled() if after < before else self.calibration.plain

    def _attempt(self, step: str, made: Callable[[], Trial], bits: int | None = None) -> Quality:
        """On the tuning samples. The file is not `made` if the cache knows the answer."""
        key = self.calibration.plain.cache.under(self.bench.target, self.request.restrictions.keep_float, bits)
        size, tuning = key.stage(step, lambda: (made().bytes, made().tuning))
        self.journal.attempts.append(Attempt(step, size, None, tuning.error, tuning.guide, False))
        return tuning

    def _written(self, base: Calibrated, step: str) -> Trial:
        target, pinned = self.bench.target, self.request.restrictions.pinned(base.layers)
        steps = steps_on(target, base.model, base.layers)
        allowed = feasible(everything(steps, target), steps, base.statistics)

        def plainest(name: str) -> Format:
            eight = [f for f in allowed[name] if f.weight_bits == 8 and not (f.block or f.floating or f.dynamic)]
            return FLOAT if name in pinned else INT8 if INT8 in eight else max(eight, default=FLOAT)

        allocation, wanted = {name: plainest(name) for name in allowed}, Wanted()
        wanted.add(steps, {name: [format_] for name, format_ in allocation.items()}, target)
        ranges = {site: base.statistics[site[0]].range for site in wanted.static}
        encodings = nearest_on(base, grids_of(allocation, steps, target), correct_bias=False)
        return self.bench.write(base, allocation, encodings, ranges, step)

    def _why_it_misses(self, tuning: Quality, made: Callable[[], Trial]) -> str:
        goals, metric = self.request.goals, self.bench.given.metric
        if not (goals.by_own_metric or all(check.excess <= 1 for check in goals.checks(metric, tuning))):
            return "it misses the goal"
        if not all(check.is_confirmed for check in goals.checks(metric, made().validation)):
            return "the validation samples cannot confirm that it meets the goal"
        return ""


def _why_it_cannot_do(request: Request) -> str:
    """Empty if the baseline would be enough, provided that it is good and fast."""
    goals = request.goals
    if goals.budgets or goals.minimize != "latency_ms":
        return "there is a budget to meet, or more than latency to minimise"
    if not goals.has_quality_goal:
        return "no goal was given, and ties go to less error"
    steered = request.effort == "max" or request.search != "ilp" or request.restrictions.bits or request.replay
    return "the options ask for more" if steered or len(request.targets) > 1 else ""


def _is_fastest(baseline: Trial, deployment: Deployment) -> bool:
    costs, timing = deployment.costs.steps, baseline.timing
    if any(format_ not in costs[name] for name, format_ in baseline.allocation.items()):
        return False
    own = sum(costs[name][format_]["latency_ms"] for name, format_ in baseline.allocation.items())
    least = sum(min(cost["latency_ms"] for cost in by_format.values()) for by_format in costs.values())
    whole = own + deployment.costs.fixed["latency_ms"]
    return whole <= AS_FAST * (whole - own + least) and not (timing and timing.latency_ms > timing.float_ms)
