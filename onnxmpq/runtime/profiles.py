"""What each kernel of a model takes. Runtimes profile by the wall clock, so interruptions have to be taken out."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from onnxmpq.formats import Feed
from onnxmpq.runtime.timing import Runner, cpu_clock, take_turns

INTERRUPTION_MS = 0.4  # a scheduler gives another process the core for longer than this
STEADY = 0.25  # cold caches only ever add time, so this quantile is steadier than the mean


class KernelTime(NamedTuple):
    name: str
    op: str
    ms: float


class Profiler(Runner, Protocol):
    def kernels(self) -> list[KernelTime]:
        """What ran, after the runtime's own optimisation, in order. Ends the profile."""


def uninterrupted(durations: Sequence[float]) -> list[float]:
    """Those of a kernel's durations that no other process had a part in, if it was ever left alone."""
    limit = min(durations) + INTERRUPTION_MS
    return [ms for ms in durations if ms < limit]


def profile(profilers: Sequence[Profiler], feed: Feed, seconds: float) -> list[list[KernelTime]]:
    wall, cpu = time.perf_counter(), cpu_clock()()
    turns = take_turns(profilers, feed, seconds)
    share = min((cpu_clock()() - cpu) / (time.perf_counter() - wall), 1)
    totals = turns.min(axis=0).tolist()
    return [without_waits(x.kernels(), ms, share if x.on_cpu else 1) for x, ms in zip(profilers, totals, strict=True)]


def without_waits(kernels: Sequence[KernelTime], total_ms: float, share: float) -> list[KernelTime]:
    """A kernel that outlasts the scheduler's slice is interrupted in every run, and has only a `share` of its time.

    So the longest are cut to that share, until all add up to no more than the `total_ms` that a run really takes.
    """
    result, excess = list(kernels), sum(kernel.ms for kernel in kernels) - total_ms
    for index in np.argsort([-kernel.ms for kernel in kernels]):
        wait = min(max(excess, 0), kernels[index].ms * (1 - share))
        result[index], excess = kernels[index]._replace(ms=kernels[index].ms - wait), excess - wait
    return result
