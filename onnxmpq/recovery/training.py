"""Quantization-aware training, on the backward graph of the simulated model.

What is trained is the difference from the post-training model: an offset to each integer, which is rounded going
forward and passed straight through going back; a factor on each scale; and each bias. Weight decay so pulls towards
that model. The loss is the task's error against the float model.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxmpq.autodiff.factors import count_positions, weight_gradient
from onnxmpq.autodiff.gradients import Gradients
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed
from onnxmpq.graph.layers import Layer
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap
from onnxmpq.quant.encoding import SCALE_TYPE, Encoding
from onnxmpq.quant.simulator import Simulator
from onnxmpq.recovery.adam import Adam

BATCH = 8
WARM_UP = 0.05  # of the updates
# Each rate is in units of the rounding noise that the parameter stands to cancel, so that they suit any model.
CODE_RATE, SCALE_RATE, BIAS_RATE = 0.01, 0.01, 0.01
DECAY = 1e-3
NOISE = 12**-0.5  # of rounding, in scales

Slopes = tuple[Array, Array]  # of a layer's weights, and of its bias


def rate_at(update: int, updates: int) -> float:
    """A linear warm-up, then half a cosine."""
    warm = max(WARM_UP * updates, 1)
    return min((update + 1) / warm, 0.5 + 0.5 * math.cos(math.pi * max(update - warm, 0) / max(updates - warm, 1)))


class Trainer:
    def __init__(
        self,
        simulator: Simulator,
        layers: Sequence[Layer],
        encodings: Mapping[str, Encoding],
        metric: Metric,
        teacher: Callable[[Feed], Feed],
        example: Feed,
    ) -> None:
        """Of `layers`, those that the gradient reaches are trained."""
        self.encodings, self._simulator, self._metric, self._teacher = dict(encodings), simulator, metric, teacher
        self._weights, reads = simulator.weights(encodings), [simulator.reads[layer.name] for layer in layers]
        outputs, wanted = [output.name for output in metric.outputs], [layer.output for layer in layers]
        self._gradients = Gradients(simulator.model, example | self._weights, outputs, wanted, reads, training=True)
        values = self._gradients.run(example | self._weights, lambda y: metric.slope(y, y)).values
        reached = [layer for layer in layers if layer.output in self._gradients.reached]
        self.learners = {x: _Learner(x, encodings[x.store], values[simulator.reads[x.name]]) for x in reached}

    def step(self, samples: Sequence[Sample], rate: float) -> None:
        found = [slopes for slopes in pmap(self._slopes, samples) if slopes]

        def update(layer: Layer) -> Encoding:
            weights, bias = (sum(slopes[layer][part] for slopes in found) for part in (0, 1))
            return self.learners[layer].update(np.asarray(weights), np.asarray(bias), rate)

        if found:
            updated = zip(self.learners, pmap(update, self.learners), strict=True)
            self.encodings = self.encodings | {layer.store: new for layer, new in updated}
            self._weights = self._simulator.weights(self.encodings)

    def _slopes(self, sample: Sample) -> dict[Layer, Slopes]:
        """Empty if they are not finite."""
        feed, found = sample.load(), {}
        expected = self._teacher(feed)

        def seed(values: Feed) -> Feed:
            """Outputs of another shape, as after a threshold, teach nothing."""
            alike = all(values[x.name].shape == expected[x.name].shape for x in self._metric.outputs)
            return self._metric.slope(expected, values, sample.labels) if alike else self._metric.slope(values, values)

        run = self._gradients.run(feed | self._weights, seed)
        for layer in self.learners:
            x, g = run.values[self._simulator.reads[layer.name]], run.grads[layer.output]
            bias = g.sum(tuple(axis for axis in range(g.ndim) if axis != layer.channel_axis % g.ndim))
            if not np.isfinite(bias).all():
                return {}
            found[layer] = weight_gradient(layer, x, g), bias
        return found


class _Learner:
    def __init__(self, layer: Layer, start: Encoding, example_input: Array) -> None:
        self.start, self.now, self.has_bias = start, start, bool(layer.bias)
        rows, columns = start.codes.shape
        self.offsets, self.gains, self.bias = (Adam(np.zeros(x)) for x in (start.codes.shape, start.scales.shape, rows))
        self.gain_unit = NOISE / np.sqrt(np.square(self._by_scale(start.codes), dtype=np.float32).mean(axis=2) + 1)
        power = np.square(example_input).sum() / max(example_input.size, 1)
        self.bias_unit = NOISE * start.scales.mean(axis=1) * math.sqrt(columns * power)
        for unit in self.gain_unit, self.bias_unit:
            unit /= math.sqrt(max(count_positions(layer, example_input), 1))  # their effects add up over positions

    def update(self, weights: Array, bias: Array, rate: float) -> Encoding:
        start, decay = self.start, DECAY * rate
        self.offsets.update(weights, CODE_RATE * rate, decay)
        by_scale = self._by_scale(weights * self.now.codes).sum(axis=2)
        self.gains.update(by_scale, SCALE_RATE * rate * self.gain_unit, decay)
        self.bias.update(bias, BIAS_RATE * rate * self.bias_unit, decay)
        shift = self.bias.value + (0 if start.bias_shift is None else start.bias_shift)
        codes = start.grid.snap(start.codes + self.offsets.value)
        scales = (start.scales * np.exp(self.gains.value)).astype(SCALE_TYPE).astype(np.float32)
        self.now = replace(start, codes=codes, scales=scales, bias_shift=shift if self.has_bias else None)
        return self.now

    def _by_scale(self, matrix: Array) -> Array:
        return matrix.reshape(*self.start.scales.shape, -1)
