"""Has a model's quality moved since its release, by more than sampling explains?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnxmpq.metrics import Quality, Task
from onnxmpq.metrics.intervals import log_spread
from onnxmpq.metrics.tasks import TASKS
from onnxmpq.registry.releases import Accepted

SIGMAS = 2.6  # chance passes this about once in 200 times


@dataclass(frozen=True)
class Drift:
    measure: str
    released: float  # in points
    now: float
    points: float  # positive is worse
    beyond_chance: bool


def drifts(then: Accepted, now: Quality, task: Task) -> Iterator[Drift]:
    for measure in "accuracy", "agreement":
        before, after = getattr(then, measure), getattr(now, measure)
        if before is not None and after is not None:
            shares = [
                ((max(x, 0) / 100 * n + 1) / (n + 2), n + 2) for x, n in ((before, then.samples), (after, now.samples))
            ]
            deviation = math.sqrt(sum(p * (1 - p) / n for p, n in shares))  # Agresti and Caffo's
            yield Drift(measure, before, after, before - after, shares[0][0] - shares[1][0] > SIGMAS * deviation)

    # Agreement moves by whole samples, so the error shows a shift long before it does.
    before, after = (100 * math.sqrt(x.error * TASKS[task].squared_deviation) for x in (then, now))
    spread = math.hypot(*(log_spread(x.error, x.standard_error) for x in (then, now)))
    is_clear = now.error == math.inf or math.log((now.error + 1e-12) / (then.error + 1e-12)) > SIGMAS * spread
    yield Drift("deviation", before, after, after - before, is_clear or _is_noisier(then, now))


def _is_noisier(then: Accepted, now: Quality) -> bool:
    """A confident classifier's error comes from a few samples, and proves little. Its outputs' noise comes from all."""
    if not 0 < now.noise_ratio < math.inf:
        return False
    spread = math.log(now.noise_interval[1] / now.noise_ratio) / 2 * math.sqrt(1 + now.samples / then.samples)
    return (then.sqnr_db - now.sqnr_db) / 10 * math.log(10) > SIGMAS * spread
