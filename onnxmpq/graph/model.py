"""A model as plain values: an interface, a list of nodes, and weights as arrays."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from onnxmpq.formats import Array

# Shape inference and version conversion read the values of small tensors, such as a Reshape's target.
SMALL_TENSOR = 128


@dataclass(frozen=True, eq=False)
class Model:
    """Passes return new models that share the nodes and arrays which they left alone. Nothing is edited in place."""

    shell: ModelProto  # inputs with any defaults, outputs, opsets and metadata; no nodes and no weights
    nodes: Sequence[NodeProto]  # in running order
    weights: Mapping[str, Array]

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.declared_inputs]

    @property
    def declared_inputs(self) -> list[ValueInfoProto]:
        """Those that every feed must hold."""
        optional = set(self.optional_inputs)
        return [value for value in self.shell.graph.input if value.name not in optional]

    @property
    def optional_inputs(self) -> list[str]:
        """Those that have a default. Every run here takes that."""
        return [tensor.name for tensor in self.shell.graph.initializer]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.shell.graph.output]

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.shell.opset_import if not entry.domain), 0)

    @cached_property
    def producer(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def readers(self) -> dict[str, list[NodeProto]]:
        """The nodes that read each tensor, directly or from inside a subgraph."""
        found = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                found[name].append(node)
        return found

    @cached_property
    def names(self) -> set[str]:
        """Every name in use, for nodes and tensors alike."""
        inner = {value.name for node in walk(self.nodes) for graph in subgraphs(node) for value in graph.input}
        used = {name for node in walk(self.nodes) for name in (node.name, *node.input, *node.output)}
        return {*self.inputs, *self.optional_inputs, *self.weights, *inner, *used}

    def sole_reader(self, tensor: str) -> NodeProto | None:
        readers = self.readers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def rebuilt(self, nodes: Sequence[NodeProto], weights: Mapping[str, Array]) -> "Model":
        """The same interface over `nodes`, with `weights` added and the unread ones dropped."""
        known = {**self.weights, **weights}
        needed = [*(name for node in nodes for name in reads(node)), *self.outputs]
        return Model(self.shell, nodes, {name: known[name] for name in needed if name in known})

    def skeleton(self) -> ModelProto:
        """The whole graph, with large weights as external references that hold no data."""
        proto = copied(self.shell)
        proto.graph.node.extend(self.nodes)
        for name, array in self.weights.items():
            write = numpy_helper.from_array if is_small(array) else partial(external_tensor, location="in-memory")
            proto.graph.initializer.append(write(array, name))
        return proto


@dataclass(frozen=True)
class Seen:
    """A tensor, as one real run showed it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def is_small(array: Array) -> bool:
    return array.size <= SMALL_TENSOR or array.dtype.kind in "OSU"


def external_tensor(array: Array, name: str, **place: object) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=onnx_type(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()],
    )


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def copied(shell: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(shell)
    return copy


def op(node: NodeProto | None) -> str:
    """The operator's name, with its domain unless it is a standard one."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def optional_input(node: NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def rewired(node: NodeProto, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    if inputs is not None:
        copy.input[:] = list(inputs)
    if outputs is not None:
        copy.output[:] = list(outputs)
    return copy


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [entry.g for entry in node.attribute if entry.type == onnx.AttributeProto.GRAPH]


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and all those nested in them."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = {value.name for value in graph.input} | {name for inner in graph.node for name in inner.output}
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in local]
    return [name for name in dict.fromkeys(names) if name]
