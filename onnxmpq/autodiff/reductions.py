"""Gradient rules for reductions and for the normalisations built on them."""

from collections.abc import Sequence

import numpy as np

from onnxmpq.autodiff.tape import Rule, Tape, per_channel
from onnxmpq.errors import Declined
from onnxmpq.graph.builder import ints
from onnxmpq.graph.model import optional_input


def _reduction(t: Tape, index: int) -> str:
    rank, g, y = t.rank(t.x), t.g, t.y
    axes = list(range(2, rank) if t.kind.startswith("Global") else t.constant(1, "axes", []))
    if not axes and t.attributes.get("noop_with_empty_axes"):
        raise Declined("it has no axes")
    if not t.attributes.get("keepdims", 1):
        g, y = (t.op("Unsqueeze", x, ints(*(axes or range(rank)))) for x in (g, y))
    if t.kind in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):
        chosen = t.test("Equal", t.x, y)
        return t.mul(chosen, t.div(g, t.reduce("ReduceSum", chosen, axes or range(rank))))
    if t.kind == "ReduceL2":
        return t.mul(t.x, t.div(g, t.add(y, 1e-20)))
    if t.kind != "ReduceSum":
        g = t.mul(g, t.div(*(t.graph.cast(t.op("Size", x), np.float32) for x in (y, t.x))))
    return t.op("Expand", g, t.op("Shape", t.x))


def _softmax(t: Tape, index: int) -> str:
    return t.mul(t.y, t.sub(t.g, t.reduce("ReduceSum", t.mul(t.g, t.y), [t.attributes.get("axis", -1)])))


def _log_softmax(t: Tape, index: int) -> str:
    return t.sub(t.g, t.mul(t.op("Exp", t.y), t.reduce("ReduceSum", t.g, [t.attributes.get("axis", -1)])))


def _standardised(t: Tape, x: str, g: str, axes: Sequence[int], centred: bool = True, epsilon: float = 1e-5) -> str:
    """Through u = (x − mean) / σ: (g − mean g − u·mean(g·u)) / σ."""

    def mean(value: str) -> str:
        return t.reduce("ReduceMean", value, axes)

    if centred:
        x, g = t.sub(x, mean(x)), t.sub(g, mean(g))
    variance = t.add(mean(t.mul(x, x)), t.attributes.get("epsilon", epsilon))
    return t.div(t.sub(g, t.mul(x, t.div(mean(t.mul(g, x)), variance))), t.op("Sqrt", variance))


def _layer_norm(t: Tape, index: int) -> str:
    axes = range(t.attributes.get("axis", -1) % t.rank(t.x), t.rank(t.x))
    if index:
        raise Declined("its scale or bias is computed")
    return _standardised(t, t.x, t.mul(t.g, t.inputs[1]), axes, centred=t.kind == "LayerNormalization")


def _skip_layer_norm(t: Tape, index: int) -> str:
    centred = "Simplified" not in t.kind
    x = t.add(*filter(None, [*t.inputs[:2], optional_input(t.node, 4 if centred else 3)]))
    through = [_standardised(t, x, t.mul(t.g, t.constant(2)), [-1], centred, 1e-12)] if t.g else []
    return t.unbroadcast(t.add(*through, *filter(None, t.grads[3:])), t.inputs[index])


def _instance_norm(t: Tape, index: int) -> str:
    if index:
        raise Declined("its scale or bias is computed")
    rank = t.rank(t.x)
    return _standardised(t, t.x, t.mul(t.g, per_channel(t.constant(1), rank)), range(2, rank))


def _batch_norm(t: Tape, index: int) -> str:
    if index:
        raise Declined("its statistics are computed")
    gain = t.constant(1) / np.sqrt(t.constant(4) + t.attributes.get("epsilon", 1e-5))
    return t.mul(t.g, per_channel(gain, t.rank(t.x)))


def _unit_length(t: Tape, index: int) -> str:
    if t.attributes.get("p", 2) != 2:
        raise Declined("its p is not 2")
    axis = [t.attributes.get("axis", -1)]
    along = t.mul(t.y, t.reduce("ReduceSum", t.mul(t.g, t.y), axis))
    return t.div(t.sub(t.g, along), t.add(t.reduce("ReduceL2", t.x, axis), 1e-20))


def _running_sum(t: Tape, index: int) -> str:
    return t.op("CumSum", t.g, t.inputs[1], **t.attributes | {"reverse": 1 - t.attributes.get("reverse", 0)})


RULES: dict[str, Rule] = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"), _reduction),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduction),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _layer_norm),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
    "CumSum": _running_sum,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _unit_length,
}
