"""A goal that is met holds on inputs that the run never saw, however few its samples were."""

import json

import numpy as np
import pytest
from graphs import build, normal, run
from scipy.special import rel_entr, softmax

import onnxmpq

CENTRES = normal(10, 64)


def clusters(count, seed):
    """Most are far from any border, so a few samples seldom show a changed answer."""
    return CENTRES[np.arange(count) % 10] + 1.9 * normal(count, 64, seed=seed + 1)


def classifier(labels_only=False):
    mixing = np.linalg.qr(normal(128, 64))[0].T
    weights = {"w": np.hstack([mixing, -mixing]), "v": np.vstack([mixing.T, -mixing.T]) @ CENTRES.T / 3}
    output, tail = ("int64[n] y", "ArgMax <axis = 1, keepdims = 0>") if labels_only else ("float[n, 10] y", "Identity")
    text = f"g (float[n, 64] x) => ({output}) {{ a = MatMul (x, w) h = Relu (a) s = MatMul (h, v) y = {tail} (s) }}"
    return build(text, **weights)


@pytest.mark.parametrize("goal", ["drop", "drop of labels", "error"])
def test_a_goal_holds_on_fresh_inputs(goal):
    model, fresh = classifier(labels_only=goal == "drop of labels"), {"x": clusters(20_000, 99)}
    options = {"max_error": 0.002} if goal == "error" else {"max_drop": 0.5}
    want, shares = run(model, fresh), []
    for seed in range(6):
        result = onnxmpq.quantize(
            model, clusters(48, seed), minimize="size", effort="fast", target="raspberry-pi-5", **options
        )
        got = run(result.model, fresh)
        assert result.report.quantized.bytes < 0.4 * model.ByteSize()
        if goal == "error":
            shares.append(rel_entr(softmax(want, 1), softmax(got, 1)).sum(1).mean() / 0.002)
        else:
            shares.append(100 * np.mean(want != got if want.ndim == 1 else want.argmax(1) != got.argmax(1)) / 0.5)
    assert max(shares) <= 1.1


def test_a_value_inside_its_limit_is_a_miss_if_the_samples_leave_it_in_doubt():
    options = {"bits": [4], "effort": "fast", "target": "raspberry-pi-5", "minimize": "error", "task": "classify"}
    (check,) = onnxmpq.quantize(classifier(), clusters(48, 0), max_error=9, **options).report.checks
    result = onnxmpq.quantize(classifier(), clusters(48, 0), max_error=1.01 * check.value, **options)
    with pytest.raises(onnxmpq.InputError, match="on these samples, but may reach"):
        result.model  # noqa: B018
    assert result.report.would_do["error"] >= check.bound > check.value


def test_the_report_shows_the_samples_and_names_the_worst(tmp_path):
    data, validation = clusters(64, 0), clusters(20, 1)
    validation[7] = (CENTRES[0] + CENTRES[1]) / 2 + 9 * normal(64)
    options = {"effort": "fast", "target": "ethos-u", "task": "tensor", "max_error": 9}
    onnxmpq.quantize(classifier(), data, val_data=validation, out=tmp_path, **options)
    found = json.loads((tmp_path / "report.json").read_text())["data"]
    assert found["ranges"]["x"] == pytest.approx([validation[7].min(), validation[7].max()])
    assert (found["samples"], found["distinct"], found["worst"][0]["name"].split()[-1]) == (84, 84, "7")
    assert found["worst"][0]["name"] in (tmp_path / "report.html").read_text("utf-8")
