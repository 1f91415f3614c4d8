"""Settle what a model's outputs mean, from the graph, the values, the labels and the config.json beside it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxmpq.data.classes import model_config
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen
from onnxmpq.graph.surgery import cut
from onnxmpq.graph.task import Making, graph_clues, making_of
from onnxmpq.metrics import Metric, Task
from onnxmpq.metrics.boxes import find_layout
from onnxmpq.metrics.classes import MeanIoU
from onnxmpq.metrics.detections import MeanAP
from onnxmpq.metrics.fitting import metric_for
from onnxmpq.metrics.measures import is_whole
from onnxmpq.metrics.tasks import Evidence, infer_task
from onnxmpq.runtime.session import Session

LOOKED_AT = 8  # samples
MIN_LEVELS = 16  # rounded numbers that span fewer are labels
PROBLEM_TYPES: dict[str, Task] = {
    "single_label_classification": "classify",
    "multi_label_classification": "multi-label",
    "regression": "regress",
}
# A class in transformers, the axes of its first output, and its task.
ARCHITECTURES: list[tuple[str, set[int], Task]] = [
    (r"For(Sequence|Image|Audio|Video)Classification|ForMultipleChoice", {2}, "classify"),
    (r"For(Token|AudioFrame)Classification|ForCTC", {3}, "classify"),
    (r"ForSemanticSegmentation", {4}, "classify"),
    (r"ForDepthEstimation", {3, 4}, "regress"),
    (r"ForObjectDetection", {2, 3}, "detect"),
]


def task_metric(
    task: Task | None,
    model: Model,
    layers: list[Layer],
    seen: Mapping[str, Seen],
    path: Path,
    references: Mapping[Sample, Feed],
    labels: Sequence[Array],
    noise_weight: float,
) -> Metric:
    """For `task`, or else for the one that is inferred. `references` are the float model's outputs."""
    outputs = list(references.values())
    makings = {name: found for name in outputs[0] if (found := making_of(model, seen, name))}
    floats = [name for name, y in outputs[0].items() if y.dtype.kind == "f" and name not in makings]
    quantities = [name for name, x in makings.items() if x.is_rounded and _span(name, outputs) >= MIN_LEVELS]
    evidence = Evidence(outputs, floats + quantities, [x for x in outputs[0] if x not in floats + quantities])

    clues, axis = set[str](), -1
    if floats:
        clues, axis = _clues(graph_clues(model, layers, floats[0], evidence.shape), evidence, makings)
    elif not quantities and any(x.class_axis is not None for x in makings.values()):
        clues = {"only choices"}
    if labels:
        clues.add("labelled")
    configured = _by_config(model_config(path), evidence.shape, clues)
    shown = _by_labels(labels, evidence.shape) if labels and configured != "rank" else None  # relevance has any form
    named = task or shown or configured
    evidence = replace(evidence, clues=clues, class_axis=axis, is_guess=not (named or labels))
    metric = metric_for(named or infer_task(clues), evidence, noise_weight)

    # A source that is an output itself is priced already, and so are the labels that the task's loss speaks of.
    judged = {*quantities, *metric.discrete}
    hidden = {x for name, x in makings.items() if name in judged and x.source not in floats}
    return replace(metric, inner=_inner_metrics(model, sorted(hidden, key=str), list(references)[:LOOKED_AT]))


def task_notes(metric: Metric) -> list[str]:
    """Where the task's name does not say how the outputs were judged."""
    notes = []
    if isinstance(metric.measure, MeanIoU):
        notes.append("The answers are masks, so agreement, accuracy and the drop are in points of mean IoU.")
    if not metric.outputs:
        notes.append("The model gives only labels, so its error is the share of them that changed.")
    if isinstance(metric.measure, MeanAP):
        notes.append(
            f"mAP against float takes its detections with a score from {metric.measure.confident:.2g} as the truth."
        )
    if metric.guard and metric.guard.is_blind:
        notes.append(
            f"The task {metric.task} is a guess, and the float model gives all samples the same answer, so the "
            "outputs' values were guarded closely. Name the task with --task."
        )
    return notes


