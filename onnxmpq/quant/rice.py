"""Store weights in a Golomb–Rice code, with standard operators that decode it as the model loads.

A fixed width must either clip a layer's few large weights or spend bits on range that the many small ones never use.
This code is short for small values and long for large ones, so nothing is clipped. A value is folded to unsigned
(0, −1, 1, −2, … → 0, 1, 2, 3, …); its k low bits are packed as they are, and the rest q is written as q zeros and a
one. That decodes without a loop: Compress finds where the ones are, and the gaps between them are q + 1.

Rows whose values differ in size are sorted into classes with a k each, where that saves more than the order costs.

Decoding needs uint8 to wrap around, which is quickest, but is not what OpenVINO does. It refuses these files, since
it cannot compile a Compress of constants.
"""

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.graph.builder import Builder, ints
from onnxmpq.quant.encoding import row_chunks
from onnxmpq.quant.packing import RUNS, as_runs, from_runs, shifted

LOW_BITS = range(6)
WRAP = 256  # every gap is shorter, so positions may wrap around in uint8
DECODING_BYTES, CLASS_BYTES, LOW_BITS_BYTES = 300, 520, 330  # about what the operators take up in the file


def plan(codes: Array) -> tuple[Array, int]:
    """Each row's k, and the bytes that the matrix then takes in the file."""
    rows, columns = codes.shape
    lengths = np.empty((rows, len(LOW_BITS)))
    for part in row_chunks(rows, columns):
        folded = _folded(codes[part])
        for k in LOW_BITS:
            lengths[part, k] = ((folded >> k).sum(axis=1, dtype=np.uint32) + (1 + k) * columns) / 8

    def size(classes: list[int]) -> float:
        order = (len(classes) > 1) * rows * _index_type(rows).itemsize
        operators = DECODING_BYTES + sum(CLASS_BYTES + LOW_BITS_BYTES * bool(k) for k in classes)
        return lengths[:, classes].min(axis=1).sum() + operators + order

    classes = min((list(LOW_BITS[first : last + 1]) for first in LOW_BITS for last in LOW_BITS[first:]), key=size)
    return np.array(classes)[lengths[:, classes].argmin(axis=1)], min(int(size(classes)), codes.size)


def store_coded(graph: Builder, codes: Array) -> str:
    """Add a matrix of codes within ±127 to the graph. Returns the name of the int8 tensor."""
    low_bits, size = plan(codes)
    if size == codes.size:
        return graph.constant(codes, "codes")
    parts = [_store_rows(graph, _folded(codes[low_bits == k]), int(k)) for k in np.unique(low_bits)]
    folded = parts[0]
    if len(parts) > 1:
        places = np.argsort(np.argsort(low_bits, kind="stable")).astype(_index_type(len(codes)))
        folded = graph.op("Gather", graph.op("Concat", *parts, axis=0), graph.cast(places, np.int32))
    half = shifted(graph, folded, "RIGHT", 1)
    odd = graph.op("Sub", graph.op("Sub", folded, half), half)
    return graph.cast(graph.op("Sub", half, graph.op("Mul", folded, odd)), np.int8)


def _store_rows(graph: Builder, folded: Array, k: int) -> str:
    ones = np.cumsum((folded >> k).ravel() + np.uint8(1), dtype=np.int64)
    stream = np.zeros(-(-(ones[-1] + 1) // WRAP) * WRAP, bool)
    stream[0] = stream[ones] = True
    counter = graph.cast(graph.op("Range", np.int64(0), np.int64(WRAP), np.int64(1)), np.uint8)
    counter = graph.op("Expand", counter, ints(len(stream) // WRAP, WRAP))
    # onnxruntime folds only what it knows the size of beforehand.
    found = graph.op("Compress", counter, _store_bits(graph, stream, 1))
    places = graph.declare(found, np.uint8, [folded.size + 1])
    later, earlier = (graph.op("Slice", places, ints(a), ints(b)) for a, b in ((1, 2**62), (0, -1)))
    high = graph.op("Reshape", graph.op("Sub", graph.op("Sub", later, earlier), np.uint8(1)), ints(*folded.shape))
    return graph.op("Add", shifted(graph, high, "LEFT", k), _store_bits(graph, folded & (2**k - 1), k)) if k else high


def _store_bits(graph: Builder, values: Array, bits: int) -> str:
    """Add uint8 or boolean `values` of `bits` bits each. Position by position, 8 runs lie end to end in `bits` rows."""
    runs = as_runs(values.view(np.uint8)) << (8 - bits)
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
    is_bit = values.dtype == bool
    unpacked = graph.op("Greater", top, np.uint8(127)) if is_bit else shifted(graph, top, "RIGHT", 8 - bits)
    return from_runs(graph, unpacked, values)


def _folded(codes: Array) -> Array:
    return ((codes << 1) ^ (codes >> 7)).view(np.uint8)


def _index_type(rows: int) -> np.dtype[np.unsignedinteger]:
    return np.min_scalar_type(rows - 1)
