import numpy as np
import pytest
from graphs import build, inputs_for, mlp, normal, run, sqnr_db

import onnxmpq
from onnxmpq.data.dataset import Dataset
from onnxmpq.hardware.target import load_target
from onnxmpq.prepare.calibration import Calibration
from onnxmpq.prepare.given import open_model, prepare


def routed():
    """Rows whose first value is positive also go to an expert."""
    text = """routed (float[count, 128] x) => (float[count, 128] y) {
        usual = Gemm (x, w, b)
        first = Gather <axis = 1> (x, zero)
        chosen = Greater (first, nought)
        places = NonZero (chosen)
        rows = Transpose (places)
        own = GatherND (x, rows)
        wide = Gemm (own, up, bup)
        active = Relu (wide)
        extra = Gemm (active, down, bdown)
        y = ScatterND (usual, rows, extra)
    }"""
    weights = {"w": (128, 128), "b": (128,), "up": (128, 256), "bup": (256,), "down": (256, 128), "bdown": (128,)}
    return build(text, zero=np.int64(0), nought=np.float32(0), **weights)


def feeds(reaching):
    """One row of each of these samples reaches the expert."""
    x = normal(24, 20, 128)
    x[:, :, 0] = -abs(x[:, :, 0])
    x[reaching, 0, 0] = 1
    return list(x)


def on_the_experts_path(result):
    x = normal(200, 128, seed=1)
    x[:, 0] = abs(x[:, 0])
    return sqnr_db(run(routed(), {"x": x}), run(result.model, {"x": x}))


@pytest.mark.parametrize("reaching", [[], [1], [5], [1, 5, 9, 13]])
@pytest.mark.parametrize("options", [{"target": "nvidia-t4"}, {"minimize": "size", "max_error": 0.02}])
def test_an_expert_that_few_rows_reach_holds_on_fresh_ones(reaching, options):
    result = onnxmpq.quantize(routed(), feeds(reaching), task="tensor", **{"target": "raspberry-pi-5"} | options)
    assert on_the_experts_path(result) > 35


def test_a_target_without_float_still_gets_a_file(tmp_path):
    data = feeds([1, 5, 9])
    assert on_the_experts_path(onnxmpq.quantize(routed(), data, task="tensor", target="ethos-u")) > 23
    target, given = load_target("ethos-u"), prepare(open_model(routed(), tmp_path), Dataset(data))
    (note,) = Calibration(given, [target.graph]).plain.rarity_notes(target)
    assert "'make_wide', 'make_extra', so their ranges are guesses" in note


@pytest.mark.parametrize("count", [4, 16])
def test_few_samples_in_all_make_no_layer_rare(count):
    result = onnxmpq.quantize(mlp(), inputs_for(mlp(), count), target="bismo-edge", bits=[4], max_size="50%")
    assert {layer.weight_bits for layer in result.report.layers} == {4}
