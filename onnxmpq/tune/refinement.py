"""AdaRound and training, for one allocation: how much of each fits in the time, and the weights that it gives."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from onnxmpq.data.samples import Sample
from onnxmpq.deadline import Deadline
from onnxmpq.errors import Declined
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.model import Model
from onnxmpq.graph.surgery import cut
from onnxmpq.parallel import pmap, workers
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.rounding import FLOPS, MAX_COLUMNS, Encodings, in_parts
from onnxmpq.progress import track
from onnxmpq.quant.allocation import Allocation, Learning, Training
from onnxmpq.quant.encoding import Encoding
from onnxmpq.quant.simulator import Simulator, quantizers_of
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.recovery.adaround import learn_rounding
from onnxmpq.recovery.augment import augmented
from onnxmpq.recovery.kronecker import MAX_ROWS, Sides, measure_sides, sides_bytes
from onnxmpq.recovery.training import BATCH, Trainer, rate_at
from onnxmpq.runtime.session import Session
from onnxmpq.tune.evaluator import Evaluator

VARIATIONS, MAX_SAMPLES = 16, 2048  # of each sample, and in all, for learned rounding
RUNS_PER_DRAW = 8  # a backward pass and its sums, in forward passes
SECONDS_PER_COLUMN = 1e-3  # of the sweeps
MIN_ITERATIONS, MAX_ITERATIONS = 150, 700
SECONDS_PER_WEIGHT = 20e-9  # of one iteration, beside its matrix product
EPOCHS, MIN_STEPS, MAX_STEPS = 100, 24, 2000
CHECKS = 10  # of the error, in one training
CHECK_VARIATIONS, CHECK_SECONDS = 8, 5  # of each tuning sample, as far as the float model runs them in this time
RESERVE_RUNS, RESERVE_SECONDS = 3, 5  # for writing and verifying a file: per sample, and besides
MAX_TRAINED_WEIGHTS = 150_000_000  # training takes some 60 bytes a weight


class Refinement:
    def __init__(self, evaluator: Evaluator, allocation: Allocation) -> None:
        self.given, self.pricing, steps = evaluator.given, evaluator.pricing, evaluator.steps
        quantizers = quantizers_of(steps, evaluator.backend.target, allocation, self.pricing.prices.ranges)
        self._simulate = cache(lambda: Simulator(self.pricing.base.steady, steps, quantizers))
        self._prepare_checks = cache(self._checks)
        tuning, run = len(self.given.tuning), self.given.run_seconds
        self._checked_samples = int(np.clip(CHECK_SECONDS / run, tuning, CHECK_VARIATIONS * tuning))
        runs = RESERVE_RUNS * (tuning + len(self.given.validation) + self._checked_samples)
        self.reserve_seconds = RESERVE_SECONDS + runs * run

    def plan_learning(self, weights: Encodings, deadline: Deadline) -> Learning:
        """From estimates. At most half of the time goes to the samples, and the rest to the iterations."""
        parts, fit = self._parts(weights), len(self.given.samples.fit)
        sides = [(x.array.size, x.columns, min(x.rows, MAX_ROWS)) for part in parts for x in part]
        fixed = sum(40 * (columns**3 + rows**3) / FLOPS + SECONDS_PER_COLUMN * columns for _, columns, rows in sides)
        per_sample = RUNS_PER_DRAW * len(parts) * self.given.run_seconds
        per_iteration = sum(size * (SECONDS_PER_WEIGHT + 2 * (columns + rows) / FLOPS) for size, columns, rows in sides)
        if (spare := deadline.left * workers() - fixed) < per_sample * fit:
            raise Declined(f"it would take about {(fixed + per_sample * fit) / workers():.0f} s, more than is left")
        samples = int(min(max(spare / 2 / per_sample, fit), VARIATIONS * fit, MAX_SAMPLES))
        iterations = int(min((spare - samples * per_sample) / per_iteration, MAX_ITERATIONS))
        return Learning(samples=samples, iterations=iterations if iterations >= MIN_ITERATIONS else 0)

    def learned(self, weights: Encodings, plan: Learning, deadline: Deadline) -> tuple[Encodings, Learning]:
        """The weights, and the plan as far as it got by the deadline."""
        given, result, done = self.given, dict(weights), 0
        fit = given.samples.fit
        halves = [self._samples(-(-plan.samples // 2), fit[half::2], half) for half in (0, 1)]
        for part in self._parts(weights):
            sides = measure_sides(self.pricing.base.steady, given.metric, halves, len(fit), part, given.example)

            def learn(layer: Layer, sides: Mapping[Layer, Sides] = sides) -> Encoding:
                return learn_rounding(layer, weights[layer.store], sides[layer], plan.iterations)

            for layer, encoding in zip(sides, pmap(learn, sides, "Learning the rounding"), strict=True):
                result[layer.store], done = encoding, done + 1
                if done == plan.layers or deadline.left < 0:
                    return result, plan.model_copy(update={"layers": done})
        return result, plan.model_copy(update={"layers": done})

    def trained(self, weights: Encodings, room: float, deadline: Deadline) -> tuple[Encodings, Training]:
        """The weights of the step with the least error, among those that grew by at most `room` bytes."""
        trainer, error_of = self._trainer(weights), self.error_of
        start = time.perf_counter()
        least, room = error_of(weights), room + self._size(weights)
        checking, start = time.perf_counter() - start, time.perf_counter()
        for _ in range(2):
            trainer.step(self._samples(BATCH, self.given.samples.fit), rate=0)
        affordable = 0.9 * (deadline.left - CHECKS * checking) / ((time.perf_counter() - start) / 2)
        if affordable < MIN_STEPS:
            raise Declined(f"the time that is left allows {max(affordable, 0):.0f} steps, too few to gain by")
        steps = int(min(affordable, MAX_STEPS, max(EPOCHS * len(self.given.samples.fit) / BATCH, MIN_STEPS)))

        plan = Training(steps=steps, kept_step=0)
        for step, found in self._updates(weights, steps):
            late = deadline.left < checking
            is_checked = (late or step * CHECKS % steps < CHECKS) and self._size(found) <= room
            if is_checked and (error := error_of(found)) < least:
                weights, least, plan = found, error, Training(steps=steps, kept_step=step)
            if late:
                break
        return weights, plan

    def retrained(self, weights: Encodings, plan: Training) -> Encodings:
        return next((found for step, found in self._updates(weights, plan.steps) if step == plan.kept_step), weights)

    def error_of(self, weights: Encodings) -> float:
        """On the tuning samples and variations of them. Those alone are few, and favour the weights that they chose."""
        checks, session = self._prepare_checks()
        return checks.simulated_quality(session, self._simulate().weights(weights)).guide

    def _checks(self) -> tuple[ModelAndData, Session]:
        given = self.given
        varied = self._samples(self._checked_samples, given.samples.tune, seed=3)[len(given.tuning) :]
        cases = map(given.reference.case, varied, given.reference.outputs(varied))
        return replace(given, tuning=[*given.tuning, *cases]), Session(self._simulate().model)

    def _updates(self, weights: Encodings, steps: int) -> Iterator[tuple[int, Encodings]]:
        trainer, samples = self._trainer(weights), self._samples(steps * BATCH, self.given.samples.fit, seed=2)
        for step in track(range(steps), "Training", steps):
            trainer.step(samples[step * BATCH : (step + 1) * BATCH], rate_at(step, steps))
            yield step + 1, trainer.encodings

    def _trainer(self, weights: Encodings) -> Trainer:
        layers, given = self._layers(weights), self.given
        if sum(layer.array.size for layer in given.layers) > MAX_TRAINED_WEIGHTS:
            raise Declined(f"the model has over {MAX_TRAINED_WEIGHTS:,} weights, too many to train")
        head = self.pricing.base.layers[-1]
        if (
            given.metric.has_scores
            and len(given.samples.fit) * self.pricing.base.seen.get(head.output, head.array).size < head.rows**2
        ):
            layers = [x for x in layers if x is not head] or layers  # it would learn the few classes that it sees
        trainer = Trainer(self._simulate(), layers, weights, given.metric, given.reference.run, given.example)
        if not trainer.learners:
            raise Declined("the gradient reaches none of the quantized layers")
        return trainer

    def _layers(self, weights: Encodings) -> list[Layer]:
        """Those with integer weights of their own, in running order."""
        alone = [first for first, *others in by_store(self.pricing.base.layers).values() if not others]
        able = [x for x in alone if x.multiplies and x.columns <= MAX_COLUMNS and not self.pricing.base.is_rare(x)]
        if not (layers := [x for x in able if x.store in weights and weights[x.store].codes.dtype == np.int8]):
            raise Declined("no convolution or dense layer has integer weights of its own")
        return layers

    def _samples(self, count: int, originals: Sequence[Sample], seed: int = 0) -> list[Sample]:
        """Varied in the main float input, and in the token ids."""
        given = self.given
        inputs = {name: given.example[name] for name in given.model.inputs}
        table = max((x for x in given.layers if x.looks_up), key=lambda x: x.rows, default=None)
        ids = [x for x in _sources(given.model, table.input) if inputs[x].dtype.kind in "iu"] if table else []
        floats = sorted((x for x in inputs if inputs[x].dtype.kind == "f"), key=lambda x: -inputs[x].size)
        return augmented(originals, count, ids[:1] or floats[:1], seed)

    def _parts(self, weights: Encodings) -> list[list[Layer]]:
        """The largest layers come first in each, so that the cores finish together."""
        parts = in_parts({layer: sides_bytes(layer) for layer in self._layers(weights) if layer.groups == 1})
        if not (found := [sorted(part, key=lambda layer: -layer.array.size) for part in parts]):
            raise Declined("all the quantized layers are grouped convolutions")
        return found

    def _size(self, weights: Encodings) -> int:
        return sum(stored_bytes(x, weights[x.store].grid, weights[x.store].codes) for x in self._layers(weights))


def _sources(model: Model, tensor: str) -> list[str]:
    """The inputs that `tensor` is computed from."""
    part = cut(model, [tensor])
    return [name for name in model.inputs if name == tensor or part.readers[name]]
