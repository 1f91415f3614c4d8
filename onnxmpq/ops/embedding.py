"""A table from which a Gather picks rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from onnxmpq.graph.builder import ints
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen, attributes
from onnxmpq.hardware.work import Work
from onnxmpq.ops.rule import Rule
from onnxmpq.quant.emit import Emitter

# A smaller constant under a Gather is a look-up table of anchors or offsets, not something learned.
MIN_TABLE_ROW, MIN_TABLE_SIZE = 8, 512


class Embedding(Rule):
    def weights(self, model: Model, node: NodeProto) -> Mapping[int, int]:
        table = model.weights.get(node.input[0], np.zeros(0))
        large = table.ndim == 2 and table.shape[1] >= MIN_TABLE_ROW and table.size >= MIN_TABLE_SIZE
        learned = large and table.dtype.kind == "f" and np.abs([table.min(), table.max()]).max() < 1e4
        return {0: 0} if learned and attributes(node).get("axis", 0) == 0 else {}

    def match(self, model: Model, layer: Layer) -> Layer:
        return replace(layer, kind="embedding", looks_up=True, input=layer.node.input[1], output=layer.node.output[0])

    def work(self, layer: Layer, node: Work, seen: Mapping[str, Seen]) -> Work:
        return Work(layer.kind, 0, node.writes, node.writes) if layer.looks_up else super().work(layer, node, seen)

    def emit(self, out: Emitter, layer: Layer, output: str) -> None:
        """Gathers the integers first: a DequantizeLinear on the table would convert all of it at every call."""
        graph, encoding = out.graph, out.encoding(layer)
        table = out.weights.codes(layer, encoding) if encoding else out.weights.original(layer)
        rows = graph.op("Gather", table, layer.input, name=layer.name, output="" if encoding else output)
        if encoding:
            scales = graph.op("Gather", graph.op("Reshape", out.weights.scales(encoding), ints(-1, 1)), layer.input)
            graph.op("Mul", graph.cast(rows, np.float32), scales, output=output)
