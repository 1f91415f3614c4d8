"""The written model is the user's: in what it computes, and in what it takes."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from graphs import build, cnn, in_formats, inputs_for, mlp, normal, run, sqnr_db
from onnx import helper

import onnxmpq
from onnxmpq.ops import normalise

TWO_NORMS = """g (float[n, 4, 6, 6] x) => (float[n, 8, 6, 6] y) {
    a = Conv (x, wa)  b = Mul (a, s)  r = Relu (b)  c = Conv (r, wc)  y = Mul (c, s)
}"""


def test_a_sound_model_is_normalised_whole(given_of):
    assert given_of(cnn(), 16, task="classify").notes == []


def test_only_the_node_that_a_pass_gets_wrong_is_left_as_it_was(given_of, monkeypatch):
    def faulty(model, node, *sizes):
        found = sound(model, node, *sizes)
        return (found[0] * 1.01, found[1]) if found and node.name == "make_b" else found

    sound, source = normalise._affine, build(TWO_NORMS, wa=(8, 4, 1, 1), wc=(8, 8, 1, 1), s=(8, 1, 1))
    monkeypatch.setattr(normalise, "_affine", faulty)
    given, feed = given_of(source, 16), inputs_for(source, 2, seed=3)
    assert [node.op_type for node in given.model.nodes] == ["Conv", "Mul", "Relu", "Conv"]
    np.testing.assert_allclose(run(given.model, feed), run(source, feed), atol=1e-5)
    assert ["make_b" in note for note in given.notes] == [True]


def test_a_pass_that_breaks_the_graph_is_left_out(given_of, monkeypatch):
    monkeypatch.setattr(normalise, "_evaluate", lambda *_: [np.zeros((3, 3), np.float32)])
    source = build("g (float[n, 8] x) => (float[n, 8] y) { t = Neg (w) a = Gemm (x, t) y = Relu (a) }", w=(8, 8))
    given, feed = given_of(source, 16), inputs_for(source, 2)
    np.testing.assert_allclose(run(given.model, feed), run(source, feed), atol=1e-5)
    assert given.notes


def test_a_conversion_that_changes_the_function_is_refused_by_its_node(given_of, monkeypatch):
    def relabelled(model, opset):
        shell = onnx.ModelProto.FromString(model.shell.SerializeToString())
        shell.opset_import[0].version = opset
        return replace(model, shell=shell)

    monkeypatch.setattr(normalise, "at_least", relabelled)
    text = "g (float[n, 4, 8] x) => (float[n, 4, 8] y) { s = Softmax (x) y = MatMul (s, w) }"
    with pytest.raises(onnxmpq.InputError, match="first at Softmax 'make_s'"):
        given_of(build(text, 11, w=(8, 8)), 16)


def test_an_output_left_to_chance_is_no_fault_of_the_normalised_model(given_of):
    text = """g (float[n, 8] x) => (float[n, 8] y, int32[n, 9] z) {
        y = MatMul (x, w)  z = Multinomial <sample_size = 9> (y)
    }"""
    assert given_of(build(text, w=(8, 8)), 16).notes == []


def listing(model, names):
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in names]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors)
    return model


def tunable(opset=17):
    text = """g (float[n, 128] x) => (float[n, 4] y) {
        a = Gemm (x, w, b)  t = Transpose (head)  h = MatMul (a, t)  half = Mul (heat, two)  y = Mul (h, half)
    }"""
    scalars = {"heat": np.float32(0.5), "two": np.float32(2), "unread": np.float32(1)}
    return build(text, opset, w=(128, 128), b=(128,), head=(4, 128), **scalars)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("names", [["heat", "unread"], ["b", "heat"], ["head"]], ids=str)
def test_overridable_initializers_stay_inputs(names, opset):
    source = listing(tunable(opset), names)
    written = onnxmpq.quantize(source, normal(48, 128), max_size="40%", effort="fast").model
    onnx.checker.check_model(written, full_check=True)
    assert written.graph.input == source.graph.input
    overrides = {"heat": np.array(3, np.float32), "b": normal(128), "head": normal(4, 128)}
    feed = {"x": normal(8, 128, seed=1)}
    for given in feed, feed | {name: overrides[name] for name in names if name in overrides}:
        assert sqnr_db(run(source, given), run(written, given)) > 20


def test_an_export_that_lists_every_weight_still_shrinks():
    source = listing(tunable(), ["w", "b", "head", "heat"])
    result = onnxmpq.quantize(source, normal(48, 128), max_size="40%", effort="fast")
    assert [value.name for value in result.model.graph.input] == ["x", "heat"]
    assert result.path.stat().st_size < 0.4 * source.ByteSize()
    assert any("constants: 'w', 'b', 'head'" in note for note in result.report.notes)


@pytest.mark.parametrize("format_", ["float", "w8a32"])
def test_a_gain_that_broadcasts_its_input_stays_where_it_is(tmp_path, format_):
    text = "g (float[n, 1] x) => (float[n, 32] y) { m = Mul (x, f) y = MatMul (m, w) }"
    source, feed = build(text, f=(64,), w=(64, 32)), {"x": normal(5, 1)}
    assert sqnr_db(run(source, feed), run(in_formats(source, tmp_path, format_).model, feed)) > 35


def test_nodes_that_the_converter_adds_are_steps_of_their_own():
    text = """g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y, float[1, 8, 6, 6] z) {
        a = Conv (x, w)  y = Softmax (a)  b = Conv (a, v)  z = Softmax (b)
    }"""
    source, data = build(text, 11, w=(8, 8, 1, 1), v=(8, 8, 1, 1)), normal(48, 8, 6, 6)
    result = onnxmpq.quantize(source, data, target="ethos-u", max_error=0.1)
    allocation = result.path.with_name("allocation.json")
    assert "" not in json.loads(allocation.read_text())["integer_ops"]
    assert sqnr_db(run(source, {"x": data[:1]}), run(result.model, {"x": data[:1]})) > 20
    again = onnxmpq.quantize(source, data, target="ethos-u", max_error=0.1, allocation=allocation)
    assert again.path.read_bytes() == result.path.read_bytes()


HEAD = """c = Conv <pads = [1, 1, 1, 1]> (r, wc, bc)  c1 = Relu (c)  d = Conv <group = 16, strides = [2, 2]> (c1, wd)
    u = ConvTranspose <strides = [2, 2]> (d, wu)  p = GlobalAveragePool (u)  f = Flatten (p)  m = Gemm (f, wm)
    e = Gather (table, ids)  y = Add (m, e)"""
REGIONS = {
    "given": "r = Identity (x)  ids = Identity (kinds)",
    "found": """s = ReduceMean <axes = [1, 2, 3], keepdims = 0> (x)  k = Greater (s, least)
        r = Compress <axis = 0> (x, k)  ids = Compress <axis = 0> (kinds, k)""",
}


@pytest.mark.parametrize("options", [{}, {"effort": "max", "minimize": "size"}, {"calibrator": "kl"}], ids=str)
@pytest.mark.parametrize("regions", REGIONS)
def test_most_feeds_may_leave_the_layers_with_nothing_to_do(regions, options, monkeypatch):
    monkeypatch.setattr("onnxmpq.tune.refinement.EPOCHS", 1)
    monkeypatch.setattr("onnxmpq.tune.refinement.VARIATIONS", 2)
    weights = {"wc": (16, 8, 3, 3), "bc": (16,), "wd": (16, 1, 2, 2), "wu": (16, 16, 2, 2), "wm": (16, 32)}
    text = f"g (float[n, 8, 6, 6] x, int64[n] kinds) => (float[k, 32] y) {{ {REGIONS[regions]} {HEAD} }}"
    source = build(text, table=(40, 32), least=np.float32(-1), **weights)

    def feed(seed, full):
        count = 3 if full or regions == "found" else 0
        return {"x": normal(count, 8, 6, 6, seed=seed) - (0 if full else 2), "kinds": np.arange(count) + seed % 30}

    data = [feed(seed, seed % 3 == 0) for seed in range(72)]
    written = (result := onnxmpq.quantize(source, data, max_error=0.005, **options)).model
    assert result.report.layers[0].macs == 3 * 36 * 16 * 72, "costs are those of a feed with work in it"
    assert run(written, feed(99, False)).shape == (0, 32)
    assert sqnr_db(run(source, feed(99, True)), run(written, feed(99, True))) > 15


def test_an_allocation_that_took_an_overridable_weight_for_a_layer_still_replays(tmp_path):
    model = mlp()
    model.graph.input.append(helper.make_tensor_value_info("wb", onnx.TensorProto.FLOAT, (256, 32)))
    (path := tmp_path / "allocation.json").write_text('{"format": 1, "layers": {"make_a": "w8a8", "make_b": "w8a8"}}')
    report = onnxmpq.quantize(model, inputs_for(model, 32), allocation=path, target="nvidia-t4").report
    assert [(layer.name, layer.format) for layer in report.layers] == [("make_a", "w8a8")]


def test_a_model_of_links_into_a_cache_is_released_whole(tmp_path):
    for name in "snapshot", "blobs":
        (tmp_path / name).mkdir()
    onnx.save(mlp(), path := tmp_path / "snapshot" / "model.onnx", save_as_external_data=True, location="weights")
    for blob, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(blob)))
    onnxmpq.quantize(path, data := inputs_for(mlp(), 32), target="nvidia-t4", registry=tmp_path / "releases")
    assert onnxmpq.audit(tmp_path / "releases", data)["status"] == "ok"
