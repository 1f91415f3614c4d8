"""Naive quantization: every step at 8 bits, with nearest rounding and min/max ranges.

It is cheap to make. It may already meet the goal, and it is a fair test of whether rescaling helps.
"""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from onnxmpq.backends import Backend
from onnxmpq.formats import FLOAT, INT8, Format
from onnxmpq.goals import Goals, worst
from onnxmpq.metrics import Quality
from onnxmpq.prepare.calibration import Calibrated, Calibration, steps_on
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.pricing import Pricing, Wanted
from onnxmpq.prepare.rounding import nearest
from onnxmpq.problem.allowed import everything, feasible
from onnxmpq.problem.deployment import Deployment, deploy
from onnxmpq.problem.plan import Plan
from onnxmpq.problem.shapes import deployed_feed
from onnxmpq.report.journal import BASELINE, RESCALING, Journal
from onnxmpq.report.records import Attempt
from onnxmpq.sensitivity.prices import Prices
from onnxmpq.tune.evaluator import Built, Evaluator

AS_FAST = 1.05  # × the least latency; the costs are no surer than this
RECIPE = {"compensated": False, "corrected": False, "calibrator": "minmax"}


@dataclass(eq=False)
class Baseline:
    given: ModelAndData
    calibration: Calibration
    backend: Backend
    plan: Plan
    journal: Journal
    scratch: Path

    def __post_init__(self) -> None:
        self._feed = deployed_feed(
            self.calibration.plain.steady, self.given.package.scenario.shapes, self.given.example
        )
        self._latest: dict[int | None, tuple[Evaluator, Built]] = {}
        self._qualities: dict[int | None, Quality] = {}

    def sufficient(self, goals: Goals) -> Deployment | None:
        """If naive quantization leaves nothing to gain: the deployment that allows it alone."""
        if BASELINE in self.plan.left_out or self.plan.replay or not self.given.layers:
            return None
        tuning = self._attempt(None)
        if not (reason := self.plan.baseline_obstacle or self._why_it_misses(goals, tuning)):
            if self._is_fastest(deployment := deploy(self.given, self.calibration.plain, self.backend, self.plan)):
                reason = "naive 8-bit quantization meets the goal, and nothing is faster, so the run stops"
                self.journal.tried(BASELINE, reason)
                return replace(deployment, allowed={name: [x] for name, x in self._build(None)[1].allocation.items()})
            reason = "it meets the goal, but other formats are faster"
        reason = f"naive 8-bit quantization has an error of {tuning.error:.2g}; the run goes on, as {reason}"
        self.journal.tried(BASELINE, reason)
        return None

    def best_scaled(self) -> Calibrated:
        """The rescaled model, if the plan has one and it errs less than the baseline when quantized as naively."""
        bits, calibration, start = self.plan.recipe.rescale_bits, self.calibration, time.perf_counter()
        if bits is None or (self.plan.replay and self.plan.replay.recipe) or not self.given.layers:
            return calibration.rescaled(bits)
        if not (groups := calibration.transforms(bits)):
            self.journal.skipped(RESCALING, "no layer's input channels differ enough in range for SmoothQuant to help")
            return calibration.plain
        count = sum(len(group.readers) for group in groups)
        self.journal.tried(RESCALING, f"layers whose input channels differ in range: {count}")
        before, after = self._attempt(None).guide, self._attempt(bits).guide
        self.journal.measured(RESCALING, before, after, time.perf_counter() - start, after < before)
        return calibration.rescaled(bits if after < before else None)

    def _attempt(self, rescale_bits: int | None) -> Quality:
        """On the tuning samples. No file is built if the cache knows the answer."""

        def measure() -> tuple[int, Quality]:
            evaluator, built = self._build(rescale_bits)
            return built.amounts["bytes"], evaluator.tuning_quality(built)

        if rescale_bits not in self._qualities:
            cache = self.calibration.plain.cache.under(self.backend.target, rescale_bits)
            size, tuning = cache.stage(BASELINE, measure)
            technique, self._qualities[rescale_bits] = RESCALING if rescale_bits else BASELINE, tuning
            self.journal.attempts.append(Attempt(technique, size, None, tuning.error, tuning.guide, False))
        return self._qualities[rescale_bits]

    def _build(self, rescale_bits: int | None) -> tuple[Evaluator, Built]:
        if rescale_bits in self._latest:
            return self._latest[rescale_bits]
        self._latest.clear()
        base, target = self.calibration.rescaled(rescale_bits), self.backend.target
        steps, pinned = steps_on(target, base.model, base.layers), self.plan.restrictions.pinned(base.layers)
        allowed = feasible(everything(steps, target), steps, base.statistics)

        def plainest(name: str) -> Format:
            eight = [f for f in allowed[name] if f.weight_bits == 8 and not (f.block or f.floating or f.dynamic)]
            return FLOAT if name in pinned else INT8 if INT8 in eight else max(eight, default=FLOAT)

        allocation = {name: plainest(name) for name in allowed}
        wanted = Wanted().add(steps, {name: [format_] for name, format_ in allocation.items()}, target)
        prices = Prices(ranges={site: base.statistics[site[0]].range for site in wanted.static})
        pricing = Pricing(base, nearest(base, wanted.grids, correct_bias=False), prices, {}, {})
        evaluator = Evaluator(self.given, pricing, self.backend, self._feed, self.scratch)
        return self._latest.setdefault(rescale_bits, (evaluator, evaluator.build(allocation)))

    def _why_it_misses(self, goals: Goals, tuning: Quality) -> str:
        if not goals.by_own_metric and worst(goals.checks(self.given.metric, tuning)) > 1:
            return "it misses the goal"
        evaluator, built = self._build(None)
        if not all(x.is_confirmed for x in goals.checks(self.given.metric, evaluator.validation_quality(built))):
            return "the validation samples cannot confirm that it meets the goal"
        return ""

    def _is_fastest(self, deployment: Deployment) -> bool:
        (evaluator, built), costs = self._build(None), deployment.costs.steps
        if any(format_ not in costs[name] for name, format_ in built.allocation.items()):
            return False
        fixed, timing = deployment.costs.fixed["latency_ms"], evaluator.timing(built)
        own = sum(costs[name][format_]["latency_ms"] for name, format_ in built.allocation.items())
        least = sum(min(cost["latency_ms"] for cost in by_format.values()) for by_format in costs.values())
        return fixed + own <= AS_FAST * (fixed + least) and not (timing and timing.ratio > 1)
