"""A model that draws random numbers never gives the same output twice, so it is measured through a steady twin.

In the twin, each random operator reads a fixed table. Where a random value is then rounded to a whole number, as a
voice's durations are, the twin takes that number as an input, and gives the unrounded value as an output. So a
quantized model is compared with the float one under the same draw, and that value is held to the goal like any other.
"""

import zlib
from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxmpq.graph.builder import Builder, ints
from onnxmpq.graph.model import Model, attributes, copied, op, reads

RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
ROUNDINGS = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}
TABLE = 2**18 - 5  # a prime, so that no axis repeats it exactly


def chancy_nodes(model: Model) -> Iterator[NodeProto]:
    """The random operators, and the first roundings of what they draw. Their names identify them in every version."""
    drawn: set[str] = set()
    for node in model.nodes:
        follows = not drawn.isdisjoint(reads(node))
        if op(node) in RANDOM or (follows and op(node) in ROUNDINGS):
            yield node
        if op(node) in RANDOM or (follows and op(node) not in (*ROUNDINGS, "Shape")):
            drawn.update(node.output)


def held(node: NodeProto) -> str:
    return f"{node.name}/held"


def unrounded(node: NodeProto) -> str:
    return f"{node.name}/unrounded"


def steadied(model: Model, hold: bool = True) -> Model:
    """The twin; `model` itself if it leaves nothing to chance. Without `hold`, the twin does its own rounding."""
    if not (chancy := {node.name for node in chancy_nodes(model)}):
        return model
    shell = copied(model.shell)
    graph = Builder(Model(shell, model.nodes, model.weights))
    for node in model.nodes:
        graph.scope = node.name
        if node.name not in chancy:
            graph.nodes.append(node)
        elif op(node) in RANDOM:
            _from_table(graph, node)
        else:
            graph.cast(node.input[0], np.float32, unrounded(node))
            shell.graph.output.append(helper.make_tensor_value_info(unrounded(node), TensorProto.FLOAT, None))
            if hold:
                shell.graph.input.append(helper.make_tensor_value_info(held(node), TensorProto.FLOAT, None))
                graph.op("Identity", held(node), output=node.output[0])
            else:
                graph.nodes.append(node)
    return graph.finish()


def _from_table(graph: Builder, node: NodeProto) -> None:
    given, rng = attributes(node), np.random.default_rng(zlib.crc32(node.name.encode()))
    if "Normal" in op(node):
        table = rng.normal(given.get("mean", 0), given.get("scale", 1), TABLE)
    else:
        table = rng.uniform(given.get("low", 0), given.get("high", 1), TABLE)
    shape = graph.op("Shape", node.input[0]) if node.input else graph.constant(ints(*given["shape"]))
    places = graph.op("Range", np.int64(0), graph.op("ReduceProd", shape, keepdims=0), np.int64(1))
    dtype = helper.tensor_dtype_to_np_dtype(given.get("dtype", TensorProto.FLOAT))
    values = graph.op("Gather", table.astype(dtype), graph.op("Mod", places, np.int64(TABLE)))
    graph.op("Reshape", values, shape, output=node.output[0])
