"""A layer must reach the kernel of its format, whatever stands around it."""

import numpy as np
import onnxruntime
import pytest
from graphs import build, cnn, in_formats, inputs_for, kernels, optimised_nodes, run, session_of, sqnr_db
from packaging.version import Version

LAYERS = {"Gemm": "Gemm ({x}, {w}, bias)", "MatMul": "MatMul ({x}, {w})"}
BETWEEN = ["Relu ({})", "Clip ({}, low, high)", "Identity ({})", "Mul ({}, high)", "Transpose <perm = [0, 1]> ({})"]
OWN_KERNELS = "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "MatMulNBits"


@pytest.mark.parametrize("formats", ["w8a8 w8a8 w8a8", "w8a8 w8a32 w8a8", "w8b128a32 w8a8 w8b128a32"])
@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_dense_layer_runs_on_the_kernel_of_its_format(tmp_path, layer, between, formats):
    if between.startswith("Transpose") and Version(onnxruntime.__version__) < Version("1.32"):
        pytest.skip("earlier onnxruntimes take this Transpose for a real one, in the float model too")
    first, second, third = (LAYERS[layer].format(x=x, w=w) for x, w in [("x", "wa"), ("p", "wb"), ("q", "wc")])
    text = f"""g (float[n, 128] x) => (float[n, 128] y) {{
        a = {first}
        p = {between.format("a")}
        b = {second}
        q = {between.format("b")}
        c = {third}
        y = Add (c, q)
    }}"""
    weights = dict.fromkeys(["wa", "wb", "wc"], (128, 128))
    source = build(text, **weights, bias=(128,), low=np.float32(-1), high=np.float32(2))
    model = in_formats(source, tmp_path, dict(zip(["make_a", "make_b", "make_c"], formats.split(), strict=True))).model
    ran, feed = kernels(model), inputs_for(source, 16, seed=7)
    assert sum(ran[name] for name in OWN_KERNELS) == 3 - formats.count("w8a32")
    assert sqnr_db(run(source, feed), run(model, feed)) > 25


@pytest.mark.parametrize("integer_ops", [[], ["make_p"]])
def test_a_pool_after_a_float_convolution_stays_on_the_float_kernel(tmp_path, integer_ops):
    model = in_formats(cnn(), tmp_path, {"*": "w8a8", "make_a": "float"}, integer_ops=[*integer_ops, "make_s"]).model
    order, feed = [node.op_type for node in optimised_nodes(model)], inputs_for(cnn(), 16, seed=7)
    assert order.index("MaxPool") < order.index("QuantizeLinear")
    assert sqnr_db(run(cnn(), feed), run(model, feed)) > 25


def test_a_pool_between_pairs_that_no_integer_convolution_feeds_stays_on_the_float_kernel(tmp_path):
    text = """g (float[n, 16, 8, 8] x) => (float[n, 16, 4, 4] y) {
        a = Conv (x, wa)
        b = Conv (x, wb)
        c = Concat <axis = 1> (a, b)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        y = Conv (p, wy)
    }"""
    source = build(text, wa=(16, 16, 1, 1), wb=(16, 16, 1, 1), wy=(16, 32, 1, 1))
    model = in_formats(source, tmp_path, {"*": "float", "make_y": "w8a8"}, integer_ops=["make_c", "make_p"]).model
    nodes = optimised_nodes(model)
    (pool,) = (node for node in nodes if "MaxPool" in node.op_type)
    makers = {node.output[0]: node.op_type for node in nodes}
    assert makers[pool.input[0]] in ("Max", "ReorderInput")
    feed = inputs_for(source, 16, seed=7)
    assert sqnr_db(run(source, feed), run(model, feed)) > 25


def test_a_shape_is_read_without_converting_the_values(tmp_path):
    text = """g (float[n, 16, 8, 8] x) => (float[n, 16, 8, 8] y, int64[4] size) {
        a = Conv (x, wa)
        size = Shape (a)
        y = Conv (a, wy)
    }"""
    source = build(text, wa=(16, 16, 1, 1), wy=(16, 16, 1, 1))
    model = in_formats(source, tmp_path, "w8a8").model
    assert (kernels(model)["QLinearConv"], kernels(model)["DequantizeLinear"]) == (2, 1)
    assert session_of(model).run(["size"], inputs_for(source, 3))[0].tolist() == [3, 16, 8, 8]
