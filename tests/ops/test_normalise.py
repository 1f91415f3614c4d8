from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import build, loaded, normal, run, transformer

from onnxmpq import InputError
from onnxmpq.graph.load import load
from onnxmpq.graph.save import save, with_short_names
from onnxmpq.ops import find_layers

VARIANCE = np.linspace(0.5, 2, 8, dtype=np.float32)
CASES = {
    "batch norm and scale after a convolution, at opset 9": (
        "(float[2, 4, 5, 5] x) => (y) { c = Conv (x, w) n = BatchNormalization (c, g, b, m, v) y = Mul (n, s) }",
        {"opset": 9, "w": (8, 4, 3, 3), "g": (8,), "b": (8,), "m": (8,), "v": VARIANCE, "s": (8, 1, 1)},
        {"Conv": 1},
    ),
    "batch norm after a transposed convolution": (
        "(float[2, 4, 5, 5] x) => (y) { c = ConvTranspose (x, w, b) y = BatchNormalization (c, g, b, m, v) }",
        {"w": (4, 8, 2, 2), "g": (8,), "b": (8,), "m": (8,), "v": VARIANCE},
        {"ConvTranspose": 1},
    ),
    "a convolution that two nodes read": (
        "(float[2, 4, 5, 5] x) => (y) { c = Conv (x, w) n = Mul (c, s) y = Add (c, n) }",
        {"w": (8, 4, 3, 3), "s": (8, 1, 1)},
        {"Conv": 1, "Mul": 1, "Add": 1},
    ),
    "a chain of constants": (
        "(float[2, 6] x) => (y) { i = Identity (w) f = Cast <to = 1> (i) t = Transpose (f) y = MatMul (x, t) }",
        {"w": normal(8, 6).astype(np.float16)},
        {"MatMul": 1},
    ),
    "every attribute of Gemm": (
        "(float[6, 2] x) => (y) { y = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = 2.0> (x, w, b) }",
        {"w": (6, 6), "b": (1, 6)},
        {"Transpose": 1, "Gemm": 1},
    ),
    "a Gemm that adds a matrix": (
        "(float[2, 6] x) => (y) { y = Gemm <beta = 2.0> (x, w, x) }",
        {"w": (6, 6)},
        {"Identity": 1, "Gemm": 1, "Mul": 1, "Add": 1},
    ),
    "a spatial mean": (
        "(float[2, 4, 5, 5] x) => (y) { c = Conv (x, w) r = Relu (c) "
        "y = ReduceMean <axes = [-1, -2], keepdims = 0> (r) }",
        {"w": (8, 4, 3, 3)},
        {"Conv": 1, "Relu": 1, "GlobalAveragePool": 1, "Flatten": 1},
    ),
}


@pytest.mark.parametrize(("text", "weights", "left"), CASES.values(), ids=CASES)
def test_the_function_is_unchanged(text, weights, left):
    source = build(f"g {text}", **weights)
    model = loaded(source)
    feed = {"x": normal(*(d.dim_value for d in source.graph.input[0].type.tensor_type.shape.dim))}
    assert Counter(node.op_type for node in model.nodes) == left
    assert len(find_layers(model)) == 1
    np.testing.assert_allclose(run(model, feed), run(source, feed), atol=1e-5)
    np.testing.assert_array_equal(run(with_short_names(model, []), feed), run(model, feed))


def test_a_table_and_its_transposed_copy_share_a_store():
    layers = {layer.name: layer for layer in find_layers(loaded(transformer()))}
    assert layers["make_y"].store == layers["make_e"].store != layers["make_q"].store
    assert (layers["make_e"].kind, layers["make_u"].bias, layers["make_u"].output) == ("embedding", "bu", "u1")


def test_unnamed_nodes_get_distinct_names():
    source = transformer()
    for node in source.graph.node:
        node.name = ""
    assert len({layer.name for layer in find_layers(loaded(source))} - {""}) == 5


@pytest.fixture
def external(tmp_path):
    (tmp_path / "inner").mkdir()
    onnx.save(transformer(), path := tmp_path / "inner/model.onnx", save_as_external_data=True, location="weights.bin")
    return path


def test_external_data_is_read_and_counted(external):
    source = load(external)
    assert source.bytes == sum(file.stat().st_size for file in external.parent.iterdir())
    np.testing.assert_array_equal(source.model.weights["table"], normal(300, 128) / 8)


def test_external_data_stays_in_the_models_folder(external):
    weights = external.with_name("weights.bin")
    weights.symlink_to(weights.rename(external.parent.parent / "elsewhere.bin"))
    with pytest.raises(InputError, match="outside its folder"):
        load(external)


def test_external_data_may_lie_where_the_models_own_link_leads(external):
    (blobs := external.parent.parent / "blobs").mkdir()
    for file, blob in (external, "b2"), (weights := external.with_name("weights.bin"), "a1"):
        file.symlink_to(file.rename(blobs / blob))
    source = load(external)
    assert (source.parts, source.files) == ({"model.onnx": external, "weights.bin": weights}, set(blobs.iterdir()))
    np.testing.assert_array_equal(source.model.weights["table"], normal(300, 128) / 8)

    (blobs / "a1").symlink_to((blobs / "a1").rename(blobs.parent / "elsewhere.bin"))
    with pytest.raises(InputError, match="outside its folder"):
        load(external)


def test_external_data_of_four_bits_is_read(tmp_path):
    codes = (np.arange(4095) % 16 - 8).astype(ml_dtypes.int4)
    model = build("g (float x) => (y) { y = DequantizeLinear (w, x) }", 21, w=codes)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    np.testing.assert_array_equal(load(path).model.weights["w"], codes)


@pytest.mark.parametrize(("keep", "message"), [(None, "weights.bin is missing"), (1000, "cannot be read")])
def test_lost_external_data_is_named(external, keep, message):
    weights = external.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:keep]) if keep else weights.unlink()
    with pytest.raises(InputError, match=message):
        load(external)


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxmpq.graph.save.MAX_INLINE_BYTES", 1000)
    size, feed = save(loaded(transformer()), tmp_path / "model.onnx"), {"ids": np.arange(5)[None]}
    assert (
        size == sum(file.stat().st_size for file in tmp_path.iterdir()) > 50 * (tmp_path / "model.onnx").stat().st_size
    )
    np.testing.assert_allclose(run(onnx.load(tmp_path / "model.onnx"), feed), run(transformer(), feed), atol=1e-4)
