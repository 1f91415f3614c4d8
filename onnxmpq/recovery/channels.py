"""Find where channels can be rescaled without changing what the model computes.

A group is a set of tensors joined by operators that commute with a positive per-channel scale. Dividing the channels
where they are written and multiplying them back where they are read leaves the function as it was.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.model import Model, Seen, attributes, op

_EXACT = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}  # these commute with a shift too
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize"}
_NORMS = {"LayerNormalization", "RMSNormalization"}


@dataclass(eq=False)
class Group:
    axes: dict[str, int]  # each tensor's channel axis
    readers: list[Layer] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    norms: list[NodeProto] = field(default_factory=list)  # normalisations that write the channels
    shiftable: bool = True  # a per-channel offset can be moved too

    @property
    def needs_multiply(self) -> bool:
        """No writer can take the scale, so a Mul must apply it at run time."""
        return not (self.writers or self.norms)


def find_groups(model: Model, layers: Sequence[Layer], seen: Mapping[str, Seen]) -> list[Group]:
    stores = by_store(layers)

    def is_free(layer: Layer) -> bool:
        """Whether its columns can change. A tied embedding can follow, with a Mul after its Gather."""
        return all(other is layer or other.looks_up for other in stores[layer.store])

    computing = [layer for layer in layers if layer.multiplies]
    readers = {layer.node.name: layer for layer in computing if is_free(layer)}
    writers = {layer.output: layer for layer in computing if len(stores[layer.store]) == 1}
    groups, placed = [], set()
    left_over = defaultdict(list)
    for layer in readers.values():
        if layer.name in placed:
            continue
        if group := _grow(model, seen, readers, writers, layer):
            groups.append(group)
            placed |= {reader.name for reader in group.readers}
        elif layer.is_dense:
            left_over[layer.input].append(layer)
    unshared = {tensor: dense for tensor, dense in left_over.items() if len(dense) == len(model.readers[tensor])}
    return groups + [Group({x: _channel_axis(own[0], seen, x)}, own, shiftable=False) for x, own in unshared.items()]


def _channel_axis(layer: Layer, seen: Mapping[str, Seen], tensor: str) -> int:
    return layer.channel_axis % len(seen[tensor].shape)


def _grow(
    model: Model, seen: Mapping[str, Seen], readers: Mapping[str, Layer], writers: Mapping[str, Layer], start: Layer
) -> Group | None:
    """The group around a layer's input, or None if anything in it cannot follow a scale."""
    group = Group({start.input: _channel_axis(start, seen, start.input)})
    queue = [start.input]
    for tensor in queue:
        axis, maker = group.axes[tensor], model.producer.get(tensor)
        if maker is None or tensor in model.outputs:
            return None
        through = []
        if (writer := writers.get(tensor)) and axis == _channel_axis(writer, seen, tensor):
            group.writers.append(writer)
            group.shiftable = False
        elif _is_last_axis_norm(model, maker, seen[tensor], axis):
            group.norms.append(maker)
            group.shiftable &= op(maker) == "LayerNormalization"
        else:
            through.append(maker)
        for node in model.readers[tensor]:
            if (reader := readers.get(node.name)) and axis == _channel_axis(reader, seen, tensor):
                group.readers.append(reader)
                group.shiftable &= reader.is_dense  # a convolution's padding would not be shifted
            elif op(node) != "Shape":
                through.append(node)
        for node in through:
            if (linked := _linked(model, seen, node, tensor, axis)) is None:
                return None
            group.shiftable &= op(node) in _EXACT
            queue += [name for name in linked if name not in group.axes]
            if any(group.axes.setdefault(name, other) != other for name, other in linked.items()):
                return None
    return group


def _is_last_axis_norm(model: Model, node: NodeProto, output: Seen, axis: int) -> bool:
    rank = len(output.shape)
    if op(node) not in _NORMS or not axis == rank - 1 == attributes(node).get("axis", -1) % rank:
        return False
    return all(np.shape(model.weights.get(name, 0)) == output.shape[-1:] for name in node.input[1:] if name)


def _linked(model: Model, seen: Mapping[str, Seen], node: NodeProto, tensor: str, axis: int) -> dict[str, int] | None:
    """The tensors of `node` that must share the scale of `tensor`, with their channel axes."""
    kind, shape = op(node), seen[tensor].shape
    ends = [*(node.input if kind == "Add" else node.input[:1]), node.output[0]]
    if tensor not in ends or any(name not in seen for name in ends):
        return None
    if kind == "Transpose":
        perm = attributes(node).get("perm", range(len(shape))[::-1])
        return {ends[1]: list(perm).index(axis)} if tensor == ends[0] else {ends[0]: perm[axis]}
    if kind in _EXACT:  # a reshape keeps the channels if some axis has as many, with as many values under each
        other = ends[tensor == ends[0]]
        sizes, wanted = seen[other].shape, (shape[axis], math.prod(shape[axis + 1 :]))
        found = [i for i in range(1, len(sizes)) if (sizes[i], math.prod(sizes[i + 1 :])) == wanted]
        return {other: found[0]} if len(found) == 1 else None
    commutes = kind in ("Relu", "LeakyRelu", "Add") or (kind in _POOLS and axis == 1)
    same = all(len(seen[x].shape) == len(shape) and seen[x].shape[axis] == shape[axis] for x in ends)
    return dict.fromkeys(ends, axis) if same and commutes else None
