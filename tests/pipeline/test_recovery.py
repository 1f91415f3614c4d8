"""Each step of recovery rescues a goal that the steps before it miss, judged on inputs that the run never saw."""

import json
from pathlib import Path

import numpy as np
import pytest
from graphs import build, cnn, inputs_for, mlp, normal, run

import onnxmpq
from onnxmpq import UserMetric
from onnxmpq.deadline import Deadline


def noise_ratio(model, result, data):
    want, got = (run(x, {"x": data}) for x in (model, result.model))
    return np.square(got - want).sum() / np.square(want).sum()


def steps(result):
    return {step.step: step for step in result.report.recovery if step.kept}


def tried(result):
    return [decision.step for decision in result.report.decisions if decision.tried]


def chain(gain=1, width=64):
    text = "g (float[n, 32] x) => (float[n, 8] y) { a = Gemm (x, w, b) h = Relu (a) y = Gemm (h, v, c) }"
    weights = {
        "w": normal(32, width) / 6 * np.float32(gain),
        "v": normal(width, 8) / 8 / np.float32(gain).reshape(-1, 1),
    }
    return build(text, b=np.zeros(width, np.float32), c=(8,), **weights)


def test_a_baseline_that_is_sure_to_meet_the_goal_ends_the_run():
    options = {"target": "ethos-u", "max_error": 0.05}
    result = onnxmpq.quantize(mlp(), inputs_for(mlp(), 96), **options)
    assert (result.met, tried(result), result.report.recovery) == (True, ["baseline"], [])
    assert "gptq" in tried(onnxmpq.quantize(mlp(), inputs_for(mlp(), 96), **options, minimize="size"))


def test_mixed_precision_rescues_a_layer_whose_input_no_range_suits():
    model, gain = chain(), np.where(np.arange(32) == 0, 3000, 1).astype(np.float32)
    model.graph.initializer[2].raw_data = (normal(32, 64) / 6 / gain[:, None]).astype(np.float32).tobytes()
    result = onnxmpq.quantize(
        model, normal(512, 32) * gain, target="nvidia-t4", effort="fast", max_error=0.002, task="tensor"
    )
    assert result.report.attempts[0].error > 0.1 > 0.002 > noise_ratio(model, result, normal(99, 32, seed=1) * gain)
    assert [layer.format in ("fp16", "float") for layer in result.report.layers] == [True, False]


def test_smoothquant_rescues_a_target_without_float():
    model, options = chain(np.geomspace(0.1, 20, 64)), {"target": "ethos-u", "max_error": 0.003, "task": "tensor"}
    assert not onnxmpq.quantize(model, normal(256, 32), effort="fast", **options).met
    result = onnxmpq.quantize(model, normal(256, 32), **options)
    assert steps(result)["rescaling"].error_before > 0.01
    assert noise_ratio(model, result, normal(99, 32, seed=1)) < 0.004
    assert any(finding.kind == "activation outliers" for finding in result.report.findings)


@pytest.fixture(scope="module", autouse=True)
def brief_recovery():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxmpq.tune.refinement.MAX_STEPS", 200)
        patch.setattr("onnxmpq.tune.refinement.MAX_SAMPLES", 512)
        yield


@pytest.fixture(scope="module")
def coarse():
    """A model held to 3 bits, and its error with everything up to GPTQ, with AdaRound, and with training."""
    model, data = chain(), normal(512, 32)
    options = {
        "target": "raspberry-pi-5",
        "bits": [3],
        "task": "tensor",
        "cache": False,
        "val_data": normal(512, 32, seed=2),
    }
    best = onnxmpq.quantize(model, data, **options, max_error=1, minimize="error", effort="max")
    return model, data, options, best


def test_the_most_effort_runs_both_dear_steps_and_replays(coarse):
    model, data, options, best = coarse
    errors = [
        x for name in ("adaround", "training") for x in (steps(best)[name].error_before, steps(best)[name].error_after)
    ]
    assert errors[0] > errors[1] == errors[2] > errors[3]
    again = onnxmpq.quantize(model, data, allocation=best.path.with_name("allocation.json"), **options | {"bits": None})
    assert again.path.read_bytes() == best.path.read_bytes()


