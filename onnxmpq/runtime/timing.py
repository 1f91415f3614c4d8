"""Time models against each other, by a clock that other processes do not move.

On a shared machine a long run is interrupted more surely than a short one, so the wall clock flatters the faster
model. The calling thread's CPU time stands still meanwhile. That thread works or spins from the start of a run to its
end, so on a quiet machine the two clocks agree.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from onnxmpq.formats import Array, Feed

MIN_ROUNDS, MAX_ROUNDS = 5, 15
SECONDS = 1.0  # after which no more rounds start
TURN_SECONDS = 0.005  # a model keeps the core this long, so that it runs on warm caches as it will when deployed
LONG_SECONDS = 0.015  # a run this long warms the caches itself
MAX_TICK_SECONDS = 1e-4  # Windows and some sandboxes count CPU time in ticks of 10 ms or more, which is no use

Clock = Callable[[], float]


class Runner(Protocol):
    @property
    def on_cpu(self) -> bool:
        """False if another device does the work, while the calling thread may sleep."""

    def run(self, feed: Feed) -> object: ...


def take_turns(runners: Sequence[Runner], feed: Feed, seconds: float = SECONDS) -> Array:
    """[rounds, runners]: each turn's best time, in milliseconds."""
    clock = cpu_clock() if all(runner.on_cpu for runner in runners) else time.perf_counter
    rounds: list[list[float]] = []
    end = clock() + seconds
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and clock() < end):
        rounds.append([_turn(runner, feed, clock) for runner in runners])
    return 1e3 * np.array(rounds)


@cache
def cpu_clock() -> Clock:
    """The calling thread's CPU time, where the system keeps it finely enough."""
    readings = [time.thread_time()]
    while len(readings) < 4:
        if (now := time.thread_time()) > readings[-1]:
            readings.append(now)
    return time.thread_time if np.diff(readings).min() < MAX_TICK_SECONDS else time.perf_counter


def _turn(runner: Runner, feed: Feed, clock: Clock) -> float:
    times: list[float] = []
    while sum(times) < (LONG_SECONDS if len(times) < 2 else TURN_SECONDS) and len(times) < 20:
        start = clock()
        runner.run(feed)
        times.append(clock() - start)
    return min(times)


@dataclass(frozen=True)
class Timing:
    float_ms: float
    latency_ms: float
    noise: float  # how far the ratio of the two may be off, as a share of it

    @property
    def ratio(self) -> float:
        return self.latency_ms / self.float_ms

    @classmethod
    def pooled(cls, timings: Sequence["Timing"]) -> "Timing":
        """Of the same two files, loaded anew each time. Where their weights land in memory moves them by percents."""
        ratios = np.array([x.ratio for x in timings])
        ratio, float_ms = float(np.median(ratios)), float(np.median([x.float_ms for x in timings]))
        return cls(float_ms, ratio * float_ms, max(1 - float(ratios.min()) / ratio, *(x.noise for x in timings)))


def time_against(source: Runner, candidate: Runner, feed: Feed, closely: bool) -> Timing:
    """A budget is worth timing `closely`; to tell faster from slower takes less."""
    turns = take_turns([source, candidate], feed, SECONDS if closely else SECONDS / 4)
    ratios = turns[:, 1] / turns[:, 0]
    ratio, float_ms = float(np.median(ratios)), float(np.median(turns[:, 0]))
    # About two standard errors of a median, from the median deviation, which one disturbed turn does not move.
    noise = 3.7 * float(np.median(np.abs(ratios / ratio - 1))) / len(ratios) ** 0.5
    return Timing(float_ms, ratio * float_ms, noise)
