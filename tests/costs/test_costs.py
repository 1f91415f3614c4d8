import numpy as np
import pytest
from graphs import build, cnn, inputs_for, loaded, mlp, transformer
from scipy.optimize import nnls

import onnxmpq
from onnxmpq import InputError
from onnxmpq.costs.profiled import non_negative_fit, predict_costs
from onnxmpq.formats import FLOAT
from onnxmpq.hardware.schema import ProfiledOperator
from onnxmpq.hardware.target import load_target
from onnxmpq.hardware.work import Work, Workload
from onnxmpq.problem.shapes import deployed_feed, trace_at
from onnxmpq.runtime.session import trace

KERNEL = """format = 1
name = "mine"
[graph]
weights = "packed"
[[kernels]]
layers = ["dense"]
activations = "static"
weight_bits = [4, 8]
activation_bits = [4, 8]
tops = 0.001
"""
ROOFLINE = """[costs]
source = "model"
scaling = "bit-serial"
float_tops = 0.0001
memory_gbps = 1
tile = [48, 1, 1]
kernel_overhead_us = 10
energy = {mac_pj = 1, float_mac_pj = 10, memory_pj_per_byte = 100, idle_watts = 2}
"""


def target_with(tmp_path, costs):
    (path := tmp_path / "mine.toml").write_text(KERNEL + costs)
    return path


def test_the_roofline_by_hand(tmp_path):
    model = build("g (float[n, 100] x) => (float[n, 64] y) { y = MatMul (x, w) }", w=(100, 64))
    (layer,) = onnxmpq.inspect(model, target=target_with(tmp_path, ROOFLINE), shape={"x": (10, 100)})["layers"]
    compute_ms = 2 * 96 * 100 * 10 / 1e9 * 1e3  # 64 rows fill two tiles of 48
    moved = 100 * 64 + 10 * 100 + 10 * 64
    assert layer["macs"] == 64_000
    assert layer["costs"]["w8a8"]["latency_ms"] == pytest.approx(compute_ms + 0.01)
    assert layer["costs"]["w4a4"]["latency_ms"] == pytest.approx(compute_ms / 4 + 0.01)
    assert layer["costs"]["w8a8"]["energy_mj"] == pytest.approx((64_000 + 100 * moved) * 1e-9 + 2 * (compute_ms + 0.01))


def test_a_starved_device_is_bound_by_its_memory(tmp_path):
    target = target_with(tmp_path, ROOFLINE.replace("memory_gbps = 1", "memory_gbps = 0.001"))
    layer = onnxmpq.inspect(mlp(), target=target)["layers"][0]
    assert layer["costs"]["w4a8"]["latency_ms"] == pytest.approx((128 * 256 / 2 + 128 + 256) / 1e3 + 0.01)


@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_measured_time_reaches_every_layer_in_every_format(target):
    found = onnxmpq.inspect(cnn(), target=target, shape={"x": (64, 8, 12, 12)}, threads=2)
    assert [layer["name"] for layer in found["layers"]] == ["make_a", "make_d", "make_b", "make_c", "make_y"]
    assert all(layer["costs"][f]["latency_ms"] > 0 for layer in found["layers"][:3] for f in ("float", "w8a8"))
    assert sum(layer["costs"]["float"]["latency_ms"] for layer in found["layers"]) <= found["float"]["latency_ms"]


@pytest.mark.parametrize("activation", ["LeakyRelu", "Sigmoid", "HardSigmoid"])
def test_a_convolution_keeps_its_time_when_it_is_fused_with_its_activation(activation):
    text = f"g (float[1, 64, 32, 32] x) => (float[1, 64, 30, 30] y) {{ a = Conv (x, w)  y = {activation} (a) }}"
    found = onnxmpq.inspect(build(text, w=(64, 64, 3, 3)))
    assert found["layers"][0]["costs"]["float"]["latency_ms"] > 0.5 * found["float"]["latency_ms"]


def test_a_provider_that_is_not_installed_is_named():
    with pytest.raises(InputError, match="no NoSuchExecutionProvider"):
        onnxmpq.inspect(mlp(), provider="NoSuchExecutionProvider")


