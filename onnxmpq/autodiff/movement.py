"""Gradient rules for operators that move values without changing them."""

import numpy as np

from onnxmpq.autodiff.tape import Rule, Tape
from onnxmpq.errors import Declined
from onnxmpq.graph.builder import ints
from onnxmpq.graph.model import optional_input, rewired


def _transpose(t: Tape, index: int) -> str:
    return t.op("Transpose", t.g, perm=np.argsort(t.attributes.get("perm", range(t.rank(t.x))[::-1])).tolist())


def _concat(t: Tape, index: int) -> str:
    axis = ints(t.attributes["axis"])
    edges: list[str] = [t.graph.constant(ints(0))]
    for name in t.inputs[: index + 1]:
        edges.append(t.add(edges[-1], t.op("Gather", t.op("Shape", name), axis)))
    return t.op("Slice", t.g, edges[-2], edges[-1], axis)


def _split(t: Tape, index: int) -> str:
    pieces = [g or t.filled(y, 0) for g, y in zip(t.grads, t.node.output, strict=True)]
    return t.op("Concat", *pieces, axis=t.attributes.get("axis", 0))


def _picked(t: Tape, index: int) -> str:
    """For any operator that picks from its first input: run it on the positions, and add g back at those it picks."""
    if index or t.attributes.get("mode") in ("linear", "cubic"):
        raise Declined("it interpolates")
    inputs = [t.graph.cast(t.positions(t.x), np.int32), *t.inputs[1:]]  # every such kernel takes int32
    picked = t.graph.fresh("picked")
    t.graph.nodes.append(rewired(t.node, inputs, [picked]))
    t.graph.nodes[-1].name = picked
    return t.scattered(t.g, picked, t.x)


def _pad(t: Tape, index: int) -> str:
    if t.attributes.get("mode", "constant") != "constant":
        return _picked(t, index)
    return t.op("Pad", t.g, t.op("Neg", t.inputs[1]), *(["", axes] if (axes := optional_input(t.node, 3)) else []))


def _top_k(t: Tape, index: int) -> str:
    return t.op("ScatterElements", t.filled(t.x, 0), t.node.output[1], t.g, axis=t.attributes.get("axis", -1))


def _scatter(t: Tape, index: int) -> str:
    if t.attributes.get("reduction", "none") != "none":
        raise Declined("it reduces")
    if index:
        return t.op("GatherND", t.g, t.inputs[1])
    return t.op("ScatterND", t.g, t.inputs[1], t.filled(t.inputs[2], 0))


def _table(t: Tape, index: int) -> str:
    """A session gives ZipMap's output as a table, with its columns in the order of their labels."""
    labels = next(iter(t.attributes.values()))
    return t.op("Gather", t.g, np.argsort(np.argsort(labels)), axis=-1)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda t, i: t.reshaped(t.g, t.x)),
    **dict.fromkeys(("Slice", "Gather", "GatherElements", "GatherND", "Tile", "Resize", "Compress"), _picked),
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Pad": _pad,
    "TopK": _top_k,
    "ScatterND": _scatter,
    "Trilu": lambda t, i: t.op("Trilu", t.g, *t.inputs[1:], **t.attributes),
    "ai.onnx.ml.ZipMap": _table,
}
