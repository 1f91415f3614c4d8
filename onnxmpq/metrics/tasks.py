"""The table of tasks. An output serves the first task whose clues it shows; `graph.task` finds them."""

from collections.abc import Callable
from typing import NamedTuple

from onnxmpq.formats import Array
from onnxmpq.metrics.losses import Cosine, Divergence
from onnxmpq.task_names import Task

DEFAULT_NOISE, DEFAULT_KL = 10 ** (-23 / 10), 0.02  # the first is 23 dB


class TaskRule(NamedTuple):
    clues: set[str]
    fit_loss: Callable[[list[Array]], Cosine | Divergence] | None  # to the first output; else all count by their noise
    error_name: str
    default_error: float
    squared_deviation: float  # for each unit of error: of the probability moved (by Pinsker), or of the amplitude


TASKS: dict[Task, TaskRule] = {
    "next-token": TaskRule({"tokens"}, Divergence.fit, "KL", DEFAULT_KL, 0.5),
    "embed": TaskRule({"rows", "pooled"}, lambda _: Cosine(), "1 − cosine", DEFAULT_NOISE / 2, 2),
    "classify": TaskRule({"rows", "scores"}, Divergence.fit, "KL", DEFAULT_KL, 0.5),
    "tensor": TaskRule(set(), None, "noise/signal", DEFAULT_NOISE, 1),
}
ERROR_NAMES: dict[str, str] = {name: rule.error_name for name, rule in TASKS.items()}
