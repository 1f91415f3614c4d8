"""Convolutions and dense layers: weights times an input, plus a bias."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import FLOAT16, Array
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen, attributes, op, optional_input
from onnxmpq.hardware.work import Work
from onnxmpq.ops.rule import Rule
from onnxmpq.quant.emit import Emitter
from onnxmpq.quant.encoding import Encoding
from onnxmpq.quant.weights import with_room_for


class Product(Rule):
    """Of an operator whose operands are an input, weights and perhaps a bias."""

    def match(self, model: Model, layer: Layer) -> Layer:
        node, bias = layer.node, optional_input(layer.node, 2)
        if node.input[0] in model.weights or (bias and bias not in model.weights):
            return layer
        return replace(layer, input=node.input[0], output=node.output[0], bias=bias)

    def emit(self, out: Emitter, layer: Layer, output: str) -> None:
        graph, format_, encoding = out.graph, out.allocation[layer.name], out.encoding(layer)
        bias = out.model.weights.get(layer.bias)
        if bias is not None and encoding and encoding.bias_shift is not None:
            bias = bias + encoding.bias_shift
        if encoding and format_.is_static:
            _static(out, layer, encoding, bias, output)
        elif encoding and format_.dynamic:
            x, peak = out.scaled_by_row(layer.input, out.target.levels(format_))
            product = graph.op("MatMul", x, out.weights.dequantized(layer, encoding), name=layer.name)
            product = graph.op("Mul", product, peak, output=output if bias is None else "")
            if bias is not None:
                graph.op("Add", product, out.weights.float_bias(bias), output=output)
        elif encoding and format_.block:
            _matmul(out, layer, out.input_for_blocks(layer), encoding, bias, output)
        elif encoding and format_ == FLOAT16:
            x, weight = graph.cast(layer.input, np.float16), out.weights.codes(layer, encoding)
            stored = "" if bias is None else graph.constant(bias.astype(np.float16), "bias")
            graph.cast(graph.layer(layer, x, weight, stored, graph.fresh("half")), np.float32, output)
        else:
            weight = out.weights.as_float(layer, encoding) if encoding else out.weights.original(layer)
            x, weight = out.float_operands(layer, layer.input, weight)
            stored = out.weights.float_bias(bias) if encoding and bias is not None else layer.bias
            graph.layer(layer, x, weight, stored, output)


class Conv(Product):
    def weights(self, model: Model, node: NodeProto) -> Mapping[int, int]:
        return {1: 0}

    def match(self, model: Model, layer: Layer) -> Layer:
        layer = super().match(model, layer)
        depthwise = layer.array.shape[1] == 1 and attributes(layer.node).get("group", 1) == layer.rows > 1
        return replace(layer, kind="depthwise" if depthwise else "conv", convolves=True) if layer.input else layer


class ConvTranspose(Product):
    def positions(self, layer: Layer, node: Work, seen: Mapping[str, Seen]) -> int:
        return node.reads // len(layer.array) if node.reads else super().positions(layer, node, seen)


class Dense(Product):
    def weights(self, model: Model, node: NodeProto) -> Mapping[int, int]:
        return {1: -1, 0: -2} if op(node) == "MatMul" else {1: 0 if attributes(node).get("transB") else -1}

    def match(self, model: Model, layer: Layer) -> Layer:
        if layer.array.ndim != 2 or not (layer := super().match(model, layer)).input:
            return layer
        if layer.op == "MatMul" and (add := model.sole_reader(layer.output)) and op(add) == "Add":
            for name in add.input:
                if name in model.weights and model.weights[name].shape == (layer.rows,):
                    layer = replace(layer, output=add.output[0], bias=name)
        return replace(layer, kind="dense", is_dense=True)


def _static(out: Emitter, layer: Layer, encoding: Encoding, bias: Array | None, output: str) -> None:
    site = layer.input, out.target.levels(out.allocation[layer.name])
    x, (scale, _), stored = out.rounded(site), out.used[site].grid(site[1]), ""
    if layer.op == "MatMul":
        _matmul(out, layer, x, encoding, bias, output)
        return
    if bias is not None and site[1].floating:
        stored = out.weights.float_bias(bias)
    elif bias is not None:  # a runtime turns a float bias into int32 too
        encoding = with_room_for(bias, scale, encoding)
        integer = out.target.graph.bias == "int32"
        stored = out.weights.integer_bias(bias, scale, encoding) if integer else out.weights.float_bias(bias)
    weight = out.weights.dequantized(layer, encoding, zero_point=layer.op == "Gemm")  # QGemm needs one
    out.graph.layer(layer, x, weight, stored, output)


def _matmul(out: Emitter, layer: Layer, x: str, encoding: Encoding, bias: Array | None, output: str) -> None:
    weight = out.weights.dequantized(layer, encoding)
    product = out.graph.op("MatMul", x, weight, name=layer.name, output=output if bias is None else "")
    if bias is not None:
        out.graph.op(out.bias_adder, product, out.weights.float_bias(bias), output=output)
