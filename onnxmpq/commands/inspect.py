"""Layers and their costs on a target, from the model alone."""

import platform
from collections.abc import Iterable
from typing import Any

from onnxmpq.backends import backend_for
from onnxmpq.costs.profiled import timings_of
from onnxmpq.errors import InputError
from onnxmpq.formats import FLOAT
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.load import Source
from onnxmpq.graph.package import Package, Shapes
from onnxmpq.hardware.schema import ProfiledOperator, Tabled
from onnxmpq.hardware.target import Target
from onnxmpq.ops import find_layers, workload
from onnxmpq.ops.normalise import normalise
from onnxmpq.prepare.calibration import steps_on
from onnxmpq.problem.allowed import everything
from onnxmpq.problem.deployment import Deployment
from onnxmpq.problem.shapes import deployed_feed, trace_at
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.report.records import document


def deploy_without_data(package: Package, target: Target) -> Deployment:
    """With every format allowed, on a made-up feed."""
    model, backend = steadied(normalise(package.source.model), hold=False), backend_for(target)
    feed, steps = deployed_feed(model, package.scenario.shapes), steps_on(target, model, find_layers(model))
    allowed, work = everything(steps, target), workload(model, steps, trace_at(model, feed))
    return Deployment(backend, feed, steps, allowed, work, backend.costs(model, steps, allowed, work, feed))


def inspect(package: Package, target: Target) -> dict[str, Any]:
    deployment = deploy_without_data(package, target)
    layers = []
    for step in deployment.steps:
        if layer := step.layer:
            costs = {}
            for format_, cost in deployment.costs.steps[step.name].items():
                size = stored_bytes(layer, grid) if (grid := target.grid(layer.kind, format_)) else layer.array.nbytes
                if format_ in (*deployment.allowed[step.name], FLOAT):
                    costs[str(format_)] = {"energy_mj": None, **cost, "bytes": size}
            macs = deployment.work.steps[step.name].macs
            facts = {"name": layer.name, "op": layer.op, "kind": layer.kind, "params": layer.array.size}
            layers.append(facts | {"macs": macs, "costs": costs})
    return document(
        {
            "target": target.name,
            "latency_source": deployment.costs.source,
            "shapes": {name: list(array.shape) for name, array in deployment.feed.items()},
            "float": {"bytes": package.bytes, "energy_mj": None, **deployment.costs.of_float_model},
            "layers": layers,
        }
    )


def profile(sources: Iterable[Source], target: Target, shapes: Shapes, name: str) -> Target:
    """`target`, with its measurements on this machine written down as a table."""
    if target.costs.source != "measured":
        raise InputError(
            f"The target {target.name} is not measured, so it cannot be profiled. Start from cpu or openvino."
        )
    timings: list[ProfiledOperator] = []
    unused = set(shapes)
    for source in sources:
        own = {key: shape for key, shape in shapes.items() if key in source.model.inputs}
        deployment = deploy_without_data(Package.of(source, own), target)
        timings += timings_of(deployment.costs, deployment.work, target)
        unused -= set(source.model.inputs)
    if unused:
        raise InputError(f"--shape names {min(unused)!r}, which is no input of these models. Correct the name.")
    how = target.costs.provider if target.costs.engine == "onnxruntime" else target.costs.engine
    machine = f"{platform.system()} on {platform.machine()}"
    description = f"{machine}, profiled with {how} on {target.costs.threads} thread(s)."
    changes = {"name": name, "description": description, "costs": Tabled(source="table", timings=timings)}
    return target.model_copy(update=changes)
