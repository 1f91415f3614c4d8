"""Where onnxruntime's optimiser would run a layer on another kernel than the one that its format means."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import Format
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, op
from onnxmpq.graph.steps import MOVERS

# onnxruntime carries a Q/DQ pair across these, to whatever stands beyond them.
_SEEN_THROUGH = {*MOVERS, "Relu", "Clip"}


@dataclass(frozen=True)
class Fusions:
    model: Model
    paired: Collection[str]  # the tensors that get a Q/DQ pair
    written: Collection[str]  # those of them that all their readers get through it
    integer: Collection[str]  # the first output of each node that reads its inputs through pairs

    def follows_pair(self, tensor: str) -> bool:
        node = self.model.producer.get(tensor)
        return tensor in self.written or bool(node and op(node) in _SEEN_THROUGH and self.follows_pair(node.input[0]))

    def precedes_pair(self, tensor: str) -> bool:
        node = self.model.sole_reader(tensor)
        return tensor in self.paired or bool(node and op(node) in _SEEN_THROUGH and self.precedes_pair(node.output[0]))

    def slows(self, node: NodeProto) -> bool:
        """Whether it would get the channels-first integer kernel, which is ten times slower than the float one.

        Rounding keeps the order of values, so a pool gives the same on either side of a pair.
        """
        if op(node) != "MaxPool":
            return False
        x = node.input[0]
        return (self.follows_pair(x) or self.precedes_pair(node.output[0])) and x not in self._channels_last

    @cached_property
    def _channels_last(self) -> set[str]:
        """What integer convolutions write, and what is computed on integers from that alone."""
        found: set[str] = set()
        for node in self.model.nodes:
            inputs = node.input[:1] if op(node) in _SEEN_THROUGH else node.input
            keeps = op(node) in _SEEN_THROUGH or node.output[0] in self.integer
            if keeps and (op(node) == "Conv" or found.issuperset(inputs)):
                found.add(node.output[0])
        return found

    def spoilt_by_input(self, layer: Layer) -> bool:
        """Whether blocked weights would miss their kernel, and be converted at every call, for what comes before."""
        node = self.model.producer.get(layer.input)
        while node and op(node) == "Identity":
            node = self.model.producer.get(node.input[0])
        return self.follows_pair(layer.input) or bool(node and (op(node) == "Transpose" or self._scales(node)))

    def spoilt_by_readers(self, layer: Layer, format_: Format) -> bool:
        """The same of any dense layer, for what comes after.

        A float fusion may take a MatMul first. And a clamp or a pair either joins the kernel, or rules it out.
        """
        is_matmul = layer.op == "MatMul" or bool(format_.block)
        if layer.kind != "dense" or not (format_.is_static or format_.block):
            return False
        if layer.output in self.written or (is_matmul and layer.bias):  # a pair or a Sum stands between already
            return False
        readers = self._readers(layer.output)
        if len(readers) == 1 and isinstance(after := readers[0], NodeProto):
            if op(after) == "Relu":
                return bool(format_.block) or self._readers(after.output[0]) != ["pair"]
            if op(after) == "Clip" or (is_matmul and (op(after) == "Add" or self._scales(after))):
                return True
        if format_.block:
            return "pair" in readers or self.precedes_pair(layer.output)
        return "pair" in readers and len(readers) > 1

    def _readers(self, tensor: str) -> list[NodeProto | str]:
        """Once Identity nodes are dropped: each a node, a "pair" or the graph's "output"."""
        found: list[NodeProto | str] = ["output"] if tensor in self.model.outputs else []
        found += ["pair"] * (tensor in self.paired)
        for node in self.model.readers[tensor]:
            if node.output[0] not in self.integer:
                found += self._readers(node.output[0]) if op(node) == "Identity" else [node]
        return found

    def _scales(self, node: NodeProto) -> bool:
        return op(node) in ("Mul", "Div") and any(np.size(self.model.weights.get(x, ())) == 1 for x in node.input)
