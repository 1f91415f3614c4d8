"""What onnxruntime makes of the written graphs, read from its optimised graph and not from a clock."""

import numpy as np
import onnx
import pytest
from graphs import build, cnn, in_formats, inputs_for, kernels, mlp, normal, run, sqnr_db, transformer
from onnx import numpy_helper

GLUE = ["make_p", "make_s", "make_g", "make_f"]
UNPACKING = {"BitShift", "Mod", "Split", "Compress", "Expand"}


def fidelity_db(source, model):
    """The worse of the fused and the literal graph, on new inputs."""
    onnx.checker.check_model(model, full_check=True)
    feed = inputs_for(source, 32, seed=7)
    return min(sqnr_db(run(source, feed), run(model, feed, optimise)) for optimise in (True, False))


@pytest.mark.parametrize("compact", [None, "100%"])
@pytest.mark.parametrize(("weights", "least_db"), [("w8", 28), ("w7", 28), ("w5", 20), ("w3", 10), ("w~4.5", 20)])
def test_every_width_of_a_cnn_runs_on_the_fused_kernels(tmp_path, weights, least_db, compact):
    model = in_formats(cnn(), tmp_path, f"{weights}a8", integer_ops=GLUE, max_size=compact).model
    ran = kernels(model)
    assert (ran["QLinearConv"], ran["QGemm"], ran["QLinearAdd"], ran["QuantizeLinear"]) == (4, 1, 1, 1)
    assert not ran.keys() & {"DequantizeLinear", "Conv", "FusedConv", "Relu", *UNPACKING}
    assert fidelity_db(cnn(), model) > least_db


@pytest.mark.parametrize(
    ("dense", "table", "kernel"),
    [
        ("w8a8", "w8a32", "MatMulIntegerToFloat"),
        ("w~5a8", "w~5a32", "MatMulIntegerToFloat"),
        ("w6a8d", "w6a32", "MatMulIntegerToFloat"),
    ],
)
def test_a_transformer_runs_on_the_fused_kernels_with_one_copy_of_its_table(tmp_path, dense, table, kernel):
    result = in_formats(transformer(), tmp_path, {"*": dense, "embedding": table})
    ran = kernels(result.model)
    assert ran[kernel] == 4
    assert not ran.keys() & {"DequantizeLinear", "BitShift", "Compress"}
    assert result.report.quantized.bytes < 1.15 * (300 * 128 + 3 * 128 * 128)
    assert fidelity_db(transformer(), result.model) > 17


@pytest.mark.parametrize(("bits", "least_db"), [(2, 4), (4, 15), (8, 30)])
def test_blocked_weights_stay_packed_in_memory(tmp_path, bits, least_db):
    model = in_formats(mlp(), tmp_path, f"w{bits}b128a32").model
    assert kernels(model)["MatMulNBits"] == 2
    assert fidelity_db(mlp(), model) > least_db


def test_a_matmul_of_known_shape_does_not_fall_back_to_a_float_gemm(tmp_path):
    ran = kernels(in_formats(mlp(), tmp_path, "w8a8").model)
    assert ran["QGemm"] == ran["MatMulIntegerToFloat"] == 1
    assert "DequantizeLinear" not in ran


@pytest.mark.parametrize("source", [cnn, mlp])
def test_float_arithmetic_runs_the_float_models_own_kernels(tmp_path, source):
    assert kernels(in_formats(source(), tmp_path, "w4a32").model) == kernels(source())


def test_a_float_layer_between_integer_ones_is_not_quantized_behind_our_back(tmp_path):
    model = in_formats(cnn(), tmp_path, {"*": "w8a8", "make_b": "float"}, integer_ops=GLUE).model
    assert kernels(model)["QLinearConv"] == 3


def test_no_weight_can_saturate_an_x86_kernel(tmp_path):
    model = in_formats(cnn(), tmp_path, "w8a8").model
    codes = [numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == t.INT8 and len(t.dims) > 1]
    peaks = sorted(np.abs(array.astype(int)).max() for array in codes)
    assert peaks[:-1] == [64] * 4
    assert peaks[-1] > 100, "the depthwise kernel may use the whole range"


def test_a_bias_far_above_its_weights_does_not_overflow(tmp_path):
    weights = normal(16, 8, 3, 3) / 8 * np.where(np.arange(16) % 2, 1, 1e-9).astype(np.float32)[:, None, None, None]
    text = "g (float[n, 8, 5, 5] x) => (float[n, 16, 3, 3] y) { y = Conv (x, w, b) }"
    source = build(text, w=weights, b=np.full(16, 2, np.float32))
    assert fidelity_db(source, in_formats(source, tmp_path, "w8a8").model) > 30


def test_a_dynamic_result_does_not_depend_on_its_batch(tmp_path):
    model, x = in_formats(mlp(), tmp_path, "w8a8d").model, normal(2, 128) * np.array([[1], [100]], np.float32)
    np.testing.assert_allclose(run(model, {"x": x})[:1], run(model, {"x": x[:1]}), rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "format_", "least_db", "opset"),
    [
        ("nvidia-t4", "w8a8", 25, 17),
        ("nvidia-t4", "fp16", 50, 17),
        ("nvidia-h100", {"*": "fp8", "depthwise": "fp16"}, 18, 19),
        ("qualcomm-htp", "w4a8", 14, 21),
        ("qualcomm-htp", "w8a16", 35, 21),
        ("bismo-edge", "w5a5", 14, 17),
        ("bitfusion", "w8a4", 10, 17),
    ],
    ids=str,
)
def test_other_targets_formats_run_in_stock_onnxruntime(tmp_path, target, format_, least_db, opset):
    model = in_formats(cnn(), tmp_path, format_, target).model
    assert fidelity_db(cnn(), model) > least_db
    assert model.opset_import[0].version == opset


def test_tensorrt_gets_pairs_on_inputs_and_on_the_skip_branch_alone(tmp_path):
    graph = in_formats(cnn(), tmp_path, "w8a8", "nvidia-a100", ["make_s"], effort="fast").model.graph
    maker = {node.output[0]: node.op_type for node in graph.node}
    (residual,) = (node for node in graph.node if node.op_type == "Add")
    assert [maker[name] for name in residual.input] == ["Conv", "DequantizeLinear"]
    assert sum(node.op_type == "QuantizeLinear" for node in graph.node) == 5


@pytest.mark.parametrize("source", [cnn, mlp])
def test_twelve_bits_gain_their_24_db_on_the_float_kernels(tmp_path, source):
    feed, (eight, twelve) = (
        inputs_for(source(), 16),
        (in_formats(source(), tmp_path, f"w{n}a32", effort="fast") for n in (8, 12)),
    )
    coarse, fine = (sqnr_db(run(source(), feed), run(x.model, feed)) for x in (eight, twelve))
    assert (20 < fine - coarse < 28, kernels(twelve.model)) == (True, kernels(source()))
    assert twelve.path.stat().st_size < 0.48 * source().ByteSize()
