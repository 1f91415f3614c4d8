import numpy as np
import pytest
from graphs import cnn, transformer

import onnxmpq
from onnxmpq.formats import Format
from onnxmpq.goals import Goals
from onnxmpq.hardware.target import load_target
from onnxmpq.pipeline.bench import Bench
from onnxmpq.pipeline.menu import build_menu
from onnxmpq.pipeline.methods import Methods
from onnxmpq.pipeline.preparation import prepare_search
from onnxmpq.pipeline.request import Request
from onnxmpq.resources import bundled


@pytest.mark.parametrize(("source", "target"), [(cnn, "cpu"), (cnn, "bismo-edge"), (transformer, "cpu")])
def test_the_simulator_and_the_prices_foretell_the_real_file(subject_of, tmp_path, source, target):
    subject, request = subject_of(source()), Request([load_target(target)], Goals(minimize="bytes"), effort="fast")
    prepared, rng = prepare_search(subject, request, tmp_path), np.random.default_rng(0)
    study, deployment = prepared.study, prepared.deployments[0]
    menu, bench = build_menu(study, deployment), Bench(subject, deployment.target, prepared.feed, tmp_path, True)
    methods = Methods(subject, study, deployment, menu, request)
    styles = [
        menu.uniform(Format(8, 8)),
        menu.uniform(Format(6, 8, dynamic=True)),
        menu.uniform(Format(7, 6)),
        menu.uniform(Format(5)),
    ]
    mixtures = [np.choose(rng.integers(4, size=len(styles[0])), styles) for _ in range(3)]
    for choice in menu.problem.tied(np.stack(styles + mixtures)):
        encodings = study.encodings_for(menu.allocation(choice), deployment.steps, deployment.target)
        trial = bench.write(study.base, menu.allocation(choice), encodings, study.prices.ranges)
        assert methods.error(choice) == pytest.approx(trial.tuning.guide, rel=0.3)
        assert 1 / 5 < menu.problem.totals(choice)["error"] / trial.tuning.guide < 5


def test_a_sweep_of_the_demo_has_its_knee_at_4_bits_or_fewer():
    demo = bundled("models") / "demo"
    found = onnxmpq.sweep(
        demo / "model.onnx", demo / "digits.npz", labels=demo / "labels.npy", effort="fast", target="raspberry-pi-5"
    )
    assert [row["bits"] for row in found["uniform"]] == [8, 7, 6, 5, 4, 3, 2]
    assert found["knee_bits"] <= 4
    for row in found["uniform"]:
        raw = found["float"]["bytes"] / row["bytes"] * row["accuracy"] / 100 / np.log2(row["latency_ms"] + 1)
        assert row["index"]["raw"] == pytest.approx(raw)
    assert found["mixed"][0]["error"] < found["uniform"][-1]["error"]
