"""Layers and their costs on a target, from the model alone."""

import platform
from collections.abc import Iterable
from typing import Any

from onnxmpq.backends.former import costs_on
from onnxmpq.costs.profiled import timings_of
from onnxmpq.errors import InputError
from onnxmpq.formats import FLOAT, Feed
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.load import Source
from onnxmpq.hardware.schema import Measured, ProfiledOperator, Tabled
from onnxmpq.hardware.target import Target
from onnxmpq.ops import find_layers, workload
from onnxmpq.ops.normalise import normalise
from onnxmpq.prepare.calibration import steps_on
from onnxmpq.problem.allowed import everything
from onnxmpq.problem.deployment import Deployment, Shapes, deployed_feed, trace_at
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.report.records import document


def deploy(source: Source, target: Target, shapes: Shapes) -> tuple[Deployment, Feed]:
    """With every format on offer, on a made-up feed."""
    model = steadied(normalise(source.model), hold=False)
    feed = deployed_feed(model, shapes)
    seen = trace_at(model, feed)
    steps = steps_on(target, model, find_layers(model))
    allowed, work = everything(steps, target), workload(model, steps, seen)
    return Deployment(target, steps, allowed, work, costs_on(target, model, steps, allowed, work, feed)), feed


def inspect(source: Source, target: Target, shapes: Shapes) -> dict[str, Any]:
    deployment, feed = deploy(source, target, shapes)
    layers = []
    for step in deployment.steps:
        if layer := step.layer:
            costs = {}
            for format_, cost in deployment.costs.steps[step.name].items():
                size = stored_bytes(layer, grid) if (grid := target.grid(layer.kind, format_)) else layer.array.nbytes
                if format_ in (*deployment.allowed[step.name], FLOAT):
                    costs[str(format_)] = {"energy_mj": None, **cost, "bytes": size}
            macs = deployment.work.steps[step.name].macs
            layers.append(
                {
                    "name": layer.name,
                    "op": layer.op,
                    "kind": layer.kind,
                    "params": layer.array.size,
                    "macs": macs,
                    "costs": costs,
                }
            )
    return document(
        {
            "target": target.name,
            "latency_source": deployment.costs.source,
            "shapes": {name: list(array.shape) for name, array in feed.items()},
            "float": {"bytes": source.bytes, "energy_mj": None, **deployment.costs.of_float_model},
            "layers": layers,
        }
    )


def profile(sources: Iterable[Source], target: Target, shapes: Shapes, name: str) -> Target:
    """`target`, with its measurements on this machine written down as a table."""
    if not isinstance(target.costs, Measured):
        raise InputError(
            f"The target {target.name} is not measured, so it cannot be profiled. Start from cpu or openvino."
        )
    timings: list[ProfiledOperator] = []
    unused = set(shapes)
    for source in sources:
        deployment, _ = deploy(
            source, target, {key: shape for key, shape in shapes.items() if key in source.model.inputs}
        )
        timings += timings_of(deployment.costs, deployment.work, target)
        unused -= set(source.model.inputs)
    if unused:
        raise InputError(f"--shape names {min(unused)!r}, which is no input of these models. Correct the name.")
    how = target.costs.engine if target.costs.engine == "openvino" else target.costs.provider
    description = (
        f"{platform.system()} on {platform.machine()}, profiled with {how} on {target.costs.threads} thread(s)."
    )
    changes = {"name": name, "description": description, "costs": Tabled(source="table", timings=timings)}
    return target.model_copy(update=changes)
