"""Run any allocation in one session, with no new graph and no new rounding.

Weights and biases are inputs of the graph, and so is the grid of each tensor that can be quantized: x becomes
clip(round(x / scale), low, high)·scale, which a tiny scale turns off. A tensor that a step can write as integers has
one such grid for all its readers. float8 activations and the rounding of biases are not simulated.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxmpq.formats import Feed, Site
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.model import Model, rewired
from onnxmpq.graph.steps import Step
from onnxmpq.graph.surgery import cut
from onnxmpq.hardware.target import Target
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.emit import ranges_in_use
from onnxmpq.quant.encoding import MIN_SPAN, Encoding, Range

Place = tuple[str, str]  # a tensor, and the step that reads it; no step means all its readers
Quantizer = tuple[float, float, float, float]  # scale, low, high, and the share of a row's peak added to the scale

_OFF: Quantizer = (2.0**-40, -np.inf, np.inf, 0.0)
_BY_ROW: Quantizer = (MIN_SPAN / 127, -127.0, 127.0, 1 / 127)


def quantizers_of(
    steps: Sequence[Step], target: Target, allocation: Allocation, ranges: Mapping[Site, Range]
) -> dict[Place, Quantizer]:
    found, written = {}, {step.output for step in steps}
    used = ranges_in_use(steps, target, allocation, ranges)
    for step in steps:
        format_ = allocation[step.name]
        if format_.dynamic:
            found[step.inputs[0], step.name] = _BY_ROW
        elif format_.is_static and not format_.floating:
            levels = target.levels(format_)
            for tensor in filter(None, (*step.inputs, step.output)):
                scale, zero = used[tensor, levels].grid(levels)
                own = tensor in step.inputs and (_is_dense(step) or tensor not in written)
                found[tensor, step.name if own else ""] = float(scale), levels.low - zero, levels.high - zero, 0.0
    return found


class Simulator:
    def __init__(self, model: Model, steps: Sequence[Step], fixed: Mapping[Place, Quantizer] | None = None) -> None:
        """With `fixed`, the activations are rounded in that one way, and only the weights can change."""
        self._source, self._layers = model, [step.layer for step in steps if step.layer]
        self._graph, self._fixed = Builder(model), fixed
        self._settings: dict[Place, list[str]] = {}
        self._operands = {
            x.name: (self._graph.fresh("weight") if x.input else x.weight, x.bias and self._graph.fresh("bias"))
            for x in self._layers
        }
        self.reads = {layer.name: layer.input for layer in self._layers}  # after its rounding
        graph, written = self._graph, {step.output for step in steps if step.output}
        at_node = {step.node.name: step for step in steps if step.tensors and (not step.layer or step.layer.input)}
        biased = {layer.output: layer for layer in self._layers if layer.bias}
        for node in model.nodes:
            names = {}
            if step := at_node.get(node.name):
                own = [x for x in step.inputs if (_is_dense(step) or x not in written) and self._rounds((x, step.name))]
                names = {x: self._rounded(x, (x, step.name), _is_dense(step)) for x in own}
                if step.layer:
                    self.reads[step.name] = names.get(step.layer.input, step.layer.input)
                    names[step.layer.weight] = self._operands[step.name][0]
            if owner := biased.get(node.output[0]):
                names[owner.bias] = self._operands[owner.name][1]
            outputs = [graph.fresh("exact") if x in written and self._rounds((x, "")) else x for x in node.output]
            graph.nodes.append(rewired(node, [names.get(name, name) for name in node.input], outputs))
            if outputs[0] != node.output[0]:
                self._rounded(outputs[0], (node.output[0], ""), False, node.output[0])

        float32 = np.dtype(np.float32)
        given = {name: float32 for names in (*self._settings.values(), *self._operands.values()) for name in names}
        given |= {self._operands[layer.name][0]: layer.array.dtype for layer in self._layers}
        self.model = cut(graph.finish(), model.outputs, given)

    def weights(self, encodings: Mapping[str, Encoding]) -> Feed:
        """What to feed the model, beside a sample, for it to compute with these weights."""
        feed = {}
        for layer in self._layers:
            (weight, bias), encoding = self._operands[layer.name], encodings.get(layer.store)
            values = layer.laid_out(encoding.values()) if encoding else layer.array
            feed[weight] = np.ascontiguousarray(values, layer.array.dtype)
            if bias:
                shift = encoding.bias_shift if encoding else None
                feed[bias] = self._source.weights[layer.bias] + (0 if shift is None else shift)
        return feed

    def settings(self, quantizers: Mapping[Place, Quantizer]) -> Feed:
        """...and for it to round its activations in this way, unless that is fixed."""
        pairs = (zip(names, quantizers.get(place, _OFF), strict=True) for place, names in self._settings.items())
        return {name: np.array(value, np.float32) for own in pairs for name, value in own}

    def _rounds(self, place: Place) -> bool:
        return self._fixed is None or place in self._fixed

    def _rounded(self, x: str, place: Place, by_row: bool, output: str = "") -> str:
        graph = self._graph
        if self._fixed is None:
            scale, low, high, share = self._settings[place] = [graph.fresh("grid") for _ in _OFF]
        else:
            scale, low, high, share = (graph.constant(np.float32(value)) for value in self._fixed[place])
            by_row = self._fixed[place] == _BY_ROW
        if by_row:
            scale = graph.op("Add", scale, graph.op("Mul", graph.reduce("ReduceMax", graph.op("Abs", x), [-1]), share))
        codes = graph.op("Round", graph.op("Clip", graph.op("Div", x, scale), low, high))
        return graph.op("Mul", codes, scale, output=output)


def _is_dense(step: Step) -> bool:
    return bool(step.layer and step.layer.is_dense)
