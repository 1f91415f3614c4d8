"""The searches side by side."""

import json
import time
from dataclasses import replace

import numpy as np
from zoo import Entry, present, run_tables, session

import onnxmpq
from onnxmpq.goals import Budget, Goals
from onnxmpq.hardware.target import load_target
from onnxmpq.problem.request import Request
from onnxmpq.problem.space import search_space
from onnxmpq.resources import bundled
from onnxmpq.search import haq
from onnxmpq.search.evoq import Settings, evolve
from onnxmpq.search.ilp import solve
from onnxmpq.tune.methods import Methods

SIZE = 0.14
COMPARED = ("mobilenetv2", "minilm")


def at_size(effort: str = "default") -> Request:
    return Request([load_target("cpu")], Goals({"bytes": Budget(SIZE, True)}, minimize="error"), effort=effort)


def on_the_table(entry: Entry) -> tuple[Methods, dict[str, float], float]:
    """The problem at fixed widths, its size limit, and its exact optimum."""
    with entry.run(request := at_size("fast"), 96) as run:
        prepared = run.prepare(request)
    space = search_space(prepared.pricing, prepared.deployments[0])
    limits = {"bytes": SIZE * entry.model.stat().st_size}
    optimum = space.problem.totals(solve(space.problem, "error", limits, 1e-4))["error"]
    return Methods(prepared.evaluators[0], prepared.deployments[0], space, request), limits, optimum


def methods(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    rows = []
    for entry in present(zoo, *COMPARED).values():
        with entry.run(at_size()) as run:
            for search in "ilp", "evoq", "haq", "quide", "uniform":
                run.request = replace(run.request, search=search)
                found = run.outcome(0)
                error = entry.error_of(session(found.model, threads=0).run)
                sizes = {"model": entry.folder.name, "search": search, "size": entry.share(found.model)}
                rows.append(sizes | {"error": error, "search s": round(found.report.search.seconds)})
    return rows


def seeding(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """The genomes that EvoQ scores before it is within 5% of the optimum, over 10 seeds."""
    (found, limits, optimum), rows = on_the_table(zoo["resnet50"]), []
    for seeded in True, False:
        settings, counts = Settings(seeded=seeded, generations=300), []
        for seed in range(10):
            history = evolve(
                found.space.problem, "error", limits, np.random.default_rng(seed), settings=settings
            ).history
            counts.append(next((count for count, best in history if best <= 1.05 * optimum), np.inf))
        rows.append({"start": "seeded" if seeded else "random", "median": np.median(counts), "most": max(counts)})
    return rows


def agent(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """HAQ's summed price over the optimum's, beside random policies with the same clipping, over 5 seeds."""
    (found, limits, optimum), rows = on_the_table(zoo["mobilenetv2"]), []
    problem = found.space.problem
    for name, warm_up in ("agent", haq.WARM_UP), ("random", haq.EPISODES):
        start, rngs = time.perf_counter(), map(np.random.default_rng, range(5))
        choices = [haq.search(problem, "error", limits, found.observed(), rng, warm_up=warm_up) for rng in rngs]
        ratios = " ".join(f"{problem.totals(choice)['error'] / optimum:.2f}" for choice in choices)
        rows.append({"policies": name, "by seed": ratios, "s per 600 episodes": (time.perf_counter() - start) / 5})
    return rows


def knees(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    demo, rows = bundled("models") / "demo", []
    models = {
        "demo": (demo / "model.onnx", demo / "digits.npz"),
        "resnet18": (zoo["resnet18"].model, zoo["resnet18"].data),
    }
    for name, (model, data) in models.items():
        for effort in "fast", "default":
            if not (kept := zoo["resnet18"].work / f"sweep-{name}-{effort}" / "sweep.json").exists():
                onnxmpq.sweep(model, data, effort=effort, out=kept.parent)
            found = json.loads(kept.read_text())
            first = max(found["uniform"], key=lambda row: row["index"]["raw"])
            by_raw = {
                "I ranks first": first["bits"],
                "its agreement": first["agreement"],
                "its I′": first["index"]["gated"],
            }
            rows.append({"model": name, "effort": effort, "knee": found["knee_bits"], **by_raw})
    return rows


if __name__ == "__main__":
    run_tables(__doc__, {table.__name__: table for table in (methods, seeding, agent, knees)})
