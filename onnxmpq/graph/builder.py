"""Write new nodes beside a model's own, under names that cannot clash."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from onnxmpq.formats import Array
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, copied, is_small, onnx_type, rewired
from onnxmpq.memory import spilled

Operand = str | Array | np.generic


class Builder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Array] = {}
        self.scope = ""  # leads the names of new nodes and tensors
        self._declared: list[ValueInfoProto] = []
        self._taken = set(model.names)
        self._uses: Counter[str] = Counter()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def fresh(self, hint: str) -> str:
        name = stem = f"{self.scope}/{hint}"
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name

    def constant(self, value: Array | np.generic, hint: str = "constant") -> str:
        """Add a weight. Equal small ones are stored once."""
        array = np.asarray(value)
        key = (str(array.dtype), array.shape, array.tobytes()) if is_small(array) else None
        if key in self._constants:
            return self._constants[key]
        name = self.fresh(hint)
        self.weights[name] = spilled(array)
        if key:
            self._constants[key] = name
        return name

    def op(self, kind: str, /, *inputs: Operand, output: str = "", name: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        output = output or self.fresh(kind)
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [output], name or self.fresh(f"{kind}_op"), **attributes))
        return output

    def layer(self, layer: Layer, x: str, weight: str, bias: str, output: str) -> str:
        """The layer's own operator, on other operands."""
        if layer.op == "MatMul" and bias:
            return self.op("Add", self.op("MatMul", x, weight, name=layer.name), bias, output=output)
        self.nodes.append(rewired(layer.node, filter(None, [x, weight, bias]), [output]))
        return output

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        """Along the first axis."""
        parts = [self.fresh("part") for _ in sizes]
        self.nodes.append(helper.make_node("Split", [x, self.constant(ints(*sizes))], parts, self.fresh("Split_op")))
        return parts

    def cast(self, x: Operand, dtype: Any, output: str = "") -> str:
        return self.op("Cast", x, to=onnx_type(dtype), output=output)

    def reduce(self, kind: str, x: str, axes: Sequence[int], keepdims: int = 1) -> str:
        """A reduction, with its axes where the model's opset wants them."""
        if kind == "ReduceSum" or self.model.opset >= 18:
            return self.op(kind, x, ints(*axes), keepdims=keepdims)
        return self.op(kind, x, axes=list(axes), keepdims=keepdims)

    def declare(self, tensor: str, dtype: Any, shape: Sequence[int]) -> str:
        """State a shape that inference cannot find."""
        self._declared.append(helper.make_tensor_value_info(tensor, onnx_type(dtype), shape))
        return tensor

    def finish(self) -> Model:
        shell = copied(self.model.shell)
        shell.graph.value_info.extend(self._declared)
        return replace(self.model.rebuilt(self.nodes, self.weights), shell=shell)


def is_built(node: NodeProto) -> bool:
    """Whether a `Builder` wrote and named it, and not the model's author."""
    return bool(re.search(rf"/{re.escape(node.op_type)}_op(_\d+)?$", node.name))


def ints(*values: int) -> Array:
    return np.array(values, np.int64)
