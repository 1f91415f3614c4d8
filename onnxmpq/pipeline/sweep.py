"""QuIDE's protocol: every uniform width, run for real, beside the best mixed allocation of the same size and speed."""

from pathlib import Path
from typing import Any

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Format
from onnxmpq.pipeline.bench import Bench
from onnxmpq.pipeline.indexing import index_for, performance_of
from onnxmpq.pipeline.menu import build_menu
from onnxmpq.pipeline.preparation import prepare_search
from onnxmpq.pipeline.request import Request
from onnxmpq.pipeline.subject import Subject
from onnxmpq.report.records import document
from onnxmpq.search.exact import Exact
from onnxmpq.search.problem import pareto_front


def sweep(subject: Subject, request: Request, scratch: Path) -> dict[str, Any]:
    if not subject.layers:
        raise InputError("The model has no float weights that can be quantized, so there is nothing to sweep.")
    prepared = prepare_search(subject, request, scratch)
    study, deployment = prepared.study, prepared.deployments[0]
    menu, float_ms = build_menu(study, deployment), deployment.costs.of_float_model["latency_ms"]
    bench = Bench(subject, deployment.target, prepared.feed, scratch, compact=True, closely=False)

    def measured(choice: Array) -> dict[str, Any]:
        allocation = menu.allocation(choice)
        encodings = study.encodings_for(allocation, deployment.steps, deployment.target)
        trial = bench.write(study.base, allocation, encodings, study.prices.ranges)
        quality, timing = trial.validation, trial.timing
        latency_ms = (
            timing.latency_ms / timing.float_ms * float_ms
            if timing
            else float(menu.problem.totals(choice)["latency_ms"])
        )
        raw, gated = index_for(subject, request.delta, quality).of(trial.bytes, latency_ms, performance_of(quality))
        return {
            "bytes": trial.bytes,
            "latency_ms": latency_ms,
            "error": quality.error,
            "accuracy": quality.accuracy,
            "agreement": quality.agreement,
            "performance": performance_of(quality),
            "index": {"raw": float(raw), "gated": float(gated)},
        }

    uniform, mixed = [], []
    fixed = {
        f.weight_bits
        for step, f in menu.options
        if step.layer and f.weight_bits <= 8 and not (f.coded or f.block or f.floating)
    }
    for bits in sorted(fixed, reverse=True):
        choice = menu.uniform(Format(bits, 8))
        uniform.append({"bits": bits, **measured(choice)})
        totals = menu.problem.totals(choice)
        limits = {quantity: float(totals[quantity]) for quantity in ("bytes", "latency_ms")}
        if (best := Exact(menu.problem).best(["error"], limits, choice)) is not None:
            mixed.append(measured(best))
    knee = max(uniform, key=lambda row: row["index"]["gated"], default=None)
    front = pareto_front(np.array([row["error"] for row in mixed]), np.array([row["bytes"] for row in mixed]))
    return document(
        {
            "target": deployment.target.name,
            "task": subject.metric.task,
            "latency_source": deployment.costs.source,
            "float": {"bytes": subject.source.bytes, "latency_ms": float_ms},
            "notes": subject.notes,
            "uniform": uniform,
            "mixed": [mixed[index] for index in front],
            "knee_bits": knee["bits"] if knee and knee["index"]["gated"] > 0 else None,
        }
    )
