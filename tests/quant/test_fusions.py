"""A layer must reach the kernel of its format, whatever stands around it."""

import numpy as np
import onnx
import pytest
from graphs import build, cnn, in_formats, inputs_for, kernels, run, session_of, sqnr_db

LAYERS = {"Gemm": "Gemm ({x}, {w}, bias)", "MatMul": "MatMul ({x}, {w})"}
BETWEEN = ["Relu ({})", "Clip ({}, low, high)", "Identity ({})", "Mul ({}, high)", "Transpose <perm = [0, 1]> ({})"]
OWN_KERNELS = "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "MatMulNBits"


@pytest.mark.parametrize("formats", ["w8a8 w8a8 w8a8", "w8a8 w8a32 w8a8", "w8b128a32 w8a8 w8b128a32"])
@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_dense_layer_runs_on_the_kernel_of_its_format(tmp_path, layer, between, formats):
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
    session_of(model, save_to=str(optimised := tmp_path / "optimised.onnx"))
    order, feed = [node.op_type for node in onnx.load(optimised).graph.node], inputs_for(cnn(), 16, seed=7)
    assert order.index("MaxPool") < order.index("QuantizeLinear")
    assert sqnr_db(run(cnn(), feed), run(model, feed)) > 25
