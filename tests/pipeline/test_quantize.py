"""The promises of a run, checked on the file with inputs that the run never saw."""

import json

import numpy as np
import onnx
import pytest
from graphs import build, cnn, inputs_for, kernels, mlp, normal, run, sqnr_db, transformer
from scipy.special import rel_entr, softmax

import onnxmpq
from onnxmpq.goals import Check
from onnxmpq.resources import bundled
from onnxmpq.runtime.timing import Timing
from onnxmpq.tune.evaluator import Evaluator


def quantize(source, **options):
    return onnxmpq.quantize(source, inputs_for(source, 96), **options)


def outputs(source, result):
    feed = inputs_for(source, 128, seed=9)
    return run(source, feed), run(result.model, feed)


def kl(source, result):
    return rel_entr(*(softmax(y.astype(float), -1) for y in outputs(source, result))).sum(-1).mean()


@pytest.mark.parametrize(("source", "task"), [(cnn, "classify"), (transformer, "next-token"), (mlp, "classify")])
def test_the_default_goal_holds_and_the_interface_is_kept(source, task):
    model = source()
    model.doc_string = "Élan"
    onnx.helper.set_model_props(model, {"classes": "猫"})
    result = quantize(model)
    written, report = result.model, result.report
    assert (report.task, {layer.weight_bits for layer in report.layers}) == (task, {8})
    assert report.quantized.bytes == result.path.stat().st_size < 0.4 * model.ByteSize()
    assert sqnr_db(*outputs(model, result)) > 22
    assert report.quantized.error == pytest.approx(kl(model, result), rel=0.6)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert (written.doc_string, written.metadata_props) == (model.doc_string, model.metadata_props)


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("search", ["ilp", "evoq", "haq", "quide", "uniform"])
def test_every_search_keeps_a_size_budget(search, effort, monkeypatch):
    monkeypatch.setattr("onnxmpq.search.haq.EPISODES", 40)
    result = quantize(transformer(), max_size="11%", search=search, effort=effort, minimize="error")
    assert result.report.checks[0].met
    assert result.met == (result.report.quantized.agreement >= 80 and result.report.quantized.sqnr_db >= 10)
    assert result.path.stat().st_size <= 0.11 * transformer().ByteSize()
    feed = inputs_for(transformer(), 64, 1)
    assert sqnr_db(run(transformer(), feed), run(onnx.load(result.path), feed)) > 8


def test_more_bytes_buy_less_error():
    errors = [kl(mlp(), quantize(mlp(), max_size=size, minimize="error")) for size in ("13%", "17%", "22%")]
    assert errors[0] > 2 * errors[1] > 4 * errors[2]


def test_a_quality_goal_is_spent_on_size():
    tight, loose = (quantize(mlp(), max_error=error, minimize="size") for error in (0.001, 0.02))
    assert 0.0005 < kl(mlp(), tight) < 0.0013
    assert loose.report.quantized.bytes < 0.8 * tight.report.quantized.bytes


def test_a_goal_beyond_8_bits_widens_the_layers_that_need_it():
    for goal, widest in (2e-6, 12), (1e-10, 32):
        result = quantize(mlp(), max_error=goal, task="tensor")
        assert 10 ** (-sqnr_db(*outputs(mlp(), result)) / 10) < goal
        assert max(layer.weight_bits for layer in result.report.layers) == widest


@pytest.mark.parametrize("search", ["ilp", "evoq", "haq"])
def test_latency_energy_and_size_budgets_hold_together(search, monkeypatch):
    monkeypatch.setattr("onnxmpq.search.haq.EPISODES", 40)
    budgets = {"max_latency": "9%", "max_energy": "9%", "max_size": "32%"}
    report = quantize(
        cnn(), target="bismo-edge", search=search, minimize="error", real_reward=search == "haq", **budgets
    ).report
    assert report.status == "met"
    assert 0.07 < report.quantized.latency_ms / report.float_model.latency_ms <= 0.09
    assert report.quantized.energy_mj <= 0.09 * report.float_model.energy_mj


def test_a_collapsed_model_is_a_miss_unless_its_error_is_allowed():
    text = "g (float[n, 64] x) => (float[n, 64] y) { " + " ".join(
        f"{b} = MatMul ({a}, w{a})" for a, b in zip("xabc", "abcy", strict=True)
    )
    model = build(text + " }", **{f"w{name}": (64, 64) for name in "xabc"})
    assert not quantize(model, bits=[2], task="tensor", effort="fast").met
    assert quantize(model, bits=[2], task="tensor", effort="fast", max_error=2).met


