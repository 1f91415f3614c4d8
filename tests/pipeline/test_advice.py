"""What a miss suggests is met when it is typed in, and what it calls the least is."""

import re

import numpy as np
import pytest
from graphs import cnn, inputs_for, mlp, transformer

import onnxmpq
from onnxmpq import InputError


def suggestions(ticket):
    found = re.findall(r"--(max-\w+) (\d[\w.+-]*\w|\d)", ticket.split("\n\n")[1])
    return {name.replace("-", "_"): float(x) if name in ("max-drop", "max-error") else x for name, x in found}


@pytest.mark.parametrize("seed", range(8))
def test_the_suggestions_after_random_misses_are_met(seed, tmp_path):
    rng = np.random.default_rng(seed)
    model = (mlp, cnn, transformer)[seed % 3]()
    options = {"target": str(rng.choice(["raspberry-pi-5", "bismo-edge", "nvidia-t4"])), "effort": "fast"}
    options |= [
        {"max_size": f"{rng.uniform(2, 6):.1f}%"},
        {"max_size": f"{rng.uniform(10, 16):.1f}%", "max_error": 1e-4, "minimize": "error"},
        {"max_latency": "0.5%", "max_size": "3%"},
        {"max_latency": "0.5%", "max_drop": 5, "effort": "default"},
    ][seed % 4]
    data = inputs_for(model, 48)
    report = onnxmpq.quantize(model, data, out=tmp_path, **options).report
    typed = suggestions((tmp_path / "ticket.md").read_text("utf-8"))
    assert (report.status, len(typed)) == ("missed", len(report.would_do) or None)
    for changes in [typed] if report.would_do_together else [dict([item]) for item in typed.items()]:
        assert onnxmpq.quantize(model, data, **options | changes).met


def test_no_option_beats_the_smallest_size(tmp_path):
    def quantize(**options):
        return onnxmpq.quantize(cnn(), inputs_for(cnn(), 48), max_error=100, target="raspberry-pi-5", **options)

    missed = quantize(max_size="1kB", out=tmp_path)
    assert {file.name for file in tmp_path.iterdir()} >= {"closest.onnx", "ticket.md", "report.json", "allocation.json"}
    with pytest.raises(InputError, match="smallest size that can be reached") as refusal:
        missed.model  # noqa: B018
    assert quantize(max_size=str(refusal.value).split("--max-size ")[1].rstrip(").")).met
    others = [quantize(minimize="size", **x) for x in ({}, {"bits": [2]}, {"bits": [2], "effort": "fast"})]
    sizes = [x.report.quantized.bytes for x in others] + [x.bytes for x in missed.report.attempts]
    assert missed.report.would_do["bytes"] <= min(sizes)
