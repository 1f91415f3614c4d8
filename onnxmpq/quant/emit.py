"""The one emitter: a float model, an allocation and the encodings go in, a Q/DQ graph comes out.

Precision belongs to tensors. One that integer steps read or write gets a single QuantizeLinear and DequantizeLinear
pair for each width, and the runtime fuses each step with the pairs around it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import Format, Levels, Site
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.chance import chancy_nodes
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, op, rewired, subgraphs
from onnxmpq.graph.opset import at_least
from onnxmpq.graph.save import with_short_names
from onnxmpq.graph.steps import MOVERS, Step, integer_tensors
from onnxmpq.graph.surgery import pruned
from onnxmpq.hardware.target import Target
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.encoding import MIN_SPAN, Encoding, Range
from onnxmpq.quant.weights import WeightWriter, opset_for

SEEN_THROUGH = {*MOVERS, "Relu", "Clip"}  # a runtime carries a pair across these, to whatever stands beyond them


def ranges_in_use(
    steps: Sequence[Step], target: Target, allocation: Allocation, ranges: Mapping[Site, Range]
) -> dict[Site, Range]:
    """The tensors that `allocation` quantizes. An operator that only moves values hands on its input's range."""
    used: dict[Site, Range] = {}
    for step in steps:
        if allocation[step.name].is_static:
            levels = target.levels(allocation[step.name])
            for name in integer_tensors([step]):
                source = step.inputs[0] if step.keeps_scale else name
                used.setdefault((name, levels), used.get((source, levels)) or ranges[source, levels])
    return used


class LayerWriter:
    def emit(self, out: "Emitter", layer: Layer, output: str) -> None:
        """Write a layer that is not just stored, in its allocated format, with its result named `output`."""
        raise NotImplementedError