def test_a_large_batch_has_the_shapes_of_a_real_run():
    model = loaded(transformer())
    feed = deployed_feed(model, {"ids": (11, 5)})
    assert trace_at(model, feed) == trace(model, feed)


def test_a_table_recovers_the_law_behind_its_timings():
    def law(macs, reads):
        return 0.01 + 2e-6 * macs + 1e-4 * reads

    sizes = np.random.default_rng(0).lognormal([13, 8], 1, (40, 2))
    timings = [
        ProfiledOperator(op="conv", macs=m, weights=0, reads=r, writes=0, latency_ms={"float": law(m, r)})
        for m, r in sizes
    ]
    work = Workload({"new": Work("conv", 70_000, 0, 0, 300, 300, 300)}, {}, {})
    costs = predict_costs([], {"new": [FLOAT]}, work, load_target("cpu"), timings)
    assert costs.steps["new"][FLOAT]["latency_ms"] == pytest.approx(law(300**3, 70_000), rel=1e-3)


def test_a_profile_is_a_target_for_other_models(tmp_path):
    path = onnxmpq.profile([cnn(), transformer()], tmp_path / "my board.toml")
    report = onnxmpq.quantize(mlp(), inputs_for(mlp(), 32), target=path).report
    assert (report.status, report.target, report.latency_source) == ("met", "my_board", "table")
    assert "make_" not in path.read_text(), "a profile keeps the models' names to itself"


def test_a_profile_does_not_replace_a_target_written_by_hand(tmp_path):
    with pytest.raises(InputError, match="would be replaced"):
        onnxmpq.profile([mlp()], target_with(tmp_path, ROOFLINE))


def listed(tmp_path, text):
    (tmp_path / "costs.csv").write_text(text, "utf-8")
    return target_with(tmp_path, '[costs]\nsource = "table"\ncsv = "costs.csv"')


CSV = """layer,format,latency_ms,energy_mj
make_a,float,4,1
make_a,w8a8,1.5,2
make_b,float,2,5
make_b,w8a8,3,1
*,float,1,1
"""


@pytest.mark.parametrize(
    "text", [CSV, "\ufeffBoard 2;;;\n" + CSV.replace(",", ";").replace(".", ",").replace("layer", "Layer")]
)
@pytest.mark.parametrize(
    ("minimize", "formats", "totals"), [("latency", [8, 32], (4.5, 8)), ("energy", [32, 8], (8, 3))]
)
def test_the_search_follows_a_users_csv(tmp_path, text, minimize, formats, totals):
    target = listed(tmp_path, text)
    target.write_text(target.read_text() + '\n[[kernels]]\nlayers = ["dense"]\nactivations = "float"')
    report = onnxmpq.quantize(mlp(), inputs_for(mlp(), 64), target=target, minimize=minimize, max_latency="200%").report
    assert [layer.activation_bits for layer in report.layers] == formats
    assert (report.quantized.latency_ms, report.quantized.energy_mj) == totals


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("make_b,w8", "make_z,w8", "line 5.*make_z"),
        ("1.5", '"1,500"', "line 3"),
        ("make_b,float,2,5\n", "", "'make_b' in float"),
        ("latency_ms", "ms", "heading"),
    ],
)
def test_a_mistake_in_a_csv_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        onnxmpq.inspect(mlp(), target=listed(tmp_path, CSV.replace(old, new)))


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_the_fit_is_the_best_non_negative_one(rows):
    rng = np.random.default_rng(rows)
    for _ in range(20):
        a, b = rng.normal(size=(rows, 5)) * [1, 1, 1, 1, 0], rng.normal(size=rows)
        found = non_negative_fit(a, b)
        assert found.min() >= 0
        assert np.linalg.norm(a @ found - b) == pytest.approx(nnls(a, b)[1], abs=1e-9)


def test_a_time_that_was_not_resolved_gives_no_ratio(tmp_path):
    target = listed(tmp_path, CSV.replace("1.5", "0"))
    layer = onnxmpq.quantize(mlp(), inputs_for(mlp(), 32), target=target, max_error=1).report.layers[0]
    assert (layer.format, layer.reason) == ("w8a8", "its time is too short to resolve")
