"""Check a finished graph against its target's rules. This reads the graph alone, and trusts nothing that wrote it."""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import Array
from onnxmpq.graph.model import Model, attributes, op, optional_input
from onnxmpq.graph.surgery import downstream
from onnxmpq.hardware.target import Target

_LAYERS = ("Conv", "Gemm", "MatMul")


def broken_rules(model: Model, target: Target) -> dict[str, str]:
    """Each rule that the graph breaks, with the first node that breaks it."""
    broken: dict[str, str] = {}
    if model.opset > (target.graph.max_opset or model.opset):
        broken[f"the opset is at most {target.graph.max_opset}"] = f"opset {model.opset}"
    varying = downstream(model, model.inputs)
    for node in model.nodes:
        is_layer = op(node) in _LAYERS and node.input[1] not in varying
        rules = _activation_rules if op(node) == "QuantizeLinear" else _layer_rules if is_layer else None
        for rule in rules(model, target, node) if rules else ():
            broken.setdefault(rule, node.name or node.output[0])
    return broken


def _activation_rules(model: Model, target: Target, node: NodeProto) -> Iterator[str]:
    formats = [f for kind in ("conv", "depthwise", "dense") for f in target.formats(kind) if f.is_static or f.dynamic]
    types = {target.levels(format_).dtype for format_ in formats}
    zero = model.weights.get(optional_input(node, 2), np.zeros((), np.uint8))
    if zero.dtype not in types:
        yield f"activations are {' or '.join(sorted(map(str, types))) or 'float'}"
    if target.graph.activations == "symmetric" and zero.astype(np.float32).any():
        yield "zero points are 0"
    if zero.size > 1:
        yield "an activation has one scale"


def _layer_rules(model: Model, target: Target, node: NodeProto) -> Iterator[str]:
    x, weight, bias = (_dequantizer(model, optional_input(node, index)) for index in range(3))
    is_conv = op(node) == "Conv"
    if x is None or weight is None:
        constant = node.input[1] in model.weights and (is_conv or model.weights[node.input[1]].ndim == 2)
        if constant and not target.graph.float_layers:
            yield "convolutions and dense layers run on integers"
        return
    codes: Array | None = model.weights.get(weight.input[0])
    maker = model.producer.get(weight.input[0])
    transposed = maker and op(maker) == "Transpose" and maker.input[0] in model.weights
    if codes is None and target.graph.weights == "native" and not transposed:
        yield "weights go straight into DequantizeLinear"
    if codes is not None and codes.dtype == np.int8:
        depthwise = is_conv and codes.shape[1] == 1 and attributes(node).get("group", 1) == len(codes) > 1
        kind = "depthwise" if depthwise else "conv" if is_conv else "dense"
        kernels = [k for k in target.kernels if kind in k.layers and k.activations != "float"]
        limit = max((kernel.weight_limit for kernel in kernels), default=0)
        if max(int(codes.max()), -int(codes.min())) > limit:
            yield f"{kind} weights stay within ±{limit}"
    floating = model.weights.get(optional_input(x, 2), np.uint8(0)).dtype.kind not in "iu"
    if optional_input(node, 2) and not floating and (bias is None) == (target.graph.bias == "int32"):
        yield f"the bias is {target.graph.bias}"
    if target.graph.quantize != "inputs" and is_conv and not _is_quantized(model, node.output[0]):
        yield "an integer convolution's output is quantized"


def _dequantizer(model: Model, tensor: str) -> NodeProto | None:
    node = model.producer.get(tensor)
    return node if op(node) == "DequantizeLinear" else None


def _is_quantized(model: Model, tensor: str) -> bool:
    node = model.sole_reader(tensor)
    through_clamp = node and op(node) in ("Relu", "Clip") and _is_quantized(model, node.output[0])
    return op(node) == "QuantizeLinear" or bool(through_clamp)
