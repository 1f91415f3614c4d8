"""From opset 21, onnxruntime carries an int8 pair across these operators, and then refuses the pair that it added."""

import numpy as np

from onnxmpq.graph.builder import Builder
from onnxmpq.graph.model import Model, op, optional_input, rewired

_CROSSED = {"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_DROPPED = {"Identity", "Dropout"}


def with_signed_pairs_carried(model: Model) -> Model:
    """So the pair is written here, and it has none to add. The values are on that grid already, and do not change."""
    graph, grids = Builder(model), {}
    for node in model.nodes if model.opset >= 21 else ():
        x, y, zero = optional_input(node, 0), node.output[0], model.weights.get(optional_input(node, 2), np.zeros(0))
        if op(node) == "DequantizeLinear" and zero.dtype == np.int8 and zero.size == 1 and x not in model.weights:
            grids[y] = node.input[1:]
        elif x in grids and op(node) in _CROSSED | _DROPPED:
            grids[y] = grids[x]
        if y in grids and op(node) in _CROSSED and op(model.sole_reader(y)) != "QuantizeLinear":
            graph.scope = node.name
            graph.nodes.append(rewired(node, outputs=[moved := graph.fresh("moved"), *node.output[1:]]))
            graph.op("DequantizeLinear", graph.op("QuantizeLinear", moved, *grids[y]), *grids[y], output=y)
        else:
            graph.nodes.append(node)
    return graph.finish() if len(graph.nodes) > len(model.nodes) else model
