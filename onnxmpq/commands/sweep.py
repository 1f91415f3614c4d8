"""QuIDE's protocol: every uniform width, run for real, beside the best mixed allocation of the same size and speed."""

from pathlib import Path
from typing import Any

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Format
from onnxmpq.pipeline.run import Run
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.problem.request import Request
from onnxmpq.problem.space import search_space
from onnxmpq.report.records import document
from onnxmpq.search.exact import Exact
from onnxmpq.search.problem import pareto_front
from onnxmpq.tune.indexing import index_for, performance_of


def sweep(given: ModelAndData, request: Request, scratch: Path) -> dict[str, Any]:
    if not given.layers:
        raise InputError("The model has no float weights that can be quantized, so there is nothing to sweep.")
    prepared = Run(given, request, scratch).prepare(request)
    (deployment,), (evaluator,) = prepared.deployments, prepared.evaluators
    space, float_ms = search_space(prepared.pricing, deployment), deployment.costs.of_float_model["latency_ms"]

    def measured(choice: Array) -> dict[str, Any]:
        built = evaluator.build(space.allocation(choice))
        size, quality, timing = built.amounts["bytes"], evaluator.validation_quality(built), evaluator.timing(built)
        latency_ms = timing.ratio * float_ms if timing else float(space.problem.totals(choice)["latency_ms"])
        raw, gated = index_for(given, request.delta, quality).of(size, latency_ms, performance_of(quality))
        return {
            "bytes": size,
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
        for step, f in space.options
        if step.layer and f.weight_bits <= 8 and not (f.coded or f.block or f.floating)
    }
    for bits in sorted(fixed, reverse=True):
        choice = space.uniform(Format(bits, 8))
        uniform.append({"bits": bits, **measured(choice)})
        totals = space.problem.totals(choice)
        limits = {quantity: float(totals[quantity]) for quantity in ("bytes", "latency_ms")}
        if (best := Exact(space.problem).best(["error"], limits, choice)) is not None:
            mixed.append(measured(best))
    knee = max(uniform, key=lambda row: row["index"]["gated"], default=None)
    front = pareto_front(np.array([row["error"] for row in mixed]), np.array([row["bytes"] for row in mixed]))
    return document(
        {
            "target": deployment.backend.target.name,
            "task": given.metric.task,
            "latency_source": deployment.costs.source,
            "float": {"bytes": given.package.bytes, "latency_ms": float_ms},
            "notes": given.notes,
            "uniform": uniform,
            "mixed": [mixed[index] for index in front],
            "knee_bits": knee["bits"] if knee and knee["index"]["gated"] > 0 else None,
        }
    )
