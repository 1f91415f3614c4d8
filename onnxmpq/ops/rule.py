"""What a rule says of its operator. By default the weights are stored narrow, and the node stays as it is."""

import math
from collections.abc import Mapping

from onnx import NodeProto

from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen
from onnxmpq.hardware.work import Work
from onnxmpq.quant.emit import LayerWriter


class Rule(LayerWriter):
    def weights(self, model: Model, node: NodeProto) -> Mapping[int, int]:
        """The inputs that may hold weights, each with the axis of its output channels."""
        return {1: 1}

    def match(self, model: Model, layer: Layer) -> Layer:
        """`layer`, with its input, output and bias if they are known, and with a kind and traits if `emit` takes it."""
        return layer

    def positions(self, layer: Layer, node: Work, seen: Mapping[str, Seen]) -> int:
        """How often each weight is used in the run that `seen` shows."""
        return max(node.writes // layer.rows, 1)

    def work(self, layer: Layer, node: Work, seen: Mapping[str, Seen]) -> Work:
        """From that of its `node`, which counts no weights."""
        product = layer.rows, layer.columns, self.positions(layer, node, seen)
        return Work(layer.kind, node.reads, node.writes, layer.array.size, *product)


class Recurrent(Rule):
    def weights(self, model: Model, node: NodeProto) -> Mapping[int, int]:
        return {1: 1, 2: 1}

    def positions(self, layer: Layer, node: Work, seen: Mapping[str, Seen]) -> int:
        x = seen.get(layer.node.input[0])
        return math.prod(x.shape[:2]) if x else super().positions(layer, node, seen)
