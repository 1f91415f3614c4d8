"""The table of tasks. Outputs serve the first task for which they show one of the sets of clues."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Feed
from onnxmpq.metrics.boxes import find_layout
from onnxmpq.metrics.classes import Accuracy, Decisions, MeanIoU
from onnxmpq.metrics.detections import Displacement, MeanAP
from onnxmpq.metrics.guard import FEW_COLUMNS, Guard, guard_for_scores
from onnxmpq.metrics.losses import BinaryDivergence, Cosine, Divergence, Loss, Unexplained
from onnxmpq.metrics.measures import Measure
from onnxmpq.metrics.numbers import NDCG, RSquared
from onnxmpq.metrics.outputs import is_mask
from onnxmpq.task_names import Task

DEFAULT_NOISE, DEFAULT_KL = 10 ** (-23 / 10), 0.02  # the first is 23 dB


@dataclass(frozen=True)
class Evidence:
    """What is known of the float model's outputs."""

    references: Sequence[Feed]
    floats: Sequence[str]  # the outputs that hold real numbers; most tasks speak of the first
    discrete: Sequence[str]  # those that hold labels
    clues: Collection[str] = field(default_factory=set)
    class_axis: int = -1
    is_guess: bool = False  # nothing but the graph and the values names the task

    @property
    def shape(self) -> tuple[int, ...]:
        return self.references[0][self.floats[0]].shape if self.floats else ()

    def first(self, task: Task, axis: int | None = None) -> str:
        """The first float output, which must have two or more values along `axis`."""
        if not self.floats:
            raise InputError(f"--task {task} needs a float output. Use --task tensor.")
        if axis is not None and (self.shape[axis:][:1] or (1,)) < (2,):
            raise InputError(
                f"--task {task} needs a float output with two or more values on its last axis. "
                "Use --task multi-label for one yes-or-no score, or else --task regress or tensor."
            )
        return self.floats[0]


class Scoring(NamedTuple):
    loss: Loss | None = None  # without one, every output counts by its noise
    measure: Measure | None = None
    guard: Guard | None = None  # it holds where the task is a guess
    is_always_guarded: bool = False


class TaskRule(NamedTuple):
    clues: list[set[str]]  # `graph.task` and `prepare.task` find them
    fit: Callable[[Evidence], Scoring]
    error_name: str
    default_error: float
    error_per_point: float  # a first guess at the error that costs one point of the measure
    squared_deviation: float  # for each unit of error: of the probability moved (by Pinsker), or of the amplitude
    agreement_name: str = "top-1 agreement"
    accuracy_name: str = "accuracy"
    bounds_error: bool = True  # the default goal does, beside the outputs' noise


def _classify(seen: Evidence) -> Scoring:
    if seen.discrete and not seen.floats:
        return _tensor(seen)
    loss = Divergence(name := seen.first("classify", seen.class_axis), seen.class_axis).fitted(seen.references)
    is_doubtful = not {"normalised", "chosen from", "tokens"} & set(seen.clues)
    measure = (MeanIoU if len(seen.shape) > 3 else Accuracy)(name, loss)
    return Scoring(loss, measure, guard_for_scores(loss, seen.references) if is_doubtful else None)


def _multi_label(seen: Evidence) -> Scoring:
    loss = BinaryDivergence(seen.first("multi-label"), None).fitted(seen.references)
    answers = np.concatenate([Decisions(loss).answers(x).ravel() for x in seen.references])
    return Scoring(loss, Decisions(loss), Guard(is_blind=len(np.unique(answers)) < 2))


def _regress(seen: Evidence) -> Scoring:
    def head(name: str) -> Unexplained:
        shapes = {x[name].shape[-1:] for x in seen.references}
        has_columns = len(shapes) == 1 and (
            first[name].ndim == 2 or (first[name].ndim > 2 and max(shapes) <= (FEW_COLUMNS,))
        )
        return Unexplained(name, -1 if has_columns else None)

    first = seen.references[0]
    loss = head(seen.first("regress")).fitted(seen.references)
    heads = [x for x in map(head, seen.floats) if all(len(x.rows(y)) == len(loss.rows(y)) for y in seen.references)]
    return Scoring(loss, RSquared(heads), Guard(per_error=4), is_always_guarded=len(seen.floats) > 1)


def _rank(seen: Evidence) -> Scoring:
    loss = Unexplained(name := seen.first("rank"), -1 if seen.shape[1:] == (2,) else None)
    return Scoring(loss.fitted(seen.references), NDCG(name))


def _detect(seen: Evidence) -> Scoring:
    if not (layout := find_layout(seen.references)):
        raise InputError(
            "--task detect needs rows of a box and a score, in one output or several, and found none on this data. "
            "Export the model with its boxes decoded, give pictures that it finds something in, or use --task tensor."
        )
    return Scoring(Displacement.fit(layout, seen.references), MeanAP.fit(layout, seen.references))


def _embed(seen: Evidence) -> Scoring:
    return Scoring(Cosine(seen.first("embed", -1), -1), None, Guard(per_error=8))


def _tensor(seen: Evidence) -> Scoring:
    measure = None
    if seen.discrete and ("labelled" in seen.clues or len(seen.references[0]) == 1):
        measure = (MeanIoU if is_mask(seen.discrete[0], seen.references) else Accuracy)(seen.discrete[0])
    return Scoring(None, measure, Guard(per_error=4), is_always_guarded=True)


TASKS: dict[Task, TaskRule] = {
    "detect": TaskRule(
        [{"scored list", "sorted"}, {"boxes", "named boxes"}],
        _detect,
        "squared displacement",
        0.01,
        0.01,
        1,
        "mAP against float",
        "mAP",
    ),
    "next-token": TaskRule([{"tokens"}], _classify, "KL", DEFAULT_KL, DEFAULT_KL, 0.5),
    "embed": TaskRule(
        [{"rows", "pooled"}], _embed, "1 − cosine", DEFAULT_NOISE / 2, DEFAULT_NOISE, 2, bounds_error=False
    ),
    "classify": TaskRule(
        [{"normalised"}, {"chosen from"}, {"rows", "layer"}, {"only choices"}],
        _classify,
        "KL",
        DEFAULT_KL,
        DEFAULT_KL,
        0.5,
    ),
    "multi-label": TaskRule(
        [{"rows", "sigmoid"}, {"one value", "sigmoid"}],
        _multi_label,
        "KL per label",
        DEFAULT_KL,
        0.002,
        0.5,
        "F1 against float",
        "F1",
    ),
    "regress": TaskRule([{"one value"}], _regress, "1 − R²", 0.01, 0.01, 1, "R² against float", "R²"),
    "rank": TaskRule([], _rank, "1 − R²", 0.01, 0.005, 1, "nDCG@10 against float", "nDCG@10"),
    "tensor": TaskRule([set()], _tensor, "noise/signal", DEFAULT_NOISE, DEFAULT_NOISE, 1, bounds_error=False),
}
ERROR_NAMES: dict[str, str] = {name: rule.error_name for name, rule in TASKS.items()}
MEASURE_NAMES: dict[str, tuple[str, str]] = {name: (x.agreement_name, x.accuracy_name) for name, x in TASKS.items()}


def infer_task(clues: set[str]) -> Task:
    return next(name for name, rule in TASKS.items() if any(needed <= clues for needed in rule.clues))
