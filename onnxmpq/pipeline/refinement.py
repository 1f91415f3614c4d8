"""AdaRound and training, for one allocation: how much of each fits in the time, and the weights that it gives."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from onnxmpq.data.samples import Sample
from onnxmpq.deadline import Deadline
from onnxmpq.formats import Grid
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.model import Model
from onnxmpq.graph.surgery import cut
from onnxmpq.parallel import workers
from onnxmpq.pipeline.deployment import Deployment
from onnxmpq.pipeline.rounding import FLOPS, MAX_COLUMNS
from onnxmpq.pipeline.study import Study
from onnxmpq.pipeline.subject import Subject
from onnxmpq.progress import track
from onnxmpq.quant.allocation import Allocation, Learning, Training
from onnxmpq.quant.emit import emit
from onnxmpq.quant.encoding import Encoding
from onnxmpq.quant.simulator import Simulator, roundings_of
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.recovery.augment import augmented
from onnxmpq.recovery.sequential import MIN_SAMPLES, learn_stages, samples_wanted, stages
from onnxmpq.recovery.training import BATCH, Trainer, rate_at
from onnxmpq.runtime.session import Session

Weights = Mapping[str, Encoding]  # by store

VARIATIONS = 24  # of each sample, for learned rounding
MIN_ITERATIONS, MAX_ITERATIONS = 60, 400
SECONDS_PER_WEIGHT = 20e-9  # of one iteration, beside its matrix product
EPOCHS, MIN_STEPS = 100, 24
CHECKS = 10  # of the tuning error, in one training
MAX_TRAINED_WEIGHTS = 150_000_000  # training takes some 60 bytes a weight


class Declined(Exception):
    """A step cannot be taken. The message says why."""


@dataclass(frozen=True, eq=False)
class Refinement:
    subject: Subject
    study: Study
    deployment: Deployment
    allocation: Allocation

    def plan_learning(self, weights: Weights, deadline: Deadline) -> Learning:
        """From estimates: half of the time goes to the moments, and half to the iterations."""
        layers, seen = self._layers(weights), self.study.base.seen
        half, samples = deadline.left * workers() / 2, VARIATIONS * len(self.subject.samples.fit)

        def moments_seconds(samples: int) -> float:
            runs = sum(min(samples_wanted(stage, seen), samples) for stage in stages(layers))
            return 2 * runs * self.subject.run_seconds + sum(x.groups * x.columns**3 for x in layers) * 24 / FLOPS

        while moments_seconds(samples) > half and samples > MIN_SAMPLES:
            samples = int(samples * 0.8)
        each = sum(x.array.size * (SECONDS_PER_WEIGHT + 2 * x.columns / FLOPS) for x in layers)
        if (spare := 2 * half - moments_seconds(samples)) < 0:
            raise Declined(f"it would take about {moments_seconds(samples) / workers():.0f} s, more than is left")
        iterations = int(min(spare / each, MAX_ITERATIONS))
        return Learning(samples=samples, iterations=iterations if iterations >= MIN_ITERATIONS else 0)

    def learned(self, weights: Weights, plan: Learning, deadline: Deadline) -> tuple[Weights, Learning]:
        """The weights, and the plan as far as it got by the deadline."""
        base, layers, done = self.study.base, self._layers(weights), 0
        samples = self._samples(plan.samples)
        results = learn_stages(base.steady, self._student, layers, base.seen, weights, samples, plan.iterations)
        for done, result in enumerate(track(results, "Learning the rounding", len(stages(layers))), 1):
            weights = dict(result)
            if done == plan.stages or deadline.left < 0:
                break
        return weights, plan.model_copy(update={"stages": done})

    def trained(self, weights: Weights, room: float, deadline: Deadline) -> tuple[Weights, Training]:
        """The weights of the step with the least tuning error, among those that grew by at most `room` bytes."""
        trainer, session = self._trainer(weights), Session(self._simulator.model)
        start = time.perf_counter()
        least, room = self._error(session, weights), room + self._size(weights)
        checking, start = time.perf_counter() - start, time.perf_counter()
        for _ in range(2):
            trainer.step(self._samples(BATCH), rate=0)
        affordable = (deadline.left - CHECKS * checking) / ((time.perf_counter() - start) / 2)
        if affordable < MIN_STEPS:
            raise Declined(f"the time that is left allows {max(affordable, 0):.0f} steps, too few to gain by")
        steps = int(min(affordable, max(EPOCHS * len(self.subject.samples.fit) / BATCH, MIN_STEPS)))

        plan = Training(steps=steps, kept_step=0)
        for step, found in self._steps(weights, steps):
            late = deadline.left < checking
            if (late or step * CHECKS % steps < CHECKS) and self._size(found) <= room:
                if (error := self._error(session, found)) < least:
                    weights, least, plan = found, error, Training(steps=steps, kept_step=step)
            if late:
                break
        return weights, plan

    def retrained(self, weights: Weights, plan: Training) -> Weights:
        return next((found for step, found in self._steps(weights, plan.steps) if step == plan.kept_step), weights)

    def _steps(self, weights: Weights, steps: int) -> Iterator[tuple[int, Weights]]:
        trainer, samples = self._trainer(weights), self._samples(steps * BATCH, seed=1)
        for step in track(range(steps), "Training", steps):
            trainer.step(samples[step * BATCH : (step + 1) * BATCH], rate_at(step, steps))
            yield step + 1, trainer.encodings

    def _trainer(self, weights: Weights) -> Trainer:
        layers, subject = self._layers(weights), self.subject
        if sum(layer.array.size for layer in subject.layers) > MAX_TRAINED_WEIGHTS:
            raise Declined(f"the model has over {MAX_TRAINED_WEIGHTS:,} weights, too many to train")
        trainer = Trainer(self._simulator, layers, weights, subject.metric, subject.reference.run, subject.example)
        if not trainer.learners:
            raise Declined("the gradient reaches none of the quantized layers")
        return trainer

    def _layers(self, weights: Weights) -> list[Layer]:
        """Those with integer weights of their own, in running order."""
        alone = [first for first, *others in by_store(self.study.base.layers).values() if not others]
        able = [x for x in alone if x.kind in ("conv", "depthwise", "dense") and x.columns <= MAX_COLUMNS]
        if not (layers := [x for x in able if x.store in weights and not weights[x.store].grid.floating]):
            raise Declined("no convolution or dense layer has integer weights of its own")
        return layers

    def _samples(self, count: int, seed: int = 0) -> list[Sample]:
        """Varied in the main float input, and in the token ids."""
        subject = self.subject
        inputs = {name: subject.example[name] for name in subject.model.inputs}
        table = max((x for x in subject.layers if x.kind == "embedding"), key=lambda x: x.rows, default=None)
        ids = [x for x in _sources(subject.model, table.input) if inputs[x].dtype.kind in "iu"] if table else []
        floats = sorted((x for x in inputs if inputs[x].dtype.kind == "f"), key=lambda x: -inputs[x].size)
        return augmented(subject.samples.fit, count, ids[:1] or floats[:1], seed)

    def _student(self, weights: Weights) -> Model:
        """With its integers stored plainly, which is quicker to write and to load."""
        plain = {
            store: x if x.grid.block or x.grid.floating else replace(x, grid=Grid(8)) for store, x in weights.items()
        }
        deployment = self.deployment
        return emit(
            self.study.base.steady,
            deployment.steps,
            deployment.target,
            self.allocation,
            plain,
            self.study.prices.ranges,
        )

    @cached_property
    def _simulator(self) -> Simulator:
        steps, target = self.deployment.steps, self.deployment.target
        return Simulator(
            self.study.base.steady, steps, roundings_of(steps, target, self.allocation, self.study.prices.ranges)
        )

    def _error(self, session: Session, weights: Weights) -> float:
        return self.subject.tuning_quality(session, self._simulator.weights(weights)).guide

    def _size(self, weights: Weights) -> int:
        return sum(stored_bytes(x, weights[x.store].grid, weights[x.store].codes) for x in self._layers(weights))


def _sources(model: Model, tensor: str) -> list[str]:
    """The inputs that `tensor` is computed from."""
    part = cut(model, [tensor])
    return [name for name in model.inputs if name == tensor or part.readers[name]]
