"""Fit a task's metric to the float model's outputs."""

from collections.abc import Sequence

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Feed
from onnxmpq.metrics.guard import varying_parts
from onnxmpq.metrics.metric import Metric
from onnxmpq.metrics.outputs import class_weights, describe_output, is_mask, variation
from onnxmpq.metrics.tasks import DEFAULT_NOISE, TASKS, Evidence
from onnxmpq.task_names import Task


def fit_metric(task: Task, references: Sequence[Feed], noise_weight: float = 0.0) -> Metric:
    """For outputs of which nothing is known but their values."""
    floats = [name for name, value in references[0].items() if value.dtype.kind == "f"]
    return metric_for(task, Evidence(references, floats, [x for x in references[0] if x not in floats]), noise_weight)


def metric_for(task: Task, seen: Evidence, noise_weight: float = 0.0) -> Metric:
    """With the parts and scales that the float model's outputs show."""
    references, rule = seen.references, TASKS[task]
    for name in seen.floats:
        if any(np.isnan(reference[name].max(initial=0)) for reference in references):
            raise InputError(
                f"The float model's output {name!r} holds NaN on this data. Check how the inputs are prepared."
            )
    loss, measure, guard, is_always_guarded = rule.fit(seen)
    outputs = [describe_output(name, [reference[name] for reference in references]) for name in seen.floats]
    labels = [name for name in seen.discrete if not loss or loss.counts_labels]
    discrete = {name: class_weights(name, references) if is_mask(name, references) else None for name in labels}
    share = None
    if outputs and (power := float(outputs[0].power[outputs[0].part].mean())):
        share = min(float(variation([x[outputs[0].name] for x in references]).mean()) / power, 1)
    guarded = []
    if guard:
        parts = [varying_parts(output, references) for output in outputs]
        weight = rule.default_error / guard.most_lost / max(sum(len(x.power) for x, _ in parts), 1)
        # The prices need to know of the guard only where it binds before the limit on noise does.
        guarded = [(x, weight * (guard.most_lost * x.power < DEFAULT_NOISE * whole.power)) for x, whole in parts]
    guard = guard if seen.is_guess or is_always_guarded else None
    return Metric(task, outputs, discrete, loss, noise_weight, measure, share, guard, guarded)
