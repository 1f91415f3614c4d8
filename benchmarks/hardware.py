"""How well the targets' costs predict real and published timings, and what the search makes of them.

The table `haq_cycles` reads HAQ's MobileNetV2 look-up table, from github.com/mit-han-lab/haq, as ZOO/haq_cycles.npy.
"""

import timeit

import numpy as np
from scipy.stats import spearmanr
from zoo import Entry, present, ratios, report, run_tables, session

import onnxmpq
from onnxmpq.backends.openvino import CompiledModel
from onnxmpq.commands.inspect import deploy_without_data
from onnxmpq.formats import INT8, Format
from onnxmpq.goals import Goals
from onnxmpq.graph.load import load
from onnxmpq.graph.package import Package
from onnxmpq.hardware.target import load_target
from onnxmpq.problem.request import Request
from onnxmpq.problem.space import search_space
from onnxmpq.search.exact import GAP
from onnxmpq.search.ilp import solve

# Target, model, batch, then float16 and int8 in ms. Each target's file names its source; the rest are MLPerf
# Inference results (v0.7 T4, v3.0 H100, v3.1 Orin), taken to be int8, with offline throughput read as batch 256.
PUBLISHED = [
    ("nvidia-a100", "resnet50", 1, 0.76, 0.70),
    ("nvidia-a100", "resnet50", 32, 2.45, 1.76),
    ("nvidia-a100", "resnet50", 256, 14.74, 9.16),
    ("qualcomm-htp", "resnet50", 1, 1.487, 0.683),
    ("qualcomm-htp", "resnet18", 1, 0.778, 0.417),
    ("qualcomm-htp", "mobilenetv2", 1, 0.430, 0.342),
    ("nvidia-t4", "resnet50", 1, None, 1.000),
    ("nvidia-t4", "resnet50", 256, None, 256e3 / 6036),
    ("nvidia-h100", "resnet50", 256, None, 256e3 / 91826),
    ("jetson-orin", "resnet50", 1, None, 0.636),
]
PROFILED = {
    "resnet18": ["resnet50", "mobilenetv2"],
    "mobilenetv2": ["resnet18", "efficientnet_b0"],
    "minilm": ["distilbert"],
}
POLICY_PRICE = 0.06
IN_OPENVINO = ("resnet18", "resnet50", "mobilenetv2", "minilm")


def float_and_int8_ms(entry: Entry, target: str, batch: int = 1) -> tuple[float, float]:
    shapes = {name: (batch, *values.shape[1:]) for name, values in entry.example().items()}
    costs = deploy_without_data(Package.of(load(entry.model), shapes), load_target(target)).costs
    steps = (by_format.get(INT8, by_format[Format()]) for by_format in costs.steps.values())
    return costs.of_float_model["latency_ms"], sum(cost["latency_ms"] for cost in (costs.fixed, *steps))


def published(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    rows = []
    for target, model, batch, their_float, their_int8 in PUBLISHED:
        float_ms, int8_ms = float_and_int8_ms(zoo[model], target, batch)
        ratio = f"{float_ms / int8_ms:.2f} / {their_float / their_int8:.2f}" if their_float else ""
        floats = f"{float_ms:.3g} / {their_float:.3g}" if their_float else ""
        rows.append(
            {
                "target": target,
                "model": model,
                "batch": batch,
                "float ms": floats,
                "int8 ms": f"{int8_ms:.3g} / {their_int8:.3g}",
                "ratio": ratio,
            }
        )
    return rows


def haq_cycles(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    entry, rows = zoo["mobilenetv2"], []
    theirs = np.load(entry.folder.parent / "haq_cycles.npy")[:, [7, 3, 1], [7, 3, 1]]
    tables = {"published": theirs}
    for target in "bismo-edge", "bismo-cloud", "bitfusion":
        layers = onnxmpq.inspect(entry.model, target=target, shape={"input": (16, 3, 224, 224)})["layers"]
        tables[target] = np.array([[x["costs"][f"w{b}a{b}"]["latency_ms"] for b in (8, 4, 2)] for x in layers])
    for name, table in tables.items():
        ranks = {f"Spearman, {b} bits": spearmanr(table[:, i], theirs[:, i])[0] for i, b in enumerate((8, 4, 2))}
        totals = table.sum(axis=0)
        rows.append({"target": name, **ranks, "8 : 4 bits": totals[0] / totals[1], "8 : 2 bits": totals[0] / totals[2]})
    return rows


def haq_policies(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """The least error at the latency of uniform 5 bits; then each target's fastest policy at one price, on both."""
    entry, rows = zoo["mobilenetv2"], []
    request = Request([load_target("bismo-edge"), load_target("bismo-cloud")], Goals(max_error=POLICY_PRICE))
    with entry.run(request) as run:
        prepared = run.prepare(request)
        spaces = {x.backend.target.name: search_space(prepared.pricing, x) for x in prepared.deployments}
        for evaluator, space in zip(prepared.evaluators, spaces.values(), strict=True):
            target, uniform = evaluator.backend.target, space.uniform(Format(5, 5))
            mixed = solve(space.problem, "error", {"latency_ms": space.problem.totals(uniform)["latency_ms"]}, GAP)
            policy = solve(space.problem, "latency_ms", {"error": POLICY_PRICE}, GAP)
            row: dict[str, object] = {"searched for": target.name}
            for column, choice in ("uniform 5", uniform), ("mixed, as fast", mixed), ("policy's error", policy):
                row[column] = entry.error(evaluator.build(space.allocation(choice)).path)
            for other, there in spaces.items():
                row[f"ms on {other}"] = there.problem.totals(there.choice(space.allocation(policy)))["latency_ms"]
            rows.append(row)
    return rows


def profiles(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """A table from other models, against the clock, for the float model and for the file that the table chose."""
    rows = []
    for name, others in PROFILED.items():
        entry = zoo[name]
        shape = {key: values.shape for key, values in entry.example().items()}
        table = onnxmpq.profile([zoo[other].model for other in others], entry.work / "profiled.toml", shape=shape)
        file, feed = entry.quantized(target=table, effort="fast", max_error=0.1), entry.example()
        found, (source, quantized) = report(file), map(session, (entry.model, file))
        timed = [
            1e3 * np.median(timeit.repeat(lambda s=s, feed=feed: s.run(None, feed), number=1, repeat=30))
            for s in (source, quantized)
        ]
        both = {
            f"{side} ms": f"{found[side]['latency_ms']:.1f} / {ms:.1f}"
            for side, ms in zip(("float", "quantized"), timed, strict=True)
        }
        rows.append({"model": name, "profiled on": ", ".join(others), **both})
    return rows


def openvino(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    rows = []
    for entry in present(zoo, *IN_OPENVINO).values():
        feed, files = entry.example(), (entry.model, entry.quantized(target="openvino"), entry.peer("nncf-int8"))
        runners = [CompiledModel(file, threads=1) for file in files]
        speeds = ratios([lambda runner=runner, feed=feed: runner.run(feed) for runner in runners])
        errors = [
            entry.error_of(lambda _, feed, runner=runner: runner.run(feed))
            for runner in (CompiledModel(file, threads=2) for file in files[1:])
        ]
        rows.append(
            {
                "model": entry.folder.name,
                "error": errors[0],
                "NNCF's error": errors[1],
                "speed-up": speeds[0],
                "NNCF's speed-up": speeds[1],
            }
        )
    return rows


if __name__ == "__main__":
    run_tables(__doc__, {table.__name__: table for table in (published, haq_cycles, haq_policies, profiles, openvino)})
