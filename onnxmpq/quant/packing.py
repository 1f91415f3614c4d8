"""Store integers of any width without gaps, with standard operators that unpack them.

The unpacking reads constants alone, so a runtime folds it as the model loads, and then finds the plain int8
weights that its fused kernels need.

Layout: the values are cut into 8 equal runs. Position by position, the 8 values of b bits are laid end to end, high
bit first, in b bytes. Byte j of every position forms row j, so each operator works on long contiguous rows.
"""

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.graph.builder import Builder, ints

PACKING_OPSET = 14  # 8-bit Add, Sub and Mul
RUNS = 8
UNPACKING_BYTES = 330  # about what the operators take up in the file


def packed_bytes(count: int, bits: int) -> int:
    """What `count` values take in the file: packed, unless so few that the unpacking would outweigh the gain."""
    if bits > 8:
        return count + -(-count // RUNS) * (bits - 8) + UNPACKING_BYTES
    return min(count, -(-count // RUNS) * bits + UNPACKING_BYTES)


def store_packed(graph: Builder, codes: Array, bits: int) -> str:
    """Add signed `codes` to the graph in `bits` bits each. Returns the int8 tensor; a float32 one past 8 bits."""
    if (rest := bits - 8) > 0:
        high = graph.cast(graph.constant((codes >> rest).astype(np.int8), "codes"), np.float32)
        low = graph.cast(store_bits(graph, (codes & (2**rest - 1)).astype(np.uint8), rest), np.float32)
        return graph.op("Add", graph.op("Mul", high, np.float32(2**rest)), low)
    if packed_bytes(codes.size, bits) == codes.size:
        return graph.constant(codes, "codes")
    offset = np.int8(2 ** (bits - 1))
    return graph.op("Sub", graph.cast(store_bits(graph, (codes + offset).view(np.uint8), bits), np.int8), offset)


def store_bits(graph: Builder, values: Array, bits: int) -> str:
    """Add unsigned `values` of `bits` bits each. Returns the name of the uint8 tensor, or boolean if they are."""
    runs = np.resize(values.view(np.uint8), (RUNS, -(-values.size // RUNS))) << (8 - bits)
    row, shift = np.divmod(np.arange(RUNS) * bits, 8)
    spill = np.minimum(row + 1, bits - 1)
    shift = shift.astype(np.uint8)[:, None]
    rows = np.zeros((bits, runs.shape[1]), np.uint8)
    for j, run in enumerate(runs):
        rows[row[j]] |= run >> shift[j]
        rows[spill[j]] |= run << (8 - shift[j])

    stored = graph.constant(rows, "packed")
    top = shifted(graph, graph.op("Gather", stored, row) if bits > 1 else stored, "LEFT", shift)
    if 8 % bits:  # some values go on in the next byte
        top = graph.op("Add", top, shifted(graph, graph.op("Gather", stored, spill), "RIGHT", 8 - shift))
    unpacked = (
        graph.op("Greater", top, np.uint8(127)) if values.dtype == bool else shifted(graph, top, "RIGHT", 8 - bits)
    )
    if runs.size > values.size:
        unpacked = graph.op("Slice", graph.op("Reshape", unpacked, ints(-1)), ints(0), ints(values.size))
    return graph.op("Reshape", unpacked, ints(*values.shape))


def shifted(graph: Builder, x: str, direction: str, by: Array | int) -> str:
    return graph.op("BitShift", x, np.asarray(by, np.uint8), direction=direction)
