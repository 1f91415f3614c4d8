import tracemalloc

import numpy as np
import pytest
from graphs import build, cnn, inputs_for, loaded, mlp, normal, run, transformer
from scipy.special import rel_entr, softmax
from scipy.stats import spearmanr

import onnxmpq
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Grid, Levels
from onnxmpq.quant.encoding import Range, round_nearest
from onnxmpq.sensitivity.calibration import calibrate
from onnxmpq.sensitivity.entropy import best_clip
from onnxmpq.sensitivity.ranges import RangeHistogram


def table(model, **options):
    found = onnxmpq.diagnose(model, inputs_for(model, 64), bits=[4, 6, 8], **options)
    return {(x["name"], column): price for x in found["layers"] for column, price in x["sensitivity"].items()}


@pytest.mark.parametrize(
    ("model", "task"), [(cnn, "classify"), (cnn, "tensor"), (transformer, "next-token"), (mlp, "embed")]
)
def test_gradient_prices_match_the_measured_ones(model, task):
    gradient, measured = (np.array([*table(model(), task=task, method=m).values()]) for m in ("gradient", "measured"))
    assert spearmanr(gradient, measured)[0] > 0.95
    assert np.median(np.abs(np.log(gradient / measured))) < 0.3


@pytest.mark.parametrize("metric", ["kl", "mse", "sqnr"])
def test_the_measured_method_is_what_onnxruntime_gives_for_one_changed_layer(metric):
    text, weights = "g (float[n, 32] x) => (float[n, 8] y) { h = MatMul (x, a) y = MatMul (h, b) }", normal(32, 16) / 6
    source = build(text, a=weights, b=(16, 8))
    feed = inputs_for(source, 64)
    (encoding,) = round_nearest(weights.T, [Grid(8)])
    want, got = run(source, feed), run(build(text, a=encoding.values().T, b=(16, 8)), feed)
    expected = {
        "kl": rel_entr(softmax(want.astype(float), 1), softmax(got.astype(float), 1)).sum(1).mean(),
        "mse": np.square(got - want).mean(),
        "sqnr": 10 * np.log10(np.square(got - want).sum() / np.square(want).sum()),
    }
    assert table(source, method="measured", metric=metric)["make_h", "w8"] == pytest.approx(expected[metric], rel=0.02)


def test_layers_before_an_operator_with_no_rule_are_measured():
    text = "g (float[n, 32] x) => (float[n, 8] y) { h = MatMul (x, a) t = Atan (h) y = MatMul (t, b) }"
    model = build(text, a=(32, 16), b=(16, 8))
    first, second = onnxmpq.diagnose(model, inputs_for(model, 32), bits=[4])["layers"]
    assert "Atan" in first["measured_because"]
    assert second["measured_because"] is None
    assert (
        first["sensitivity"]
        == onnxmpq.diagnose(model, inputs_for(model, 32), bits=[4], method="measured")["layers"][0]["sensitivity"]
    )


def test_a_gradient_that_overflows_gives_way_to_measuring():
    text = "g (float[n, 32] x) => (float[n, 8] y) { h = MatMul (x, a) r = Relu (h) p = Pow (r, e) y = MatMul (p, b) }"
    model = build(text, a=(32, 16), e=np.float32(0.7), b=(16, 8))
    gradient, measured = (table(model, method=method, samples=16) for method in ("gradient", "measured"))
    assert gradient == measured


def test_a_range_leaves_out_outliers_that_nothing_depends_on():
    histogram, rng, draws = RangeHistogram(Range(-4, 40)), np.random.default_rng(0), []
    for _ in range(200):
        x, g = np.clip(rng.standard_normal(2000, np.float32), -4, 4), rng.standard_normal(2000, np.float32)
        x[0], g[0] = 40, 0
        histogram.add(x, g)
        draws.append((x, g))
    chosen, price = histogram.price(Levels())
    assert chosen.high < 6
    assert price == pytest.approx(
        0.5 * np.mean([(g @ (chosen.rounded(x, Levels()) - x)) ** 2 for x, g in draws]), rel=0.25
    )


def test_divergence_clips_a_thin_tail_and_keeps_a_flat_histogram():
    values = np.abs(np.append(normal(100_000), 30))
    assert 0.05 < best_clip(np.histogram(values, 2048)[0], 16) < 0.3
    assert best_clip(np.full(2048, 100), 16) == 1


def test_calibration_is_exact_and_its_memory_does_not_grow():
    model, x = loaded(cnn()), normal(400, 8, 12, 12)
    samples, peaks = [Sample(index, lambda i: {"x": x[i : i + 1]}) for index in range(len(x))], []
    for count in 40, 400:
        tracemalloc.start()
        seen = calibrate(model, {"x": 1, "a1": 1}, samples[:count])[0]["x"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + x[:40].nbytes
    np.testing.assert_array_equal(seen.high, x.max(axis=(0, 2, 3)))
    np.testing.assert_allclose(seen.power, np.square(x).mean(axis=(0, 2, 3)), rtol=1e-4)