@pytest.mark.parametrize("step", ["adaround", "training"])
def test_a_dear_step_is_taken_only_when_the_goal_needs_it(coarse, step):
    model, data, options, best = coarse
    trained = best.report.checks[0].bound
    without = onnxmpq.quantize(model, data, **options, max_error=1, minimize="error").report.checks[0].bound
    gain = steps(best)["training"].error_before / steps(best)["training"].error_after
    goal = 0.99 * without if step == "adaround" else trained * gain**0.9  # each failed look raises the bound
    result = onnxmpq.quantize(model, data, **options, max_error=goal, minimize="error")
    assert (result.met, tried(result)[-1], step in steps(result)) == (True, step, True)
    assert noise_ratio(model, result, normal(999, 32, seed=3)) < 1.15 * goal


def test_a_goal_out_of_reach_gets_a_ticket_with_one_that_is_met(coarse, tmp_path):
    model, data, options, _ = coarse
    assert not onnxmpq.quantize(model, data, **options, max_error=1e-4, out=tmp_path).met
    ticket = (tmp_path / "ticket.md").read_text("utf-8")
    assert all(part in ticket for part in ("## Diagnosis", "baseline", "more than it can win back", "← written"))
    assert onnxmpq.quantize(
        model, data, **options, max_error=float(ticket.split("--max-error ")[1].split(".\n")[0])
    ).met


def test_steps_that_do_not_fit_the_time_are_left_out_with_the_reason():
    result = onnxmpq.quantize(cnn(), inputs_for(cnn(), 48), effort="max", time_budget="0.001s", target="nvidia-t4")
    assert (result.met, tried(result)) == (True, ["baseline", "mixed precision"])
    assert all("time" in x.reason or "is left" in x.reason for x in result.report.decisions if not x.tried)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5 Minutes", 90), (60, 60)])
def test_a_time_as_people_type_it(text, seconds):
    assert Deadline.after(text).left == pytest.approx(seconds, abs=5)


def test_a_goal_that_so_few_samples_cannot_confirm_is_said_to_be_so():
    result = onnxmpq.quantize(mlp(), inputs_for(mlp(), 64), max_drop=1, target="nvidia-t4")
    check = result.report.checks[0]
    assert (check.met, check.confirmed, check.samples_to_confirm > 300) == (True, False, True)
    assert "16 samples cannot confirm the goal" in str(result)


def test_the_users_metric_decides_the_goal_and_its_room_is_used():
    model, validation = chain(width=256), normal(64, 32, seed=1)
    truth = run(model, {"x": validation})

    def mean_miss(outputs, indices):
        return float(np.abs(np.concatenate([x["y"] for x in outputs]) - truth[indices]).mean())

    options = {
        "metric": UserMetric("miss", mean_miss, higher_is_better=False),
        "val_data": validation,
        "task": "tensor",
    }
    tight, loose = (
        onnxmpq.quantize(model, normal(96, 32), max_drop=x, minimize="size", **options) for x in (0.01, 0.25)
    )
    for result, limit in (tight, 0.01), (loose, 0.25):
        measured = np.abs(run(result.model, {"x": validation}) - truth).mean()
        assert limit / 4 < measured == pytest.approx(result.report.own_metric.quantized_value, rel=0.01)
        assert measured <= limit


def test_an_allocation_of_the_first_release_still_replays(tmp_path):
    recipe = {"rescale_bits": None, "compensated": True, "compact": True, "calibrator": "gradient", "task": "classify"}
    recipe |= {"noise_weight": 0.1, "seed": 0, "samples": None}
    content = {"format": 1, "target": "cpu", "recipe": recipe, "layers": {"make_a": "w~4a8", "make_b": "w8a8d"}}
    Path(path := tmp_path / "allocation.json").write_text(json.dumps(content | {"integer_ops": {}}))
    result = onnxmpq.quantize(mlp(), inputs_for(mlp(), 64), allocation=path, max_latency="1s")
    assert [layer.format for layer in result.report.layers] == ["w~4a8", "w8a8d"]