def _clues(clues: set[str], seen: Evidence, makings: Mapping[str, Making]) -> tuple[set[str], int]:
    """The graph's `clues` with those that the values add, and the axis on which class scores would lie."""
    name, shape = seen.floats[0], seen.shape
    if len(shape) in (1, 2, 3) and (layout := find_layout(seen.references)):
        clues = clues | {"boxes", *["scored list"] * (len(layout.scores) == 1 and not layout.logits)}
    for axis in reversed(range(len(shape) > 1, len(shape))):
        if shape[axis] > 1 and all(_is_normalised(x[name], axis) for x in seen.references[:LOOKED_AT]):
            return clues - {"pooled"} | {"normalised"}, axis
    for making in makings.values():
        if making.source == name and making.class_axis is not None and shape[making.class_axis] > 1:
            return clues - {"pooled"} | {"chosen from"}, making.class_axis
    is_ragged = len({x[name].shape[-1:] for x in seen.references}) > 1
    is_picture = len(shape) > 3 and shape[1] != shape[2] and (shape[-1] == shape[-2] or shape[1] < shape[-1])
    return clues, 1 if len(shape) > 2 and ("convolved" in clues or is_ragged or is_picture) else -1


def _is_normalised(scores: Array, axis: int) -> bool:
    """Whether they are probabilities or their logarithms, however the graph spells its softmax."""
    if not scores.size:
        return True
    chances = scores if scores.min() >= 0 else np.exp(np.minimum(scores, 1))
    return np.allclose(chances.sum(axis, np.float64), 1, atol=1e-2 if scores.dtype == np.float16 else 1e-3)


def _span(name: str, outputs: Sequence[Feed]) -> float:
    return max((float(x[name].max()) - float(x[name].min(initial=0)) for x in outputs if x[name].size), default=0)


def _by_labels(labels: Sequence[Array], shape: tuple[int, ...]) -> Task | None:
    """Where their form leaves one task."""
    if labels[0].dtype.names:
        return "detect"
    if not shape:
        return None
    if not all(map(is_whole, labels)):
        return "regress"
    if len(shape) == 4 and labels[0].ndim > 2:
        return "multi-label" if 1 in (shape[1], shape[-1]) or labels[0].shape == shape else "classify"
    if len(shape) == 2 and labels[0].shape[1:] == shape[1:]:
        rows = np.concatenate(labels)
        return "regress" if not np.isin(rows, (0, 1)).all() else "multi-label" if np.any(rows.sum(1) != 1) else None
    if len(shape) == 3 and labels[0].shape[1:] == shape[1:2]:
        return None if shape[2] > 1000 else "classify"  # so many are a vocabulary
    return "multi-label" if shape[1:] in ((), (1,)) and all(np.isin(x, (0, 1)).all() for x in labels) else None


def _by_config(config: Mapping[str, object], shape: tuple[int, ...], clues: set[str]) -> Task | None:
    """The file may describe a head that the export left off, so the output must have that head's shape."""
    classes, architectures = config.get("id2label"), str(config.get("architectures"))
    task = next((x for name, axes, x in ARCHITECTURES if re.search(name, architectures) and len(shape) in axes), None)
    if task in ("detect", "regress"):
        return task if task == "regress" or "boxes" in clues else None
    if not shape or (isinstance(classes, dict) and len(classes) not in shape[1:]) or "pooled" in clues:
        return None
    if len(shape) == 2 and (problem := PROBLEM_TYPES.get(str(config.get("problem_type")))):
        task = problem
    if task and "one value" in clues:
        is_cross_encoder = any(key.startswith(("sbert_ce", "sentence_transformers")) for key in config)
        return "rank" if is_cross_encoder else "multi-label" if task == "multi-label" else "regress"
    return "multi-label" if task == "classify" and "sigmoid" in clues else task


def _inner_metrics(model: Model, makings: Sequence[Making], samples: Sequence[Sample]) -> list[Metric]:
    if not (makings := [x for x in makings if x.source in model.producer]):
        return []
    session = Session(cut(steadied(model), (x.source for x in makings)))
    values = [session.run(sample.load()) for sample in samples]

    def metric(name: str, axis: int | None) -> Metric:
        if axis is None or values[0][name].shape[axis] < 2:
            return metric_for("tensor", Evidence(values, [name], []))
        return metric_for("classify", Evidence(values, [name], [], class_axis=axis))

    return [metric(x.source, x.class_axis) for x in makings]
