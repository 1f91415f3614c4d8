"""Write a `Model` as an ONNX file."""

import itertools
import string
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnxmpq import memory
from onnxmpq.graph.model import Model, copied, external_tensor, is_small, rewired, subgraphs, walk
from onnxmpq.graph.scopes import sink_constants

MAX_INLINE_BYTES = 1_900_000_000  # protobuf stops at 2 GiB


def save(model: Model, path: Path, external: bool = False) -> int:
    """Returns the bytes written. The weights go to `<path>.data` if `external`, or if too large for one file."""
    external |= sum(array.nbytes for array in model.weights.values()) > MAX_INLINE_BYTES
    proto, data = copied(model.shell), path.with_name(f"{path.name}.data")
    proto.graph.node.extend(model.nodes)
    homes = sink_constants(proto.graph, model.weights)
    with data.open("wb") if external else nullcontext() as file:
        for name, array in model.weights.items():
            if file is None or is_small(array):
                tensor = numpy_helper.from_array(array, name)
                memory.shed(array.nbytes)
            else:
                packed = array.dtype.kind == "V"  # a type that numpy lacks, such as int4
                raw = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8) if packed else array.ravel()
                place = {"location": data.name, "offset": memory.append(file, raw)[0], "length": raw.nbytes}
                tensor = external_tensor(array, name, **place)
            for graph in homes[name]:
                graph.initializer.append(tensor)
    return path.write_bytes(proto.SerializeToString()) + (data.stat().st_size if external else 0)


def with_short_names(model: Model, named_nodes: Collection[str]) -> Model:
    """The same graph in fewer bytes: inner tensors get names of a letter or two, and most nodes none."""
    bodies = [graph for node in walk(model.nodes) for graph in subgraphs(node)]
    given = "", *model.inputs, *model.optional_inputs
    fixed = {*given, *model.outputs}
    fixed |= {value.name for graph in bodies for value in (*graph.input, *graph.output)}
    fixed |= {name for graph in bodies for node in graph.node for name in (*node.input, *node.output)}
    words = ("".join(word) for n in itertools.count(1) for word in itertools.product(string.ascii_letters, repeat=n))
    free = (word for word in words if word not in fixed)
    short = {name: name if name in fixed else next(free) for name in (*given, *model.weights, *model.producer)}
    nodes = [rewired(node, [short[x] for x in node.input], [short[y] for y in node.output]) for node in model.nodes]
    for node in nodes:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        if node.name not in named_nodes:
            node.ClearField("name")
    shell = copied(model.shell)
    del shell.graph.value_info[:]
    declared = (value for value in model.shell.graph.value_info if value.name in short)
    shell.graph.value_info.extend(onnx.ValueInfoProto(name=short[value.name], type=value.type) for value in declared)
    return Model(shell, nodes, {short[name]: array for name, array in model.weights.items()})
