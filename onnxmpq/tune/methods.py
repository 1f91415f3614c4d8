"""Connect the searches other than the exact one to a model."""

import math
from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from onnxmpq.formats import Array, Format
from onnxmpq.graph.model import attributes
from onnxmpq.graph.steps import Step
from onnxmpq.metrics import Quality
from onnxmpq.problem.deployment import Deployment
from onnxmpq.problem.request import Request
from onnxmpq.problem.space import SearchSpace
from onnxmpq.quant.simulator import Simulator, quantizers_of
from onnxmpq.runtime.session import Session
from onnxmpq.search import evoq, haq
from onnxmpq.search.index import never_rising
from onnxmpq.search.problem import Limits
from onnxmpq.tune.budgets import Method
from onnxmpq.tune.evaluator import Evaluator
from onnxmpq.tune.indexing import index_for, performance_of

REAL_SAMPLES, REWARD_SAMPLES = 32, 8


class Methods:
    def __init__(self, evaluator: Evaluator, deployment: Deployment, space: SearchSpace, request: Request) -> None:
        self.evaluator, self.deployment, self.space, self.request = evaluator, deployment, space, request
        self.given, self.pricing = evaluator.given, evaluator.pricing
        self.front: list[dict[str, float]] = []  # predicted, from the latest evolution
        self._qualities: dict[tuple[bytes, int], Quality] = {}
        self._open_simulator = cache(self._simulator)

    def chosen(self) -> Method | None:
        """None for the exact search, which is also the one for a model with nothing to choose."""
        if not self.pricing.base.layers:
            return None
        return {
            "evoq": self.by_evoq,
            "haq": self.by_haq,
            "quide": self.by_quide,
            "uniform": self.space.best_uniform,
        }.get(self.request.search)

    @property
    def evaluations(self) -> int:
        return len(self._qualities)

    def by_evoq(self, objective: str, limits: Limits, score: evoq.Score | None = None) -> Array | None:
        problem, seeds = self.space.problem, self.space.uniform_choices()
        found = evoq.evolve(problem, objective, limits, self._rng(), seeds=seeds, evaluate=self.error, score=score)
        totals = problem.totals(found.front)
        self.front = [
            {q: float(totals[q][i]) for q in ("error", "bytes", "latency_ms")} for i in range(len(found.front))
        ]
        return found.best

    def by_quide(self, objective: str, limits: Limits) -> Array | None:
        """Evolves on I′ whatever the objective. P is read off real runs of the uniform widths, by summed price."""
        index, (prices, performances) = index_for(self.given, self.request.delta), self._performance_curve()

        def score(totals: Mapping[str, Array]) -> Array:
            performance = np.interp(np.sqrt(np.maximum(totals["error"], 0)), prices, performances)
            return -index.of(totals["bytes"], totals["latency_ms"], performance)[1]

        return self.by_evoq("bytes", limits, score)

    def by_haq(self, objective: str, limits: Limits) -> Array | None:
        search = partial(haq.search, self.space.problem, objective, limits, self.observed(), self._rng())
        if self.request.real_reward:
            return search(
                episodes=haq.EPISODES // 3, evaluate=lambda choice: self.quality(choice, REWARD_SAMPLES).guide
            )
        return search(episodes=haq.EPISODES)

    def observed(self) -> haq.Layers:
        steps = self.deployment.steps
        units = [unit for unit, step in enumerate(steps) if step.layer]
        bits = [(format_.weight_bits, format_.activation_bits) for _, format_ in self.space.options]
        return haq.Layers(np.array(units), np.array([self._features(steps[unit]) for unit in units]), np.array(bits))

    def error(self, choice: Array) -> float:
        return self.quality(choice).guide

    def quality(self, choice: Array, samples: int = REAL_SAMPLES) -> Quality:
        """From real forward passes, all in one session."""
        if (key := (choice.tobytes(), samples)) not in self._qualities:
            allocation, (simulator, session) = self.space.allocation(choice), self._open_simulator()
            steps, target, ranges = self.deployment.steps, self.deployment.backend.target, self.pricing.prices.ranges
            settings = simulator.weights(self.evaluator.encodings(allocation))
            settings |= simulator.settings(quantizers_of(steps, target, allocation, ranges))
            self._qualities[key] = self.given.simulated_quality(session, settings, samples)
        return self._qualities[key]

    def _simulator(self) -> tuple[Simulator, Session]:
        simulator = Simulator(self.pricing.base.steady, self.deployment.steps)
        return simulator, Session(simulator.model)

    def _performance_curve(self) -> tuple[Array, Array]:
        """The square root of the summed price, ascending, and a P that never rises with it."""
        choices = np.unique([self.space.uniform(Format(bits, 8)) for bits in (2, 3, 4, 5, 6, 8)], axis=0)
        prices = np.sqrt(np.maximum(self.space.problem.totals(choices)["error"], 0))
        order = np.argsort(prices)
        found = [performance_of(self.quality(choice, len(self.given.tuning))) for choice in choices[order]]
        return np.array([0, *prices[order]]), never_rising([1, *found])

    def _features(self, step: Step) -> list[float]:
        assert step.layer
        layer, work = step.layer, self.deployment.work.steps[step.name]
        kernel = math.prod(layer.array.shape[2:]) if layer.convolves else 1
        channels = layer.columns // kernel * layer.groups
        stride = max(attributes(layer.node).get("strides", [1])) if layer.convolves else 0
        sizes = [channels, layer.rows, kernel, stride, work.reads / channels, layer.array.size]
        return [*sizes, layer.kind == "depthwise"]

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.request.seed)
