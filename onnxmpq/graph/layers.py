"""Find the layers: the nodes whose weights can be quantized."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import Array, LayerKind
from onnxmpq.graph.model import Model, attributes, op, optional_input, subgraphs, walk
from onnxmpq.memory import shed

# A smaller constant under a Gather is a look-up table of anchors or offsets, not something learned.
MIN_TABLE_ROW, MIN_TABLE_SIZE = 8, 512

# The inputs that hold weights, each with the axis of its output channels.
_WEIGHT_INPUTS = {
    "Conv": {1: 0},
    "ConvTranspose": {1: 1},
    "Gemm": {1: -1},
    "MatMul": {1: -1, 0: -2},
    "Gather": {0: 0},
    **{recurrent: {1: 1, 2: 1} for recurrent in ("LSTM", "GRU", "RNN")},
}


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: NodeProto
    kind: LayerKind
    weight: str
    array: Array
    axis: int  # of the weight's output channels
    input: str = ""  # an embedding's indices; empty if the layer is only known by its weight
    output: str = ""  # after the bias, which for a MatMul is an Add of its own
    bias: str = ""
    store: str = ""  # layers with equal weights share one stored copy, named after the first of them

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def rows(self) -> int:
        return self.array.shape[self.axis]

    @property
    def columns(self) -> int:
        """The weights behind each output channel."""
        return self.array.size // self.rows

    @property
    def channel_axis(self) -> int:
        """Of the layer's input and output."""
        return -1 if self.kind == "dense" else 1

    @property
    def groups(self) -> int:
        return attributes(self.node).get("group", 1) if self.kind in ("conv", "depthwise") else 1

    @property
    def matrix(self) -> Array:
        """The weights with one row per output channel."""
        return np.moveaxis(self.array, self.axis, 0).reshape(self.rows, -1)

    @cached_property
    def reach(self) -> float:
        """The largest magnitude of a weight; NaN or infinite if one is."""
        shed(self.array.nbytes)
        return float(np.abs([self.array.min(), self.array.max()]).max())

    def laid_out(self, matrix: Array) -> Array:
        """The inverse of `matrix`."""
        return np.moveaxis(matrix.reshape(np.moveaxis(self.array, self.axis, 0).shape), 0, self.axis)

    def along_rows(self) -> tuple[int, ...]:
        """The shape in which one value per output channel broadcasts over the weights."""
        return (self.rows,) + (1,) * (self.array.ndim - self.axis - 1)


def find_layers(model: Model) -> list[Layer]:
    """The layers of a model whose constants are folded, in running order."""
    layers: dict[str, Layer] = {}
    stored_only: set[str] = set()
    alike: dict[tuple[object, ...], list[Layer]] = defaultdict(list)
    for layer in (layer for node in model.nodes for layer in _layers_of(model, node)):
        if layer.kind == "other":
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


def by_store(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    stores = defaultdict(list)
    for layer in layers:
        stores[layer.store].append(layer)
    return dict(stores)


def _layers_of(model: Model, outer: NodeProto) -> Iterator[Layer]:
    for node in walk([outer]):
        for index, axis in _WEIGHT_INPUTS.get(op(node), {}).items():
            array = model.weights.get(node.input[index])
            if array is None or array.dtype.kind != "f" or array.ndim < 2 or not array.size:
                continue
            if op(node) == "Gather" and not _is_table(node, array):
                continue
            if op(node) == "Gemm" and attributes(node).get("transB"):
                axis = 0
            layer = Layer(node.name, node, "other", node.input[index], array, axis % array.ndim)
            yield layer if subgraphs(outer) or array.dtype != np.float32 else _classified(model, layer, index)


def _is_table(node: NodeProto, array: Array) -> bool:
    large = array.ndim == 2 and array.shape[1] >= MIN_TABLE_ROW and array.size >= MIN_TABLE_SIZE
    return large and attributes(node).get("axis", 0) == 0 and bool(np.abs([array.min(), array.max()]).max() < 1e4)


def _classified(model: Model, layer: Layer, index: int) -> Layer:
    node, bias = layer.node, optional_input(layer.node, 2)
    if layer.op == "Gather":
        return replace(layer, kind="embedding", input=node.input[1], output=node.output[0])
    if node.input[0] in model.weights or (bias and bias not in model.weights):
        return layer
    known = replace(layer, input=node.input[0], output=node.output[0], bias=bias)
    if layer.op == "ConvTranspose":
        return known
    if layer.op == "Conv":
        depthwise = layer.array.shape[1] == 1 and attributes(node).get("group", 1) == layer.rows > 1
        return replace(known, kind="depthwise" if depthwise else "conv")
    if layer.op not in ("Gemm", "MatMul") or index != 1 or layer.array.ndim != 2:
        return layer
    if layer.op == "MatMul" and (add := model.sole_reader(known.output)) and op(add) == "Add":
        for name in add.input:
            if name in model.weights and model.weights[name].shape == (layer.rows,):
                known = replace(known, output=add.output[0], bias=name)
    return replace(known, kind="dense")
