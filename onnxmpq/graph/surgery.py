"""Cut a part out of a model.

onnx-graphsurgeon finds the live nodes. It sees only their wiring, because a round trip through it drops metadata
and cannot carry sub-byte or external weights.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import onnx_graphsurgeon as gs
from onnx import ValueInfoProto, helper

from onnxmpq.graph.model import Model, copied, onnx_type, reads


def cut(model: Model, outputs: Iterable[str], given: Mapping[str, Any] | None = None) -> Model:
    """The part of `model` that computes `outputs`. Tensors in `given` (name → dtype) become inputs if it reads them."""
    outputs, given = list(dict.fromkeys(outputs)), given or {}
    tensor = cache(gs.Variable)
    wiring = []
    for index, node in enumerate(model.nodes):
        written = [tensor(name) for name in node.output if name and name not in given]
        wiring.append(gs.Node(node.op_type, str(index), inputs=[tensor(name) for name in reads(node)], outputs=written))
    live = gs.Graph(wiring, outputs=[tensor(name) for name in outputs]).cleanup().nodes
    nodes = [model.nodes[int(node.name)] for node in live]

    shell = copied(model.shell)
    if outputs != model.outputs:
        del shell.graph.output[:]
        shell.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    read = {*outputs, *(name for node in nodes for name in reads(node))}
    new = read - {*model.inputs, *(name for node in nodes for name in node.output)}
    added = (helper.make_tensor_value_info(x, onnx_type(dtype), None) for x, dtype in given.items() if x in new)
    shell.graph.input.extend(added)
    weights = {name: array for name, array in model.weights.items() if name in read and name not in given}
    return Model(shell, nodes, weights)


def pruned(model: Model) -> Model:
    return cut(model, model.outputs)


def downstream(model: Model, sources: Iterable[str]) -> set[str]:
    """`sources`, and every tensor computed from one of them."""
    found = set(sources)
    for node in model.nodes:
        if not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
    return found
