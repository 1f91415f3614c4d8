"""A signed pair must load in stock onnxruntime, whatever moves its values afterwards."""

import numpy as np
import pytest
from graphs import build, in_formats, inputs_for, run, sqnr_db

MOVES = [
    "Transpose <perm = [0, 1, 3, 2]> ({})",
    "Reshape ({}, shape)",
    "Slice ({}, zero, far)",
    "MaxPool <kernel_shape = [1, 1]> ({})",
    "Identity ({})",
]


@pytest.mark.parametrize("end", ["Softmax (c)", "Identity (c)", "Conv (c, wy)"])
@pytest.mark.parametrize("second", MOVES)
@pytest.mark.parametrize("first", [MOVES[0], "Dropout ({})"])
def test_a_signed_file_at_opset_21_loads(tmp_path, first, second, end):
    text = f"""g (float[n, 16, 4, 4] x) => (float[n, 16, 4, 4] y) {{
        a = Conv (x, wa)
        b = {first.format("a")}
        c = {second.format("b")}
        y = {end}
    }}"""
    constants = {"shape": np.array([0, 16, 4, 4]), "zero": np.array([0]), "far": np.array([999])}
    source = build(text, 21, wa=(16, 16, 1, 1), wy=(16, 16, 1, 1), **constants)
    model, feed = in_formats(source, tmp_path, "w8a8", "ethos-u").model, inputs_for(source, 16, seed=7)
    assert sqnr_db(run(source, feed), run(model, feed)) > 20
