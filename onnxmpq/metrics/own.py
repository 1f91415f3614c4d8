"""A metric that only the user can compute, such as mAP or word error rate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Feed
from onnxmpq.metrics.intervals import margin
from onnxmpq.metrics.quality import OwnScore

GROUPS = 10


@dataclass(frozen=True)
class UserMetric:
    """`function(outputs, indices)` scores a model on some validation samples; `max_drop` is then in its units.

    `outputs` has a dict of the model's outputs for each sample, and `indices` gives each sample's place in `val_data`,
    or in `data` if there is none, by which the function finds its own ground truth.
    """

    name: str
    function: Callable[[list[Feed], list[int]], float]
    higher_is_better: bool = True

    def score(self, references: Sequence[Feed], results: Sequence[Feed], indices: Sequence[int]) -> OwnScore:
        """The interval is a jackknife's, which leaves out a tenth of the samples at a time and repeats none."""
        sign, count, groups = 1 if self.higher_is_better else -1, len(indices), min(GROUPS, len(indices))

        def both(kept: Sequence[int]) -> list[float]:
            return [
                float(self.function([x[i] for i in kept], [indices[i] for i in kept])) for x in (references, results)
            ]

        before, after = both(range(count))
        if not math.isfinite(before):
            raise InputError(f"The metric {self.name!r} is {before} for the float model. Make it return a number.")
        if not math.isfinite(after):
            return OwnScore(self.name, before, after, math.inf, (math.inf, math.inf))
        pairs = [both([i for i in range(count) if i % groups != g]) for g in range(groups) if groups > 1]
        half = margin(float(np.std([a - b for a, b in pairs] or 0)) * math.sqrt(groups - 1), groups)
        half = max(half, 3 * abs(before) / count)  # what n samples never show may still befall 3 in n
        drop = sign * (before - after)
        return OwnScore(self.name, before, after, drop, (drop - half, drop + half))
