"""Time models against each other. They take turns, so that a busy machine slows all alike."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.runtime.engines import Runner

MIN_ROUNDS, MAX_ROUNDS = 5, 15
SECONDS = 1.0  # after which no more rounds start
TURN_SECONDS = 0.005  # a model keeps the core this long, so that it runs on warm caches as it will when deployed
LONG_SECONDS = 0.015  # a run this long warms the caches itself


def take_turns(runners: Sequence[Runner], feed: Feed, seconds: float = SECONDS) -> Array:
    """[rounds, runners]: each turn's best time, in milliseconds."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and time.perf_counter() < end):
        rounds.append([_turn(runner, feed) for runner in runners])
    return 1e3 * np.array(rounds)


def _turn(runner: Runner, feed: Feed) -> float:
    times: list[float] = []
    while sum(times) < (LONG_SECONDS if len(times) < 2 else TURN_SECONDS) and len(times) < 20:
        start = time.perf_counter()
        runner.run(feed)
        times.append(time.perf_counter() - start)
    return min(times)


@dataclass(frozen=True)
class Timing:
    float_ms: float
    latency_ms: float
    noise: float  # how far the ratio of the two may be off, as a share of it


def time_against(source: Runner, candidate: Runner, feed: Feed, closely: bool) -> Timing:
    """A budget is worth timing `closely`; to tell faster from slower takes less."""
    turns = take_turns([source, candidate], feed, SECONDS if closely else SECONDS / 4)
    ratios = turns[:, 1] / turns[:, 0]
    ratio, float_ms = float(np.median(ratios)), float(np.median(turns[:, 0]))
    # About two standard errors of a median, from the median deviation, which one interruption does not move.
    noise = 3.7 * float(np.median(np.abs(ratios / ratio - 1))) / len(ratios) ** 0.5
    return Timing(float_ms, ratio * float_ms, noise)
