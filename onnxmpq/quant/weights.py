"""Write a layer's weights and bias into a graph, in the form that its kernel reads."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from onnxmpq.formats import FLOAT_BITS, Array, Format, Grid
from onnxmpq.graph.builder import Builder, ints
from onnxmpq.graph.layers import Layer
from onnxmpq.hardware.target import Target
from onnxmpq.quant.encoding import SCALE_TYPE, Encoding
from onnxmpq.quant.packing import PACKING_OPSET, packed_bytes, store_packed
from onnxmpq.quant.rice import plan, store_coded

Layout = tuple[tuple[int, ...], int]  # a weight's shape, and the axis of its output channels

_NATIVE_TYPES: dict[float, type] = {2: ml_dtypes.int2, 4: ml_dtypes.int4}
MIN_SHORTENED = 24  # fewer values than this save less than the Cast that widens them takes
MAX_BIAS_CODE = 2**30  # leaves the int32 accumulator room for the products


def opset_for(format_: Format, target: Target) -> int:
    """The first opset that can express this format."""
    if format_.floating:
        return 19 if format_.weight_bits == 8 else 0
    native = format_.block or target.graph.weights == "native"
    if native and format_.weight_bits == 2:
        return 25
    if format_.block or (native and format_.weight_bits == 4) or format_.activation_bits == 16:
        return 21
    return PACKING_OPSET if format_.weight_bits not in (8, FLOAT_BITS) else 0


def stored_bytes(layer: Layer, grid: Grid, codes: Array | None = None) -> int:
    """About what the layer's weights and scales take in the file. A coded size is nominal until `codes` are known."""
    size = layer.array.size
    if grid.block:
        return int(size * grid.bits / 8) + 2 * size // grid.block
    if grid.floating:
        return int(size * grid.bits / 8) + 4 * layer.rows
    if grid.coded:
        return (int(size * grid.bits / 8) if codes is None else plan(codes)[1]) + 2 * layer.rows
    return packed_bytes(size, int(grid.bits)) + 2 * layer.rows


def with_room_for(bias: Array, input_scale: np.float32, encoding: Encoding) -> Encoding:
    """Coarsen the rows whose weights are so small beside their bias that it would overflow int32."""
    excess = np.abs(bias[:, None].astype(np.float64)) / input_scale / encoding.scales / MAX_BIAS_CODE
    excess = np.maximum(excess, 1e-35 / input_scale / encoding.scales)  # nor may the bias's scale underflow
    if excess.max() <= 1:
        return encoding
    factor = np.exp2(np.ceil(np.log2(np.maximum(excess, 1))))
    codes, scales = np.rint(encoding.codes / factor).astype(np.int8), (encoding.scales * factor).astype(np.float32)
    return replace(encoding, codes=codes, scales=scales)


