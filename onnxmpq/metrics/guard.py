"""A guard on how much of the outputs' variation between samples survives.

An inferred task may be the wrong one, and its error blind: two regressed values look like two class scores. And an
offset that all samples share makes any noise look small.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxmpq.formats import Feed
from onnxmpq.metrics.losses import RowLoss
from onnxmpq.metrics.outputs import Output, variation

MOST_LOST = 0.04  # so that R² stays above 0.95
FEW_COLUMNS = 16  # so few may each be a quantity of its own
# Among many classes most of the noise falls on scores that are far from winning. ResNet-18 loses 0.06 at a KL of 0.013.
MOST_LOST_OF_MANY, MANY_PER_KL = 0.5, 25.0
CLASS_LIKE = 0.5  # the least variance of scores between samples at which KL feels their noise
BALANCED = 0.1  # training through a softmax moves a row's mean this little, beside its scores
ONE_ANSWER = 0.95  # the share of rows with the same top score from which top-1 agreement says nothing
LEAST_DROP = 0.5  # points; what a goal of no drop at all is guarded as


@dataclass(frozen=True)
class Guard:
    most_lost: float = MOST_LOST
    per_error: float = 0.5  # a goal that allows an error allows so many times as much to be lost
    is_blind: bool = False  # the task's measure cannot see any damage

    def limit(self, error: float, drop: float | None = None) -> float:
        """Noise of r times the variance carries up to √r/π of the values across any threshold."""
        limit = max(self.most_lost, self.per_error * error)
        return min(limit, (math.pi * max(drop, LEAST_DROP) / 100) ** 2) if self.is_blind and drop is not None else limit


def guard_for_scores(scores: RowLoss, references: Sequence[Feed]) -> Guard | None:
    """For raw scores that were taken for classes. None where the values bear that out."""
    rows = np.concatenate([x[:: len(x) // 64 + 1] for x in map(scores.rows, references)])
    rows = rows[:, np.isfinite(rows).all(0)]
    if len(rows) < 2 or not rows.size:
        return Guard()
    variance = rows.var(0).mean()
    if variance > CLASS_LIKE and rows.mean(1).var() * rows.shape[1] < BALANCED * variance:
        return None
    if np.bincount(rows.argmax(1)).max() >= ONE_ANSWER * len(rows):
        return Guard(is_blind=True)
    return Guard(MOST_LOST_OF_MANY, MANY_PER_KL) if rows.shape[1] > FEW_COLUMNS and variance > CLASS_LIKE else Guard()


def varying_parts(output: Output, references: Sequence[Feed]) -> tuple[Output, Output]:
    """The output in the parts that are guarded: with the power that varies between samples, and with all of it."""
    values = [reference[output.name] for reference in references]
    variance, shape = variation(values), values[0].shape
    if len(shape) == 2 and 1 < variance.shape[1] <= FEW_COLUMNS:
        power = np.square(np.concatenate(values).clip(-1e9, 1e9), dtype=np.float64).mean(0)
        output = Output(output.name, 1, np.arange(shape[1]), power)
    varying = output.by_part(variance) / np.maximum(output.by_part(np.ones_like(variance)), 1)
    return replace(output, power=np.where(varying > 1e-12 * output.power, varying, np.inf)), output
