"""A layer: a node whose weights can be quantized. The rules in `ops` find them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto

from onnxmpq.formats import Array, LayerKind
from onnxmpq.graph.model import attributes
from onnxmpq.memory import shed


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: NodeProto
    kind: LayerKind  # what target files call it
    weight: str
    array: Array
    axis: int  # of the weight's output channels
    input: str = ""  # an embedding's indices; empty if the layer is only known by its weight
    output: str = ""  # after the bias, which for a MatMul is an Add of its own
    bias: str = ""
    store: str = ""  # layers with equal weights share one stored copy, named after the first of them
    is_dense: bool = False  # it multiplies its input's last axis by the weights
    convolves: bool = False
    looks_up: bool = False  # it picks rows of the weights

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def multiplies(self) -> bool:
        return self.is_dense or self.convolves

    @property
    def is_stored(self) -> bool:
        """Whether only its weights can be narrow, while the node stays as it is."""
        return self.kind == "other"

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
        return -1 if self.is_dense else 1

    @property
    def groups(self) -> int:
        return attributes(self.node).get("group", 1) if self.convolves else 1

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


def by_store(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    stores = defaultdict(list)
    for layer in layers:
        stores[layer.store].append(layer)
    return dict(stores)
