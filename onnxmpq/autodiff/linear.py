"""Gradient rules for matrix products, convolutions and pools."""

import math
import re

import numpy as np

from onnxmpq.autodiff.tape import Rule, Tape
from onnxmpq.errors import Declined
from onnxmpq.graph.builder import Operand, ints
from onnxmpq.graph.model import rewired
from onnxmpq.graph.window import Window


def _swapped(t: Tape, name: str) -> Operand:
    if name in t.graph.model.weights:
        return t.graph.model.weights[name].swapaxes(-1, -2)
    axes = list(range(t.rank(name)))
    return t.op("Transpose", name, perm=[*axes[:-2], axes[-1], axes[-2]])


def _matmul(t: Tape, index: int) -> str:
    a, b = t.inputs
    if t.rank(b) == 1 and not index:
        return t.mul(t.op("Unsqueeze", t.g, ints(-1)), b)
    if t.rank(b) < 2 or (t.rank(a) < 2 and (index or t.rank(b) > 2)):
        raise Declined("an operand is a vector")
    g = t.op("MatMul", _swapped(t, a), t.g) if index else t.op("MatMul", t.g, _swapped(t, b))
    return t.unbroadcast(g, t.inputs[index], t.shape(t.y)[:-2] + t.shape(t.inputs[index])[-2:])


def _gemm(t: Tape, index: int) -> str:
    if index == 2:
        return t.unbroadcast(t.mul(t.g, t.attributes.get("beta", 1.0)), t.inputs[2])
    flips, alpha = [t.attributes.get(name, 0) for name in ("transA", "transB")], t.attributes.get("alpha", 1.0)
    if index:
        g = t.op("Gemm", t.x, t.g, alpha=alpha, transA=1 - flips[0])
    else:
        g = t.op("Gemm", t.g, t.inputs[1], alpha=alpha, transB=1 - flips[1])
    return t.op("Transpose", g) if flips[index] else g


def _einsum(t: Tape, index: int) -> str:
    match = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]*)", t.attributes["equation"].replace(" ", ""))
    own, other = (match[1 + index], match[2 - index]) if match else ("", "")
    letters = own.replace(".", "")
    if not match or not set(own) <= set(other + match[3]) or len(set(letters)) < len(letters):
        raise Declined("its equation is not a plain product of two tensors")
    return t.op("Einsum", t.g, t.inputs[1 - index], equation=f"{match[3]},{other}->{own}")


def _spread(t: Tape, g: str, weight: str, shape: tuple[int, ...], groups: int) -> str:
    """The transpose of convolving with `weight`, as a Conv with the flipped kernel wherever that is the faster."""
    if t.attributes.get("auto_pad", "NOTSET").startswith("SAME") and max(t.attributes.get("strides", [1])) > 1:
        t.depends_on_sizes()
    window = Window.of(t.node, shape[2:], t.shape(t.x)[2:], t.shape(t.y)[2:])
    n, strides = len(window.kernel), list(window.strides)
    if max(strides) > 1 and shape[1] > 1:
        full = t.op("ConvTranspose", g, weight, group=groups, strides=strides, dilations=window.dilations)
    else:
        if max(strides) > 1:  # put zeros between the values
            g = t.op("Unsqueeze", g, ints(*range(3, 2 * n + 2, 2)))
            g = t.op("Pad", g, ints(*[0] * (2 * n + 4), *(x for s in strides for x in (0, s - 1))))
            g = t.op("Reshape", g, t.mul(t.op("Shape", t.y), ints(1, 1, *strides)))
        taps = math.prod(shape[2:])
        swapped = t.op("Transpose", t.op("Reshape", weight, ints(groups, -1, shape[1], taps)), perm=[0, 2, 1, 3])
        reversed_ = t.op("Gather", swapped, np.arange(taps)[::-1], axis=3) if taps > 1 else swapped
        flipped = t.op("Reshape", reversed_, ints(groups * shape[1], -1, *shape[2:]))
        reach = [span - 1 for span in window.spans]
        pads = [r - p for r, p in zip(reach * 2, [*window.before, *window.after], strict=True)]
        if max(strides) == 1 and min(pads) >= 0:
            return t.op("Conv", g, flipped, group=groups, dilations=window.dilations, pads=pads)
        full = t.op("Conv", g, flipped, group=groups, dilations=window.dilations, pads=reach * 2)
    before = ints(0, 0, *window.before)
    after = t.sub(t.add(t.op("Shape", t.x), before), t.op("Shape", full))
    return t.op("Pad", full, t.op("Concat", -before, after, axis=0))


def _conv(t: Tape, index: int) -> str:
    if index:
        raise Declined("its weight or bias is computed")
    return _spread(t, t.g, t.inputs[1], t.shape(t.inputs[1]), t.attributes.get("group", 1))


def _conv_transpose(t: Tape, index: int) -> str:
    if index:
        raise Declined("its weight or bias is computed")
    window = Window.of(t.node, t.shape(t.inputs[1])[2:], t.shape(t.y)[2:], t.shape(t.x)[2:])
    padded = t.op("Pad", t.g, ints(0, 0, *window.before, 0, 0, *window.after))
    groups = t.attributes.get("group", 1)
    return t.op("Conv", padded, t.inputs[1], group=groups, strides=window.strides, dilations=window.dilations)


def _average_pool(t: Tape, index: int) -> str:
    channels = t.shape(t.x)[1]
    box = np.ones((channels, 1, *t.attributes["kernel_shape"]), np.float32)
    window = Window.of(t.node, box.shape[2:], t.shape(t.x)[2:], t.shape(t.y)[2:])
    if t.attributes.get("ceil_mode") or t.attributes.get("auto_pad", "NOTSET").startswith("SAME"):
        t.depends_on_sizes()
    # A window's divisor depends on the padding. On ones, the pool gives count / divisor and a plain sum gives count.
    ones, n = t.filled(t.x, 1), box.ndim - 2
    after = np.maximum(window.after, t.attributes.get("pads", [0] * 2 * n)[n:]).clip(0).tolist()
    pads = [*window.before, *after]
    count = t.op("Conv", ones, box, group=channels, strides=window.strides, dilations=window.dilations, pads=pads)
    g = t.div(t.mul(t.g, t.op("AveragePool", ones, **t.attributes)), count)
    return _spread(t, g, t.graph.constant(box), box.shape, channels)


def _max_pool(t: Tape, index: int) -> str:
    """Not MaxUnpool, which loses all but one of the windows that chose the same value."""
    outputs = t.graph.fresh("pooled"), t.graph.fresh("chosen")
    t.graph.nodes.append(rewired(t.node, outputs=outputs))
    return t.scattered(t.g, outputs[1], t.x)


RULES: dict[str, Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
}
