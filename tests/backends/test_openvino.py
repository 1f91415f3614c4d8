"""The written graphs mean the same in a second runtime."""

import numpy as np
import pytest
from graphs import as_proto, build, cnn, in_formats, inputs_for, loaded, mlp, run, sqnr_db, transformer

from onnxmpq.backends.openvino import import_openvino
from onnxmpq.graph.builder import Builder
from onnxmpq.quant.packing import store_packed

GLUE = ["make_p", "make_s", "make_g", "make_f"]


def in_openvino(model, feed):
    core = import_openvino().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return core.compile_model(core.read_model(as_proto(model).SerializeToString()), "CPU", settings)(feed)[0]


@pytest.mark.parametrize("shape", [(64, 144), (37, 13, 21)])
@pytest.mark.parametrize("bits", [*range(2, 9), 12])
def test_every_width_unpacks_exactly(bits, shape):
    codes = np.random.default_rng(bits).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
    graph = Builder(loaded(build("g (float[1] x) => (y) { y = Identity (x) }", 14)))
    stored = store_packed(graph, codes.astype(np.int8 if bits <= 8 else np.int16), bits)
    graph.op("Add", "x", graph.cast(stored, np.float32), output="y")
    for runtime in in_openvino, run:
        np.testing.assert_array_equal(runtime(graph.finish(), {"x": np.zeros(1, np.float32)}), codes)


def assert_alike(source, model):
    """The runtimes round activations differently. Where none is rounded, they differ by float arithmetic alone."""
    feed = inputs_for(source, 8, seed=7)
    rounds = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    assert sqnr_db(run(model, feed, optimise=False), in_openvino(model, feed)) > (30 if rounds else 80)


@pytest.mark.parametrize("compact", [None, "100%"])
@pytest.mark.parametrize(
    ("source", "formats"),
    [
        *((cnn, f"w{bits}a8") for bits in range(2, 9)),
        *((mlp, format_) for format_ in ("w3a8", "w5a8d", "w8a8d", "w6a32", "w12a32")),
        *((mlp, f"w{bits}b128a32") for bits in (4, 8)),
        (cnn, "w12a32"),
        (transformer, {"*": "w5a8", "embedding": "w5a32"}),
        (transformer, {"*": "w7a8d", "embedding": "w7a32"}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_the_cpus_formats(tmp_path, source, formats, compact):
    glue = GLUE if source is cnn and formats.endswith("a8") else ()
    assert_alike(source(), in_formats(source(), tmp_path, formats, "cpu", glue, max_size=compact, effort="fast").model)


@pytest.mark.parametrize(
    ("target", "formats"),
    [
        ("bismo-edge", "w5a5"),
        ("bitfusion", "w2a4"),
        ("qualcomm-htp", "w4a8"),
        ("qualcomm-htp", "w8a16"),
        ("nvidia-t4", "w8a8"),
        ("nvidia-h100", {"*": "fp8", "depthwise": "fp16"}),
    ],
    ids=str,
)
def test_other_targets_formats(tmp_path, target, formats):
    assert_alike(cnn(), in_formats(cnn(), tmp_path, formats, target, effort="fast").model)


@pytest.mark.parametrize(
    ("source", "formats"),
    [
        (mlp, "w2b128a32"),
        (cnn, "w~4a8"),
        (mlp, "w~3a8"),
        (mlp, "w~5a32"),
        (transformer, {"*": "w~5a8d", "embedding": "w~5a32"}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_coded_weights_and_blocks_of_two_bits_are_refused_and_never_misread(tmp_path, source, formats):
    model = in_formats(source(), tmp_path, formats).model
    with pytest.raises(RuntimeError):
        in_openvino(model, inputs_for(source(), 2))
