"""What a gradient rule is given: the node, its output's gradient, and a graph to write into."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from onnxmpq.errors import Declined
from onnxmpq.formats import Array
from onnxmpq.graph.builder import Builder, Operand, ints
from onnxmpq.graph.model import Seen, attributes, op, optional_input


class Tape:
    def __init__(self, graph: Builder, seen: Mapping[str, Seen], node: NodeProto, grads: Sequence[str | None]) -> None:
        self.graph, self.seen, self.node = graph, seen, node
        self.kind, self.attributes = op(node), attributes(node)
        self.inputs, self.x, self.y = node.input, node.input[0], node.output[0]
        self.grads = grads
        self.g = grads[0] or ""
        self.sized = False
        self.op, self.reduce = graph.op, graph.reduce

    def shape(self, tensor: str) -> tuple[int, ...]:
        """As traced. Sizes may differ in another run, so rules rely on ranks, channels and broadcasting alone."""
        return self.seen[tensor].shape

    def rank(self, tensor: str) -> int:
        return len(self.shape(tensor))

    def depends_on_sizes(self) -> None:
        """For a rule that does rely on traced sizes: the backward graph then serves inputs of those sizes alone."""
        self.sized = True

    def constant(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """A setting that is a constant input, or in older opsets an attribute."""
        if not (name := optional_input(self.node, index)):
            return self.attributes.get(attribute, default)
        if name not in self.graph.model.weights:
            raise Declined(f"its input {index} is not constant")
        return self.graph.model.weights[name]

    def mul(self, *factors: Operand | float) -> str:
        return self._chain("Mul", factors)

    def add(self, *terms: Operand | float) -> str:
        return self._chain("Add", terms)

    def sub(self, a: Operand | float, b: Operand | float) -> str:
        return self._chain("Sub", (a, b))

    def div(self, a: Operand | float, b: Operand | float) -> str:
        return self._chain("Div", (a, b))

    def test(self, comparison: str, a: Operand | float, b: Operand | float) -> str:
        """1 where the comparison holds and 0 elsewhere."""
        return self.graph.cast(self._chain(comparison, (a, b)), np.float32)

    def filled(self, like: str, value: float) -> str:
        return self.op("Expand", np.float32(value), self.op("Shape", like))

    def reshaped(self, g: str, like: str) -> str:
        return self.op("Reshape", g, self.op("Shape", like), allowzero=1)

    def positions(self, like: str) -> str:
        """Each value's index in the flattened tensor."""
        return self.reshaped(self.op("Range", np.int64(0), self.op("Size", like), np.int64(1)), like)

    def scattered(self, g: str, positions: str, like: str) -> str:
        """Zeros in the shape of `like`, with each value of g added at its flat position."""
        flat = [self.op("Reshape", x, ints(-1)) for x in (self.filled(like, 0), positions, g)]
        return self.reshaped(self.op("ScatterElements", *flat, reduction="add"), like)

    def unbroadcast(self, g: str, like: str, shape: Sequence[int] | None = None) -> str:
        """Sum g, which has the output's shape, over the axes along which `like` was broadcast."""
        want, have = self.shape(like), shape or self.shape(self.y)
        lead = len(have) - len(want)
        if axes := [lead + axis for axis, size in enumerate(want) if size == 1 != have[lead + axis]]:
            g = self.reduce("ReduceSum", g, axes)
        return self.reduce("ReduceSum", g, range(lead), keepdims=0) if lead else g

    def _chain(self, kind: str, operands: Sequence[Operand | float]) -> str:
        first, *rest = (np.float32(x) if isinstance(x, int | float) else x for x in operands)
        for operand in rest:
            first = self.op(kind, first, operand)
        return str(first)


# Returns the gradient of the node's input at this index.
Rule = Callable[[Tape, int], str]


def per_channel(values: Array, rank: int) -> Array:
    return values.reshape((-1,) + (1,) * (rank - 2)).astype(np.float32)
