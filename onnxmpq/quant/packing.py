"""Store integers of any width without gaps, with standard operators that unpack them.

The unpacking reads constants alone, so a runtime folds it as the model loads, and then finds the plain int8
weights that its fused kernels need. Nothing in it overflows and nothing is rounded, since runtimes differ on both:
OpenVINO's BitShift saturates to the left and rounds to the right.

Layout: each byte holds one whole value in its low bits. What is left of the bytes forms narrower words, which hold
the other values in the same way; a word too narrow for a value holds a part of it. So each operator works on long
contiguous runs. Looking each byte up in a table would be simpler, but takes onnxruntime up to three times as long.
"""

from functools import partial, reduce

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.graph.builder import Builder, ints

PACKING_OPSET = 14  # 8-bit Add, Sub and Mul
RUNS = 8  # of equal length, into which the values are cut
UNPACKING_BYTES = 400  # about what the operators take up in the file


def packed_bytes(count: int, bits: int) -> int:
    """What `count` values take in the file: packed, unless so few that the unpacking would outweigh the gain."""
    if bits > 8:
        return count + -(-count // RUNS) * (bits - 8) + UNPACKING_BYTES
    return min(count, -(-count // RUNS) * bits + UNPACKING_BYTES)


def store_packed(graph: Builder, codes: Array, bits: int) -> str:
    """Add signed `codes` to the graph in `bits` bits each. Returns the int8 tensor; a float32 one past 8 bits."""
    if (rest := bits - 8) > 0:
        high = graph.cast(graph.constant((codes >> rest).astype(np.int8), "codes"), np.float32)
        low = graph.cast(_store_unsigned(graph, (codes & (2**rest - 1)).astype(np.uint8), rest), np.float32)
        return graph.op("Add", graph.op("Mul", high, np.float32(2**rest)), low)
    if packed_bytes(codes.size, bits) == codes.size:
        return graph.constant(codes, "codes")
    offset = np.int8(2 ** (bits - 1))
    return graph.op("Sub", graph.cast(_store_unsigned(graph, (codes + offset).view(np.uint8), bits), np.int8), offset)


def as_runs(values: Array) -> Array:
    return np.resize(values, (RUNS, -(-values.size // RUNS)))


def from_runs(graph: Builder, runs: str, like: Array) -> str:
    """The inverse of `as_runs`, in the graph."""
    if like.size % RUNS:
        runs = graph.op("Slice", graph.op("Reshape", runs, ints(-1)), ints(0), ints(like.size))
    return graph.op("Reshape", runs, ints(*like.shape))


def shifted(graph: Builder, x: str, direction: str, by: Array | int) -> str:
    return graph.op("BitShift", x, np.asarray(by, np.uint8), direction=direction)


def _store_unsigned(graph: Builder, values: Array, bits: int) -> str:
    stored = graph.constant(_packed(as_runs(values), bits, 8), "packed")
    return from_runs(graph, _joined(graph, _unpacked(graph, stored, bits, 8, bits)), values)


def _packed(values: Array, bits: int, width: int) -> Array:
    """Rows of values of `bits` bits, as rows of words of `width` bits."""
    if width == bits:
        return values
    if width > bits:
        rows = len(values) * bits // width
        return values[:rows] | _packed(values[rows:], bits, width - bits) << bits
    return np.concatenate([values & 2**width - 1, _packed(values >> width, bits - width, width)])


def _unpacked(graph: Builder, words: str, rows: int, width: int, bits: int) -> list[str]:
    """The inverse of `_packed`, for this many `rows` of words. Returns the rows of values, in several tensors."""
    if width == bits:
        return [words]
    if width > bits:
        low = graph.op("Mod", words, np.uint8(2**bits))
        high = shifted(graph, graph.op("Sub", words, low), "RIGHT", bits)  # only zeros are shifted out
        return [low, *_unpacked(graph, high, rows, width - bits, bits)]
    count = rows * width // bits
    if bits % width == 0:
        places = np.repeat(2 ** np.arange(0, bits, width, dtype=np.uint8), count)[:, None]
        parts = graph.split(graph.op("Mul", words, places), [count] * (bits // width))
        return [reduce(partial(graph.op, "Add"), parts)]
    low, others = graph.split(words, [count, rows - count])
    high = _joined(graph, _unpacked(graph, others, rows - count, width, bits - width))
    return [graph.op("Add", low, graph.op("Mul", high, np.uint8(2**width)))]


def _joined(graph: Builder, parts: list[str]) -> str:
    return graph.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