def test_a_file_that_misses_on_validation_is_searched_again():
    """The validation inputs are larger than any that set a range, which only the saved file can show."""
    fitted, larger = inputs_for(mlp(), 64), {"x": 3 * normal(64, 128, seed=3)}
    result = onnxmpq.quantize(mlp(), fitted, val_data=larger, target="raspberry-pi-5", shape={"x": (64, 128)})
    assert (
        onnxmpq.quantize(mlp(), fitted, target="raspberry-pi-5", shape={"x": (64, 128)}).report.layers[0].format
        == "w8a8"
    )
    assert sqnr_db(run(mlp(), larger), run(result.model, larger)) >= 23


@pytest.mark.parametrize("sure_margin_ms", [1e9, -1e9], ids=["timed at once", "timed last"])
def test_integer_kernels_that_turn_out_slower_are_given_up(monkeypatch, sure_margin_ms):
    def timing(evaluator, built):
        is_slow = any(format_.has_own_kernel for format_ in built.allocation.values())
        return evaluator.timed.setdefault(built, Timing(1.0, 1.5 if is_slow else 1.0, 0.0))

    monkeypatch.setattr(Evaluator, "timing", timing)
    monkeypatch.setattr("onnxmpq.tune.budgets.SURE_MARGIN_MS", sure_margin_ms)
    result = quantize(mlp(), shape={"x": (256, 128)})
    assert (result.met, {layer.format for layer in result.report.layers}) == (True, {"w8a32"})


@pytest.mark.parametrize(("latency_ms", "met"), [(10.29, True), (10.4, False)])
def test_a_tie_with_the_float_model_is_3_percent(monkeypatch, latency_ms, met):
    monkeypatch.setattr("onnxmpq.tune.evaluator.time_against", lambda *_, **__: Timing(10.0, latency_ms, 0.0))
    result = quantize(mlp(), effort="fast")
    assert (result.met, list(result.report.would_do)) == (met, [] if met else ["latency_ms"])


def test_a_latency_budget_is_judged_by_the_clock_with_its_noise(monkeypatch):
    monkeypatch.setattr(Evaluator, "timing", lambda *_: Timing(10.0, 5.9, 0.05))
    assert not quantize(mlp(), max_latency="6ms").met
    assert quantize(mlp(), max_latency="62%").met


@pytest.mark.parametrize(
    "options", [{}, {"max_size": "11%"}, {"max_size": "12%", "effort": "fast", "calibrator": "kl", "seed": 3}]
)
def test_replaying_an_allocation_gives_the_same_bytes(tmp_path, options):
    first = quantize(transformer(), out=tmp_path, target="raspberry-pi-5", **options)
    again = quantize(transformer(), allocation=tmp_path / "allocation.json", target="raspberry-pi-5")
    assert again.path.read_bytes() == first.path.read_bytes()


def test_pins_and_widths_are_obeyed():
    layers = quantize(cnn(), keep_float=["*_[ad]"], bits=[4, 6], max_size="45%").report.layers
    assert [layer.reason for layer in layers if layer.weight_bits == 32] == ["--keep-float *_[ad]"] * 2
    assert {layer.weight_bits for layer in layers[2:]} <= {4, 6}


def test_labels_give_the_accuracy_of_the_validation_samples():
    data, validation = inputs_for(mlp(), 64), inputs_for(mlp(), 50, seed=4)
    labels = run(mlp(), validation).argmax(1)
    labels[:10] = (labels[:10] + 1) % 32
    result = onnxmpq.quantize(mlp(), data, val_data=validation, labels=labels, max_drop=5)
    assert result.report.float_model.accuracy == pytest.approx(80)
    assert result.report.quantized.accuracy == pytest.approx(
        100 * np.mean(run(result.model, validation).argmax(1) == labels)
    )


def test_several_targets_share_one_study_and_each_replays_alone(tmp_path, monkeypatch):
    from onnxmpq.pipeline import run as module

    studies, price_formats = [], module.price_formats
    monkeypatch.setattr(module, "price_formats", lambda *a, **k: studies.append(1) or price_formats(*a, **k))
    names, data = ["cpu", "nvidia-h100", "ethos-u", "bismo-edge"], inputs_for(cnn(), 64)
    results = onnxmpq.quantize_many(cnn(), data, names, out=tmp_path)
    assert [result.path for result in results] == [tmp_path / name / "model.onnx" for name in names]
    assert [row["target"] for row in json.loads((tmp_path / "comparison.json").read_text())["targets"]] == names
    assert len(studies) == 1
    for name, result in zip(names, results, strict=True):
        again = onnxmpq.quantize(cnn(), data, target=name, allocation=tmp_path / name / "allocation.json")
        assert again.path.read_bytes() == result.path.read_bytes()


