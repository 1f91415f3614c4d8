"""onnxruntime copies a model's constants, but reads its inputs where they lie. So a large model is fed its weights."""

import numpy as np
from onnx import helper

from onnxmpq import memory
from onnxmpq.formats import Feed
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.model import Model, copied, onnx_type, op

MAX_COPIED_BYTES, MIN_BORROWED_BYTES = 300_000_000, 100_000


def is_too_large_to_copy(model: Model) -> bool:
    """Tables do not count: onnxruntime repacks the weights that it multiplies by, and maps those that it looks up."""
    multiplied = (x for name, x in model.weights.items() if any(op(node) != "Gather" for node in model.readers[name]))
    return sum(array.nbytes for array in multiplied) > MAX_COPIED_BYTES


def with_weights_as_inputs(model: Model) -> tuple[Model, Feed]:
    graph, feed = Builder(model), {}
    for name, array in model.weights.items():
        if array.nbytes < MIN_BORROWED_BYTES or array.dtype.kind not in "fiu" or name in model.outputs:
            continue
        if array.ndim == 2 and np.isfortran(array):  # onnxruntime fuses the Transpose into the product that reads it
            feed[given := graph.fresh("transposed")] = array.T
            graph.op("Transpose", given, perm=[1, 0], output=name)
        else:
            feed[name] = memory.spilled(np.ascontiguousarray(array))
    shell, gone = copied(model.shell), {*feed, *(node.output[0] for node in graph.nodes)}
    shell.graph.input.extend(helper.make_tensor_value_info(k, onnx_type(x.dtype), x.shape) for k, x in feed.items())
    weights = {name: array for name, array in model.weights.items() if name not in gone}
    return Model(shell, [*graph.nodes, *model.nodes], weights), feed
