"""Steps: the pieces of a graph that each run either on integers or on floats.

A step is a layer, or an operator without weights that stands between layers. Those matter because every return to
float costs a conversion.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, attributes, op

# These only move or pick values, so their output keeps the scale of their input.
MOVERS = {"Identity", "MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Resize", "Slice"}


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    node: NodeProto
    layer: Layer | None
    inputs: tuple[str, ...]  # what it reads as integers
    output: str  # what it writes as integers; empty if it writes floats
    tensors: tuple[str, ...]  # all that it computes, with its bias and any Relu or Clip after it

    @property
    def keeps_scale(self) -> bool:
        return op(self.node) in MOVERS


def find_steps(model: Model, layers: Collection[Layer], quantize: str, integer_ops: Collection[str]) -> list[Step]:
    """Every layer, and each operator of `integer_ops` that can join them on integers. In running order.

    Where only `quantize` = "inputs" are quantized, that operator is the residual Add, whose skip branch is an input
    of the convolution that it is fused with.
    """
    at_node = {layer.node.name: layer for layer in layers if not layer.is_stored}
    convolved = {layer.output for layer in layers if layer.kind == "conv"}
    steps: list[Step] = []
    integer: set[str] = set()
    for node in model.nodes:
        inputs: tuple[str, ...]
        if layer := at_node.get(node.name):
            inputs = () if layer.looks_up else (layer.input,)
            writes = {"inputs": False, "conv-outputs": layer.convolves, "outputs": layer.multiplies}[quantize]
        elif op(node) not in integer_ops or node.output[1:] or attributes(node).get("mode", "nearest") != "nearest":
            continue
        elif quantize == "inputs":
            fused = [name for name in node.input if name in convolved and model.sole_reader(name)]
            inputs, writes = tuple(name for name in node.input if name not in fused[:1]), False
            if op(node) != "Add" or len(inputs) != 1 or inputs[0] in model.weights:
                continue
        else:
            inputs, writes = tuple(dict.fromkeys(node.input[:1] if op(node) in MOVERS else node.input)), True
            if not integer.issuperset(inputs):
                continue
        last = layer.output if layer else node.output[0]
        clamped = last if op(node) in MOVERS else _after_clamp(model, last)
        output, tensors = clamped if writes else "", (node.output[0], last, clamped)
        steps.append(Step(layer.name if layer else node.name, node, layer, inputs, output, tensors))
        integer.add(output)
    others = [layer for layer in layers if layer.is_stored]
    return steps + [Step(layer.name, layer.node, layer, (), "", tuple(layer.node.output)) for layer in others]


def integer_tensors(steps: Collection[Step]) -> list[str]:
    """The tensors that are quantized when all of `steps` run on integers."""
    return list(dict.fromkeys(name for step in steps for name in (*step.inputs, step.output) if name))


def _after_clamp(model: Model, tensor: str) -> str:
    after = model.sole_reader(tensor)
    if after is None or op(after) not in ("Relu", "Clip"):
        return tensor
    low, high = ([model.weights.get(name, np.nan) if name else 0 for name in after.input[1:]] + [0, 0])[:2]
    return after.output[0] if low <= 0 <= high else tensor  # a quantized range always holds zero
