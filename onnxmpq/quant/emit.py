"""The one emitter: a float model, an allocation and the encodings go in, a Q/DQ graph comes out.

Precision belongs to tensors. One that integer steps read or write gets a single QuantizeLinear and DequantizeLinear
pair for each width, and the runtime fuses each step with the pairs around it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import FLOAT16, Array, Format, Levels, Site
from onnxmpq.graph.builder import Builder, ints, is_built
from onnxmpq.graph.chance import chancy_nodes
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, op, rewired, subgraphs
from onnxmpq.graph.opset import at_least
from onnxmpq.graph.save import with_short_names
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.graph.surgery import pruned
from onnxmpq.hardware.target import Target
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.encoding import MIN_SPAN, Encoding, Range
from onnxmpq.quant.fusions import Fusions
from onnxmpq.quant.weights import WeightWriter, opset_for, with_room_for


def emit(
    model: Model,
    steps: Sequence[Step],
    target: Target,
    allocation: Allocation,
    encodings: Mapping[str, Encoding],
    ranges: Mapping[Site, Range],
    compact: bool = False,
) -> Model:
    """`encodings` holds, by store, the weights of every layer that is not left in float.

    A `compact` graph spends fewer bytes on scales, biases and names, and is harder to read.
    """
    model = at_least(model, max((opset_for(format_, target) for format_ in set(allocation.values())), default=0))
    emitted = pruned(_Emitter(model, steps, target, allocation, encodings, ranges, compact).run())
    named = {step.name for step in steps if step.layer} | {node.name for node in chancy_nodes(emitted)}
    return with_short_names(emitted, named) if compact else emitted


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


class _Emitter:
    def __init__(
        self,
        model: Model,
        steps: Sequence[Step],
        target: Target,
        allocation: Allocation,
        encodings: Mapping[str, Encoding],
        ranges: Mapping[Site, Range],
        compact: bool,
    ) -> None:
        self.model, self.target, self.allocation, self.encodings = model, target, allocation, encodings
        self.graph = Builder(model)
        self.weights = WeightWriter(self.graph, target.graph.weights == "native", compact)
        self.layers = [step.layer for step in steps if step.layer]
        self.ranges = ranges_in_use(steps, target, allocation, ranges)
        self.in_onnxruntime = target.graph.runtime == "onnxruntime"

        # Tensors identify nodes here, because opset conversion keeps their names.
        integer = {step: target.levels(allocation[step.name]) for step in steps if allocation[step.name].is_static}
        self.integer_ops = {step.node.output[0]: (step, levels) for step, levels in integer.items() if not step.layer}
        self.written = {step.output: levels for step, levels in integer.items() if step.output}
        paired = {name for name, _ in self.ranges}
        self.fusions = Fusions(model, paired, self.written, {step.node.output[0] for step in integer})
        self.rounded: dict[Site, str] = {}  # as its DequantizeLinear gives it
        self.integers: dict[str, str] = {}  # each written tensor, as its QuantizeLinear gives it
        self.scaled_rows: dict[str, tuple[str, str]] = {}

    def run(self) -> Model:
        graph, replaced = self.graph, set()
        for layer in self.layers:
            if layer.kind == "other" and layer.store in self.encodings:
                graph.scope = layer.name
                replaced.add(self.weights.as_float(layer, self.encodings[layer.store], output=layer.weight))
        layer_of = {layer.output: layer for layer in self.layers if layer.kind != "other"}
        inside = {layer.node.output[0] for layer in layer_of.values()} - set(layer_of)
        for node in self.model.nodes:
            tensor = node.output[0]
            if tensor in inside:
                continue
            graph.scope = layer_of[tensor].name if tensor in layer_of else node.name
            outputs = [graph.fresh("exact") if name in self.written else name for name in node.output]
            if tensor in layer_of:
                self._fenced_layer(layer_of[tensor], outputs[0])
            else:
                self._operator(node, outputs)
            if tensor in self.written:
                site = tensor, self.written[tensor]
                self.rounded[site] = self._pair(outputs[0], self.ranges[site], site[1], tensor)
                self.integers[tensor] = graph.nodes[-1].input[0]
        result = graph.finish()
        return Model(result.shell, result.nodes, {k: v for k, v in result.weights.items() if k not in replaced})

    def _operator(self, node: NodeProto, outputs: list[str]) -> None:
        graph, inputs = self.graph, list(node.input)
        if self.in_onnxruntime and self.fusions.slows(node):
            x = self._copy(inputs[0]) if self.fusions.follows_pair(inputs[0]) else inputs[0]
            graph.nodes.append(rewired(node, [x], [pooled := graph.fresh("pooled"), *outputs[1:]]))
            self._copy(pooled, outputs[0])
            return
        if node.output[0] in self.integer_ops:
            step, levels = self.integer_ops[node.output[0]]
            inputs = [self._rounded((x, levels)) if x in step.inputs else x for x in inputs]
        elif self.in_onnxruntime and op(node) == "Shape":  # or all the values would be converted, just to be counted
            inputs = [self.integers.get(x, x) for x in inputs]
        graph.nodes.append(node if subgraphs(node) else rewired(node, inputs, outputs))

    def _pair(self, x: str, range_: Range, levels: Levels, output: str = "") -> str:
        graph, (scale, zero) = self.graph, range_.grid(levels)
        if levels.bits < 8:  # ONNX has no such type, so the values are held to the narrower range in a byte
            x = graph.op("Clip", x, *(np.float32((end - zero) * scale) for end in (levels.low, levels.high)))
        if levels.floating:  # without this, onnxruntime drops a Relu ahead of the pair as if the type were unsigned
            x = graph.op("Min", x, np.float32(levels.high * scale))
        grid = graph.constant(scale, "scale"), graph.constant(np.array(zero, levels.dtype), "zero")
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *grid), *grid, output=output)

    def _rounded(self, site: Site) -> str:
        """Float readers of a tensor that a float step wrote keep the exact values."""
        if site not in self.rounded:
            self.rounded[site] = self._pair(site[0], self.ranges[site], site[1])
        return self.rounded[site]

    def _copy(self, x: str, output: str = "") -> str:
        """One that no optimiser sees through."""
        return self.graph.op("Max", x, x, output=output)

    def _fenced_layer(self, layer: Layer, output: str) -> None:
        if self.in_onnxruntime and self.fusions.spoilt_by_readers(layer, self.allocation[layer.name]):
            self._layer(layer, product := self.graph.fresh("product"))
            self._copy(product, output)
        else:
            self._layer(layer, output)

    def _layer(self, layer: Layer, output: str) -> None:
        format_ = self.allocation[layer.name]
        encoding = None if format_.is_float else self.encodings[layer.store]
        bias = self.model.weights.get(layer.bias)
        if bias is not None and encoding and encoding.bias_shift is not None:
            bias = bias + encoding.bias_shift
        if layer.kind == "embedding":
            self._embedding(layer, encoding, output)
        elif encoding and format_.is_static:
            self._static(layer, format_, encoding, bias, output)
        elif encoding and format_.dynamic:
            self._dynamic(layer, format_, encoding, bias, output)
        elif encoding and format_.block:
            x = self._copy(layer.input) if self.in_onnxruntime and self.fusions.spoilt_by_input(layer) else layer.input
            self._product(layer, x, self.weights.dequantized(layer, encoding), bias, output)
        elif encoding and format_ == FLOAT16:
            x, weight = self.graph.cast(layer.input, np.float16), self.weights.codes(layer, encoding)
            stored = "" if bias is None else self.graph.constant(bias.astype(np.float16), "bias")
            self.graph.cast(self._plain(layer, x, weight, stored, self.graph.fresh("half")), np.float32, output)
        else:
            self._float(layer, encoding, bias, output)

    def _plain(self, layer: Layer, x: str, weight: str, bias: str, output: str) -> str:
        """The layer's own operator, on other operands."""
        if layer.op == "MatMul" and bias:
            self.graph.op("Add", self.graph.op("MatMul", x, weight, name=layer.name), bias, output=output)
        else:
            self.graph.nodes.append(rewired(layer.node, filter(None, [x, weight, bias]), [output]))
        return output

    def _embedding(self, layer: Layer, encoding: Encoding | None, output: str) -> None:
        """Gathers the integers first: a DequantizeLinear on the table would convert all of it at every call."""
        graph = self.graph
        if encoding is None:
            graph.op("Gather", self.weights.original(layer), layer.input, name=layer.name, output=output)
            return
        codes = graph.op("Gather", self.weights.codes(layer, encoding), layer.input, name=layer.name)
        scales = graph.op("Gather", graph.op("Reshape", self.weights.scales(encoding), ints(-1, 1)), layer.input)
        graph.op("Mul", graph.cast(codes, np.float32), scales, output=output)

    def _static(self, layer: Layer, format_: Format, encoding: Encoding, bias: Array | None, output: str) -> None:
        site = layer.input, self.target.levels(format_)
        x, (scale, _) = self._rounded(site), self.ranges[site].grid(site[1])
        if layer.op == "MatMul":
            self._product(layer, x, self.weights.dequantized(layer, encoding), bias, output)
            return
        if bias is None:
            stored = ""
        elif format_.floating:
            stored = self.weights.float_bias(bias)
        else:  # a runtime turns a float bias into int32 too
            encoding = with_room_for(bias, scale, encoding)
            integer = self.target.graph.bias == "int32"
            stored = self.weights.integer_bias(bias, scale, encoding) if integer else self.weights.float_bias(bias)
        weight = self.weights.dequantized(layer, encoding, zero_point=layer.op == "Gemm")  # QGemm needs one
        self._plain(layer, x, weight, stored, output)

    def _dynamic(self, layer: Layer, format_: Format, encoding: Encoding, bias: Array | None, output: str) -> None:
        """One scale per row, and not DynamicQuantizeLinear's one per call: a result never depends on its batch."""
        graph, levels = self.graph, self.target.levels(format_)
        if layer.input not in self.scaled_rows:
            peak = graph.op("Max", graph.reduce("ReduceMax", graph.op("Abs", layer.input), [-1]), np.float32(MIN_SPAN))
            unit = Range(-1 if levels.symmetric else -128 / 127, 1)
            self.scaled_rows[layer.input] = self._pair(graph.op("Div", layer.input, peak), unit, levels), peak
        x, peak = self.scaled_rows[layer.input]
        product = graph.op("MatMul", x, self.weights.dequantized(layer, encoding), name=layer.name)
        if bias is None:
            graph.op("Mul", product, peak, output=output)
        else:
            graph.op("Add", graph.op("Mul", product, peak), self.weights.float_bias(bias), output=output)

    def _product(self, layer: Layer, x: str, weight: str, bias: Array | None, output: str) -> None:
        """A MatMul that must stay one. With an Add for the bias, onnxruntime would make a float Gemm of the two."""
        product = self.graph.op("MatMul", x, weight, name=layer.name, output=output if bias is None else "")
        if bias is not None:
            adder = "Sum" if self.in_onnxruntime else "Add"
            self.graph.op(adder, product, self.weights.float_bias(bias), output=output)

    def _float(self, layer: Layer, encoding: Encoding | None, bias: Array | None, output: str) -> None:
        graph, x = self.graph, layer.input
        weight = self.weights.as_float(layer, encoding) if encoding else self.weights.original(layer)
        if layer.kind == "dense" and self.in_onnxruntime and (gain := self._input_gain(layer)):
            x, weight = gain[0], graph.op("Mul", weight, graph.op("Reshape", gain[1], ints(-1, 1)))
        looks_integer = self.fusions.precedes_pair(layer.output) or (encoding and self.target.graph.weights == "native")
        if looks_integer and self.fusions.follows_pair(x):
            x = self._copy(x)  # or the runtime would run this layer on integers after all
        stored = self.weights.float_bias(bias) if encoding and bias is not None else layer.bias
        self._plain(layer, x, weight, stored, output)

    def _input_gain(self, layer: Layer) -> tuple[str, str] | None:
        """(x, gain) if rescaling has the layer read x times a vector, which float weights can take in at load.

        A Mul of the model's own may broadcast x, and so it stays.
        """
        node = self.model.producer.get(layer.input)
        if node is None or op(node) != "Mul" or not is_built(node):
            return None
        x, gain = node.input
        return (x, gain) if np.shape(self.model.weights.get(gain, 0)) == layer.array.shape[:1] else None
