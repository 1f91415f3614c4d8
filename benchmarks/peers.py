"""Run another quantizer, set up as its own documentation advises for this CPU.

    python peers.py RECIPE MODEL DATA OUT

This imports nothing of onnxmpq's, so it can run in the peer's own environment.
"""

import os
import platform
import sys
import time
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}  # the second turns NNCF's telemetry off

import numpy as np
import onnx

SAMPLES = 128
SENSITIVITY_SAMPLES = 16
SATURATES = platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()

Feeds = list[dict[str, np.ndarray]]


def read_feeds(data: Path) -> Feeds:
    if data.is_dir():
        return [dict(np.load(file)) for file in sorted(data.glob("*.npz"))[:SAMPLES]]
    arrays = dict(np.load(data))
    return [{name: values[row : row + 1].copy() for name, values in arrays.items()} for row in range(SAMPLES)]


def is_text(feeds: Feeds) -> bool:
    return any(values.dtype.kind == "i" for values in feeds[0].values())


def onnxruntime_int8(model: Path, feeds: Feeds, out: Path, static: bool) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return feeds.pop() if feeds else None

    quantization.quant_pre_process(model, prepared := out.with_suffix(".prepared"), skip_symbolic_shape=True)
    weights = {"per_channel": True, "reduce_range": SATURATES, "weight_type": quantization.QuantType.QInt8}
    if static:
        quantization.quantize_static(prepared, out, Reader(), activation_type=quantization.QuantType.QUInt8, **weights)
    else:
        quantization.quantize_dynamic(prepared, out, **weights)
    prepared.unlink()


def untied(path: Path) -> onnx.ModelProto:
    """With each transposed weight stored as such, since the int4 quantizers cannot see through a Transpose."""
    model = onnx.load(path)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Transpose" and node.input[0] in weights]:
        values = onnx.numpy_helper.to_array(weights[node.input[0]]).transpose(*(x.ints for x in node.attribute))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
        model.graph.node.remove(node)
    return model


def onnxruntime_int4(model: Path, feeds: Feeds, out: Path) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    settings = nbits.DefaultWeightOnlyQuantConfig(
        block_size=32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer = nbits.MatMulNBitsQuantizer(untied(model), algo_config=settings)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def nncf_int8(model: Path, feeds: Feeds, out: Path) -> None:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if is_text(feeds) else None
    settings = {"preset": nncf.QuantizationPreset.MIXED, "subset_size": len(feeds), "model_type": kind}
    onnx.save(nncf.quantize(onnx.load(model), nncf.Dataset(feeds), **settings), out)


def nncf_int4(model: Path, feeds: Feeds, out: Path) -> None:
    import nncf

    source = onnx.version_converter.convert_version(untied(model), 21)
    source.ir_version = max(source.ir_version, 10)
    settings = {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 64}
    onnx.save(nncf.compress_weights(source, **settings), out)


def _aimet_simulation(model: Path, feeds: Feeds) -> object:
    import aimet_onnx
    import onnxsim

    simplified = onnxsim.simplify(onnx.load(model))[0]
    return aimet_onnx.QuantizationSimModel(simplified, param_type="int4", activation_type="int8", dummy_input=feeds[0])


def aimet_w4(model: Path, feeds: Feeds, out: Path) -> None:
    """Sequential MSE on a quarter of the samples, in batches of 8."""
    import aimet_onnx

    batches = [{x: np.concatenate([f[x] for f in feeds[i : i + 8]]) for x in feeds[0]} for i in range(0, SAMPLES, 8)]
    simulation = _aimet_simulation(model, feeds)
    aimet_onnx.apply_seq_mse(simulation, batches[: len(batches) // 4])
    simulation.compute_encodings(batches)
    onnx.save(simulation.to_onnx_qdq(export_int32_bias=True, prequantize_constants=True), out)


def aimet_sensitivity(model: Path, feeds: Feeds, out: Path) -> None:
    """Writes the seconds that the analysis alone takes, for each layer in its one format."""
    import aimet_onnx
    import onnxruntime
    from aimet_onnx.utils import make_psnr_eval_fn

    simulation, feeds = _aimet_simulation(model, feeds), feeds[:SENSITIVITY_SAMPLES]
    simulation.compute_encodings(feeds)
    start = time.perf_counter()
    score = make_psnr_eval_fn(onnxruntime.InferenceSession(model), feeds, output_indices=0)
    layers = aimet_onnx.analyze_per_layer_sensitivity(simulation, score)
    out.write_text(str((time.perf_counter() - start) / len(layers)))


RECIPES = {
    "ort-static": lambda *given: onnxruntime_int8(*given, static=True),
    "ort-dynamic": lambda *given: onnxruntime_int8(*given, static=False),
    "ort-int4": onnxruntime_int4,
    "nncf-int8": nncf_int8,
    "nncf-int4": nncf_int4,
    "aimet-w4": aimet_w4,
    "aimet-sensitivity": aimet_sensitivity,
}

if __name__ == "__main__":
    recipe, model, data, out = sys.argv[1], *map(Path, sys.argv[2:])
    RECIPES[recipe](model, read_feeds(data), out)
