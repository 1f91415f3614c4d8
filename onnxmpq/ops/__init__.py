"""One rule for each operator that holds weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen, op, walk
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.work import Workload, node_work, other_work
from onnxmpq.memory import shed
from onnxmpq.ops.embedding import Embedding
from onnxmpq.ops.products import Conv, ConvTranspose, Dense
from onnxmpq.ops.rule import Recurrent, Rule

RULES: dict[str, Rule] = {
    "Conv": Conv(),
    "ConvTranspose": ConvTranspose(),
    "Gather": Embedding(),
    **dict.fromkeys(("Gemm", "MatMul"), Dense()),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Recurrent()),
}


def find_layers(model: Model) -> list[Layer]:
    """The layers of a model whose constants are folded, in running order."""
    layers: dict[str, Layer] = {}
    stored_only: set[str] = set()
    alike: dict[tuple[object, ...], list[Layer]] = defaultdict(list)
    for layer in (layer for node in model.nodes for layer in _matches(model, node)):
        if layer.is_stored:
            if layer.weight in stored_only:
                continue
            stored_only.add(layer.weight)
        name = f"{layer.name}:{layer.weight}" if layer.name in layers else layer.name
        matrix = layer.matrix
        twins = alike[matrix.shape, matrix.dtype, matrix[0].tobytes()]
        first = next((twin for twin in twins if np.array_equal(twin.matrix, matrix)), None)
        layers[name] = replace(layer, name=name, store=first.store if first else name)
        twins.append(layers[name])
        shed(matrix.nbytes)
    return list(layers.values())


def _matches(model: Model, outer: NodeProto) -> Iterator[Layer]:
    """Inside a subgraph, or in another type than float32, weights are only stored."""
    for node in (node for node in walk([outer]) if op(node) in RULES):
        for index, axis in RULES[op(node)].weights(model, node).items():
            array = model.weights.get(node.input[index])
            if array is not None and array.dtype.kind == "f" and array.ndim >= 2 and array.size:
                layer = Layer(node.name, node, "other", node.input[index], array, axis % array.ndim)
                yield RULES[op(node)].match(model, layer) if node is outer and array.dtype == np.float32 else layer


def workload(model: Model, steps: Sequence[Step], seen: Mapping[str, Seen]) -> Workload:
    work = {step.name: node_work(model, step.node, seen) for step in steps}
    work |= {x.name: RULES[op(x.node)].work(x.layer, work[x.name], seen) for x in steps if x.layer}
    return Workload(work, other_work(model, steps, seen), seen)
