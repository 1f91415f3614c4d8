import numpy as np
import pytest
from graphs import cnn, transformer

import onnxmpq
from onnxmpq.formats import Format
from onnxmpq.goals import Goals
from onnxmpq.hardware.target import load_target
from onnxmpq.pipeline.run import Run
from onnxmpq.problem.request import Request
from onnxmpq.problem.space import search_space
from onnxmpq.resources import bundled
from onnxmpq.tune.methods import Methods


@pytest.mark.parametrize(("source", "target"), [(cnn, "cpu"), (cnn, "bismo-edge"), (transformer, "cpu")])
def test_the_simulator_and_the_prices_foretell_the_real_file(given_of, tmp_path, source, target):
    given, request = given_of(source()), Request([load_target(target)], Goals(minimize="bytes"), effort="fast")
    prepared, rng = Run(given, request, tmp_path).prepare(request), np.random.default_rng(0)
    (deployment,), (evaluator,) = prepared.deployments, prepared.evaluators
    space = search_space(prepared.pricing, deployment)
    methods = Methods(evaluator, deployment, space, request)
    styles = [
        space.uniform(Format(8, 8)),
        space.uniform(Format(6, 8, dynamic=True)),
        space.uniform(Format(7, 6)),
        space.uniform(Format(5)),
    ]
    mixtures = [np.choose(rng.integers(4, size=len(styles[0])), styles) for _ in range(3)]
    for choice in space.problem.tied(np.stack(styles + mixtures)):
        error = evaluator.tuning_quality(evaluator.build(space.allocation(choice))).guide
        assert methods.error(choice) == pytest.approx(error, rel=0.3)
        assert 1 / 5 < space.problem.totals(choice)["error"] / error < 5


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
