"""Ask the source that a target names for its costs."""

from collections.abc import Sequence
from pathlib import Path

from onnxmpq.costs.costs import AllowedFormats, Costs
from onnxmpq.costs.listed import listed_costs
from onnxmpq.costs.measured import engine_for, measure_costs
from onnxmpq.costs.profiled import predict_costs
from onnxmpq.costs.roofline import model_costs
from onnxmpq.formats import Feed
from onnxmpq.graph.model import Model
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.schema import Measured, Modelled
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import Workload


def costs_on(
    target: Target, model: Model, steps: Sequence[Step], allowed: AllowedFormats, work: Workload, feed: Feed
) -> Costs:
    """`work` is that of a run on `feed`, which has the deployed shapes."""
    source = target.costs
    if isinstance(source, Measured):
        return measure_costs(model, steps, allowed, work, feed, target, engine_for(source))
    if isinstance(source, Modelled):
        return model_costs(steps, allowed, work, target, source)
    if source.csv:
        return listed_costs(steps, allowed, target, Path(source.csv))
    return predict_costs(steps, allowed, work, target, source.timings)