class WeightWriter:
    """Each encoding is stored once, however many layers read it and in whatever layout."""

    def __init__(self, graph: Builder, native: bool, compact: bool) -> None:
        self._graph = graph
        self._native = native  # the runtime wants stored values to go straight into DequantizeLinear
        self._compact = compact and not native  # whether a few bytes per channel are worth a Cast
        self._codes: dict[Encoding, tuple[Layout, str]] = {}
        self._scales: dict[Encoding, str] = {}
        self._floats: dict[str, tuple[Layout, str]] = {}

    def original(self, layer: Layer) -> str:
        return self._in_layout(layer, *self._floats.setdefault(layer.store, (_layout(layer), layer.weight)))

    def codes(self, layer: Layer, encoding: Encoding) -> str:
        if encoding not in self._codes:
            codes, grid, layout = layer.laid_out(encoding.codes), encoding.grid, _layout(layer)
            if grid.coded:
                stored, layout = store_coded(self._graph, encoding.codes), (encoding.codes.shape, 0)
            elif grid.block or grid.floating or self._native:
                stored = self._graph.constant(codes.astype(_NATIVE_TYPES.get(grid.bits, codes.dtype)), "codes")
            else:
                stored = store_packed(self._graph, codes, int(grid.bits))
            self._codes[encoding] = layout, stored
        return self._in_layout(layer, *self._codes[encoding])

    def scales(self, encoding: Encoding) -> str:
        if encoding not in self._scales:
            scales = encoding.scales.T if encoding.grid.block else encoding.scales[:, 0]
            self._scales[encoding] = self._narrowed(scales, SCALE_TYPE, "scale", self._compact)
        return self._scales[encoding]

    def dequantized(self, layer: Layer, encoding: Encoding, zero_point: bool = False, output: str = "") -> str:
        """Through DequantizeLinear, which the runtime fuses into an integer kernel."""
        graph, grid = self._graph, encoding.grid
        operands = [self.codes(layer, encoding), self.scales(encoding)]
        if grid.block:
            return graph.op("DequantizeLinear", *operands, axis=0, block_size=grid.block)
        if self._native:
            dtype = _NATIVE_TYPES.get(grid.bits, encoding.codes.dtype)
            operands.append(graph.constant(np.zeros(layer.rows, dtype), "zero"))
        elif zero_point and not grid.floating:
            operands.append(graph.op("Expand", np.int8(0), ints(layer.rows)))
        return graph.op("DequantizeLinear", *operands, axis=layer.axis, output=output)

    def as_float(self, layer: Layer, encoding: Encoding, output: str = "") -> str:
        """Through Cast and Mul, which fold at load; a DequantizeLinear would run at every call."""
        if self._native and layer.array.dtype == np.float32:
            return self.dequantized(layer, encoding, output=output)
        graph, scales = self._graph, self.scales(encoding)
        if len(shape := layer.along_rows()) > 1:
            scales = graph.op("Reshape", scales, ints(-1, *shape[1:]))
        codes = graph.cast(self.codes(layer, encoding), np.float32)
        if layer.array.dtype == np.float32:
            return graph.op("Mul", codes, scales, output=output)
        return graph.cast(graph.op("Mul", codes, scales), layer.array.dtype, output=output)

    def integer_bias(self, bias: Array, input_scale: np.float32, encoding: Encoding) -> str:
        """int32, at exactly input scale × weight scale, as fusion requires."""
        scales = input_scale * encoding.scales[:, 0]
        codes = np.rint(bias.astype(np.float64) / scales).astype(np.int32)
        stored = self._narrowed(codes, np.int16, "bias", self._compact and np.abs(codes).max() < 2**15)
        product = self._graph.op("Mul", input_scale, self.scales(encoding)) if self._compact else scales
        return self._graph.op("DequantizeLinear", stored, product, axis=0)

    def float_bias(self, bias: Array) -> str:
        harmless = np.abs(bias).max() < 16  # float16 then errs by less than 0.004
        return self._narrowed(bias, np.float16, "bias", self._compact and harmless)

    def _narrowed(self, values: Array, dtype: type, hint: str, wanted: bool) -> str:
        if wanted and values.size >= MIN_SHORTENED:
            return self._graph.cast(self._graph.constant(values.astype(dtype), hint), values.dtype)
        return self._graph.constant(values, hint)

    def _in_layout(self, layer: Layer, stored: Layout, tensor: str) -> str:
        """`tensor`, which is laid out as `stored`, as the layer reads it."""
        if stored == _layout(layer):
            return tensor
        (order, shape), (wanted_order, wanted_shape) = _rows_first(stored), _rows_first(_layout(layer))
        if stored[1]:
            tensor = self._graph.op("Transpose", tensor, perm=order)
        if shape != wanted_shape:
            tensor = self._graph.op("Reshape", tensor, ints(*wanted_shape))
        return self._graph.op("Transpose", tensor, perm=np.argsort(wanted_order).tolist()) if layer.axis else tensor


def _layout(layer: Layer) -> Layout:
    return layer.array.shape, layer.axis


def _rows_first(layout: Layout) -> tuple[list[int], list[int]]:
    """The permutation that brings the output channels to the front, and the shape that it gives."""
    shape, axis = layout
    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    return order, [shape[index] for index in order]