def test_a_layer_that_is_kept_in_float_is_not_rescaled_for_its_neighbour(tmp_path):
    gain = np.geomspace(0.1, 20, 64, dtype=np.float32)
    weights = {"w": normal(32, 64) / 6 * gain, "v": normal(64, 8) / 8 / gain[:, None]}
    text = "g (float[n, 32] x) => (float[n, 8] y) { a = MatMul (x, w) h = Relu (a) y = MatMul (h, v) }"
    model, options = build(text, **weights), {"target": "raspberry-pi-5", "task": "tensor"}
    for layer, weight in ("make_a", "w"), ("make_y", "v"):
        result = quantize(model, keep_float=[layer], out=tmp_path / layer, **options)
        assert any(
            np.array_equal(onnx.numpy_helper.to_array(x), weights[weight]) for x in result.model.graph.initializer
        )
        again = quantize(model, allocation=tmp_path / layer / "allocation.json", **options)
        assert again.path.read_bytes() == result.path.read_bytes()


def test_a_size_budget_that_8_bits_meet_gives_the_file_of_no_options():
    plain, budgeted = (quantize(cnn(), target="raspberry-pi-5", **options) for options in ({}, {"max_size": "40%"}))
    assert budgeted.path.read_bytes() == plain.path.read_bytes()
    assert budgeted.report.checks[0].limit == pytest.approx(0.4 * cnn().ByteSize())


def test_no_drop_at_all_still_shrinks_the_file_and_is_reported(tmp_path):
    demo = bundled("models") / "demo"
    options = {"samples": 64, "max_drop": 0, "minimize": "size", "effort": "fast", "target": "raspberry-pi-5"}
    result = onnxmpq.quantize(demo / "model.onnx", demo / "digits.npz", out=tmp_path, **options)
    assert (result.met, result.report.quantized.agreement) == (True, 100)
    assert result.report.quantized.bytes < 0.15 * result.report.float_model.bytes
    assert "cannot confirm" in (tmp_path / "report.html").read_text("utf-8")


def test_a_drop_exactly_at_its_limit_is_met():
    assert Check("drop", 100 - 100 * float(np.mean([0] * 7 + [1] * 93)), 7).excess == 1
    assert Check("drop", 100 - 100 * (57 / 100), 43, upper=50).samples_to_confirm(100) is None


def test_tied_weights_count_once_in_memory():
    memory = quantize(transformer(), target="raspberry-pi-5", effort="fast").report.memory
    assert memory.float_weight_bytes == 4 * (300 * 128 + 3 * 128 * 128)


UNUSUAL = {
    "weights in a branch": (
        """(float[n, 64] x) => (float[n, 64] y) {
            total = ReduceSum <keepdims = 0> (x)
            zero = Constant <value_float = 0.0> ()
            up = Greater (total, zero)
            y = If <then_branch = a () => (float[n, 64] p) { p = MatMul (x, w) },
                    else_branch = b () => (float[n, 64] q) { q = MatMul (x, v) }> (up) }""",
        {"w": (64, 64), "v": (64, 64)},
    ),
    "a weight on the left": ("(float[n, 64, 3] x) => (float[n, 90, 3] y) { y = MatMul (w, x) }", {"w": (90, 64)}),
    "float16": (
        "(float[n, 64] x) => (float[n, 256] y) { h = Cast <to = 10> (x) m = MatMul (h, w) y = Cast <to = 1> (m) }",
        {"w": normal(64, 256).astype(np.float16)},
    ),
    "a transposed convolution": (
        "(float[n, 32, 3, 3] x) => (float[n, 32, 6, 6] y) { y = ConvTranspose <group = 2> (x, w) }",
        {"w": (32, 16, 4, 4)},
    ),
    "one weight in two layers": (
        "(float[n, 64] x) => (float[n, 64] y) { a = MatMul (x, w) t = Tanh (a) y = MatMul (t, w) }",
        {"w": (64, 64)},
    ),
    "a layer that never fires": (
        "(float[n, 64] x) => (float[n, 64] y) { a = Gemm (x, w, low) r = Relu (a) y = Gemm (r, v, b) }",
        {"w": (64, 64), "low": np.full(64, -99, np.float32), "v": (64, 64), "b": (64,)},
    ),
}


@pytest.mark.parametrize(("text", "weights"), UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_models_shrink_and_keep_their_outputs(text, weights):
    model = build(f"g {text}", **weights)
    result = quantize(model)
    assert result.report.quantized.bytes < 0.6 * model.ByteSize()
    assert sqnr_db(*outputs(model, result)) > 22


@pytest.mark.parametrize("search", ["ilp", "evoq", "haq", "quide", "uniform"])
def test_a_model_without_weights_comes_through(search):
    model = build("g (float[n, 8] x) => (float[n, 8] y) { y = Tanh (x) }")
    np.testing.assert_array_equal(*outputs(model, quantize(model, search=search)))


def test_a_written_model_can_be_given_again():
    once = quantize(cnn(), max_size="20%", minimize="error").model
    twice = quantize(once)
    assert "Compress" in {node.op_type for node in once.graph.node}
    assert "Compress" not in kernels(twice.model)
    assert sqnr_db(*outputs(once, twice)) > 22
