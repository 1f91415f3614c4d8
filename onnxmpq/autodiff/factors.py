"""A layer's weight gradient, as the two factors whose product it is.

Every layer is a matrix product over positions: y[row, position] = Σ W[row, column]·x[column, position], where a
convolution's columns are the values under its window. So the weight gradient is g·xᵀ.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxmpq.formats import Array
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import attributes
from onnxmpq.graph.window import Window


def factors(layer: Layer, x: Array, g: Array) -> tuple[Array, Array]:
    """g as [groups, rows, positions] and x as [groups, positions, columns], for a dense layer or a Conv."""
    if not (x.size and g.size):
        shapes = (layer.groups, layer.rows // layer.groups, 0), (layer.groups, 0, layer.columns)
        return np.zeros(shapes[0], g.dtype), np.zeros(shapes[1], x.dtype)
    if layer.is_dense:
        g, x = g.reshape(-1, g.shape[-1]), x.reshape(-1, x.shape[-1])
        felt = g.any(axis=1)  # padding has no gradient, and is often most of a text
        return (g.T[None], x[None]) if felt.all() else (g[felt].T[None], x[felt][None])
    return _windowed(layer, x, g)


def weight_gradient(layer: Layer, x: Array, g: Array) -> Array:
    """The gradient of `layer.matrix`, whole."""
    if not (x.size and g.size):
        return np.zeros((layer.rows, layer.columns), g.dtype)
    if layer.op == "ConvTranspose":  # a Conv with input and output exchanged
        return np.moveaxis(np.matmul(*_windowed(layer, g, x)).reshape(layer.array.shape), 1, 0).reshape(layer.rows, -1)
    if layer.kind == "depthwise":
        return _depthwise_gradient(layer, x, g)
    return np.matmul(*factors(layer, x, g)).reshape(layer.rows, -1)


def _depthwise_gradient(layer: Layer, x: Array, g: Array) -> Array:
    """Patches would copy x once per tap. With g padded to the width of x, each tap is one long dot product."""
    window, (batch, channels, *out) = Window.of(layer.node, layer.array.shape[2:], x.shape[2:], g.shape[2:]), g.shape
    sizes = [n + (span - 1) // stride for n, span, stride in zip(out, window.spans, window.strides, strict=True)]
    wide = _padded(x, window.before, np.multiply(sizes, window.strides).tolist())
    length = int(np.ravel_multi_index([n - 1 for n in out], sizes)) + 1
    flat = _padded(g, [0] * len(out), sizes).reshape(batch, channels, -1)[..., :length]

    @cache
    def phase(*starts: int) -> Array:
        return wide[:, :, *map(slice, starts, wide.shape[2:], window.strides)].reshape(batch, channels, -1)

    taps = []
    for tap in np.ndindex(*window.kernel):
        shifts, starts = np.divmod(np.multiply(tap, window.dilations), window.strides)
        start = np.ravel_multi_index(shifts, sizes)
        taps.append(np.vecdot(flat, phase(*starts.tolist())[..., start : start + length]).sum(axis=0))
    return np.stack(taps, axis=1)


def _padded(x: Array, before: Sequence[int], sizes: Sequence[int]) -> Array:
    """x in zeros of these spatial sizes; what does not fit is cut off."""
    kept = [min(n, size - start) for n, start, size in zip(x.shape[2:], before, sizes, strict=True)]
    result = np.zeros((*x.shape[:2], *sizes), x.dtype)
    result[:, :, *map(slice, before, np.add(before, kept))] = x[:, :, *map(slice, kept)]
    return result


def count_positions(layer: Layer, x: Array) -> int:
    if not x.size:
        return 0
    return x.size // layer.columns if layer.is_dense else math.prod(_output_shape(layer, x)) // layer.rows


def _output_shape(layer: Layer, x: Array) -> tuple[int, ...]:
    return len(x), layer.rows, *Window.output_sizes(layer.node, layer.array.shape[2:], x.shape[2:])


def input_rows(layer: Layer, x: Array, positions: Array) -> Array:
    """x at some of the output's positions, as [groups, positions, columns]."""
    if layer.is_dense:
        return x.reshape(1, -1, x.shape[-1])[:, positions]
    output_shape = _output_shape(layer, x)
    batch, *place = np.unravel_index(positions, (output_shape[0], *output_shape[2:]))
    window = Window.of(layer.node, layer.array.shape[2:], x.shape[2:], output_shape[2:])
    taps, sizes = np.indices(window.kernel).reshape(len(place), 1, -1), x.shape[2:]
    axes = zip(place, taps, window.strides, window.dilations, window.before, strict=True)
    at = [out[:, None] * stride + tap * dilation - before for out, tap, stride, dilation, before in axes]
    places = np.ravel_multi_index((batch[:, None], *at), (len(x), *sizes), mode="clip")
    values = x.swapaxes(0, 1).reshape(x.shape[1], -1).take(places, axis=1)  # [channels, positions, taps]
    values[:, np.any([(index < 0) | (index >= size) for index, size in zip(at, sizes, strict=True)], axis=0)] = 0
    return values.reshape(layer.groups, -1, *places.shape).swapaxes(1, 2).reshape(layer.groups, len(positions), -1)


def _windowed(layer: Layer, wide: Array, narrow: Array) -> tuple[Array, Array]:
    n, groups, positions = wide.ndim - 2, attributes(layer.node).get("group", 1), narrow.size // narrow.shape[1]
    window = Window.of(layer.node, layer.array.shape[2:], wide.shape[2:], narrow.shape[2:])
    pads = [(0, 0), (0, 0), *zip(window.before, np.maximum(window.after, 0), strict=True)]
    views = sliding_window_view(np.pad(wide, pads) if np.any(pads) else wide, window.spans, tuple(range(2, wide.ndim)))
    places = (slice(0, size * stride, stride) for size, stride in zip(narrow.shape[2:], window.strides, strict=True))
    views = views[:, :, *places, *(slice(None, None, dilation) for dilation in window.dilations)]
    patches = views.transpose(1, *range(2 + n, 2 + 2 * n), 0, *range(2, 2 + n))  # channel, *kernel, batch, *position
    return narrow.swapaxes(0, 1).reshape(groups, -1, positions), patches.reshape(groups, -1, positions).swapaxes(1, 2)