@dataclass(eq=False)
class Emitter:
    """It writes one graph, in standard Q/DQ. A runtime that needs workarounds has a subclass in its back end."""

    model: Model
    steps: Sequence[Step]
    target: Target
    allocation: Allocation
    encodings: Mapping[str, Encoding]  # by store, the weights of every layer that is not left in float
    ranges: Mapping[Site, Range]
    compact: bool = False  # fewer bytes on scales, biases and names, in a graph that is harder to read
    bias_adder = "Add"  # after a MatMul on integers

    def __post_init__(self) -> None:
        steps, target, allocation = self.steps, self.target, self.allocation
        self.model = at_least(self.model, max((opset_for(f, target) for f in set(allocation.values())), default=0))
        self.graph = Builder(self.model)
        self.weights = WeightWriter(self.graph, target.graph.weights == "native", self.compact)
        self.used = ranges_in_use(steps, target, allocation, self.ranges)
        self.paired = {name for name, _ in self.used}

        # Tensors identify nodes here, because opset conversion keeps their names.
        integer = {step: target.levels(allocation[step.name]) for step in steps if allocation[step.name].is_static}
        self.integer_steps = {step.node.output[0]: (step, levels) for step, levels in integer.items()}
        self.written = {step.output: levels for step, levels in integer.items() if step.output}  # paired for all
        self.integers: dict[str, str] = {}  # each written tensor, as its QuantizeLinear gives it
        self._rounded: dict[Site, str] = {}
        self._scaled_rows: dict[str, tuple[str, str]] = {}

    @staticmethod
    def notes(formats: Mapping[Layer, Format]) -> Iterator[str]:
        """What the user should know about how the runtime holds layers in these formats."""
        return iter(())

    def run(self, rules: Mapping[str, LayerWriter]) -> Model:
        graph, layers, replaced = self.graph, [step.layer for step in self.steps if step.layer], set()
        for layer in layers:
            if layer.is_stored and layer.store in self.encodings:
                graph.scope = layer.name
                replaced.add(self.weights.as_float(layer, self.encodings[layer.store], output=layer.weight))
        layer_of = {layer.output: layer for layer in layers if not layer.is_stored}
        inside = {layer.node.output[0] for layer in layer_of.values()} - set(layer_of)
        for node in self.model.nodes:
            tensor = node.output[0]
            if tensor in inside:
                continue
            graph.scope = layer_of[tensor].name if tensor in layer_of else node.name
            outputs = [graph.fresh("exact") if name in self.written else name for name in node.output]
            if tensor in layer_of:
                self.layer(rules[op(layer_of[tensor].node)], layer_of[tensor], outputs[0])
            else:
                self.operator(node, outputs)
            if tensor in self.written:
                site = tensor, self.written[tensor]
                self._rounded[site] = self.pair(outputs[0], self.used[site], site[1], tensor)
                self.integers[tensor] = graph.nodes[-1].input[0]
        result = graph.finish()
        result = pruned(replace(result, weights={k: v for k, v in result.weights.items() if k not in replaced}))
        named = {layer.name for layer in layers} | {node.name for node in chancy_nodes(result)}
        return with_short_names(result, named) if self.compact else result

    def layer(self, rule: LayerWriter, layer: Layer, output: str) -> None:
        rule.emit(self, layer, output)

    def operator(self, node: NodeProto, outputs: list[str]) -> None:
        inputs = list(node.input)
        if node.output[0] in self.integer_steps:
            step, levels = self.integer_steps[node.output[0]]
            inputs = [self.rounded((x, levels)) if x in step.inputs else x for x in inputs]
        self.graph.nodes.append(node if subgraphs(node) else rewired(node, inputs, outputs))

    def encoding(self, layer: Layer) -> Encoding | None:
        return None if self.allocation[layer.name].is_float else self.encodings[layer.store]

    def input_for_blocks(self, layer: Layer) -> str:
        return layer.input

    def float_operands(self, layer: Layer, x: str, weight: str) -> tuple[str, str]:
        """Of a layer that stays on the float kernel, though the pairs around it may make it look an integer one."""
        dequantized = self.target.graph.weights == "native" and self.encoding(layer)
        looks_integer = self.follows_pair(x) and (dequantized or self.precedes_pair(layer.output))
        return self.copy(x) if looks_integer else x, weight

    def pair(self, x: str, range_: Range, levels: Levels, output: str = "") -> str:
        graph, (scale, zero) = self.graph, range_.grid(levels)
        if levels.bits < 8:  # ONNX has no such type, so the values are held to the narrower range in a byte
            x = graph.op("Clip", x, *(np.float32((end - zero) * scale) for end in (levels.low, levels.high)))
        if levels.floating:  # without this, onnxruntime drops a Relu ahead of the pair as if the type were unsigned
            x = graph.op("Min", x, np.float32(levels.high * scale))
        grid = graph.constant(scale, "scale"), graph.constant(np.array(zero, levels.dtype), "zero")
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *grid), *grid, output=output)

    def rounded(self, site: Site) -> str:
        """Float readers of a tensor that a float step wrote keep the exact values."""
        if site not in self._rounded:
            self._rounded[site] = self.pair(site[0], self.used[site], site[1])
        return self._rounded[site]

    def scaled_by_row(self, x: str, levels: Levels) -> tuple[str, str]:
        """x over its rows' peaks, rounded, and the peaks. With one scale a call, results would depend on the batch."""
        if x not in self._scaled_rows:
            graph, unit = self.graph, Range(-1 if levels.symmetric else -128 / 127, 1)
            peak = graph.op("Max", graph.reduce("ReduceMax", graph.op("Abs", x), [-1]), np.float32(MIN_SPAN))
            self._scaled_rows[x] = self.pair(graph.op("Div", x, peak), unit, levels), peak
        return self._scaled_rows[x]

    def copy(self, x: str, output: str = "") -> str:
        """One that no optimiser sees through."""
        return self.graph.op("Max", x, x, output=output)

    def follows_pair(self, tensor: str) -> bool:
        node = self.model.producer.get(tensor)
        return tensor in self.written or bool(node and op(node) in SEEN_THROUGH and self.follows_pair(node.input[0]))

    def precedes_pair(self, tensor: str) -> bool:
        node = self.model.sole_reader(tensor)
        return tensor in self.paired or bool(node and op(node) in SEEN_THROUGH and self.precedes_pair(node.output[0]))
