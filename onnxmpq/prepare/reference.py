"""The user's file in stock onnxruntime, and how far another file's outputs are from its."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnxmpq.data.samples import Sample
from onnxmpq.formats import Feed
from onnxmpq.graph.chance import ROUNDINGS, chancy_nodes, held, steadied, unrounded
from onnxmpq.graph.load import Source, load
from onnxmpq.graph.model import op
from onnxmpq.memory import shed, spilled
from onnxmpq.metrics import Metric, Quality, Tally, UserMetric
from onnxmpq.parallel import pmap, shards, spread_shards
from onnxmpq.runtime.session import Session

KEPT_LOADED_BYTES, KEPT_FOR_TIMING_BYTES = 100_000_000, 300_000_000  # of a float model that is not in use
SMALL_OUTPUT = 20_000  # bytes; anything larger waits in a file


class Case(NamedTuple):
    sample: Sample
    expected: Sample  # it loads the float model's outputs


class Reference:
    def __init__(self, source: Source) -> None:
        self.source, self.chancy = source, list(chancy_nodes(source.model))
        self._session: Session | None = None
        self._latest: dict[tuple[Path, bool], Session] = {}
        self._lock = threading.Lock()

    def session(self) -> Session:
        with self._lock:
            self._session = self._session or self.open(self.source.path)
            return self._session

    def run(self, feed: Feed) -> Feed:
        return self.session().run(feed)

    def make_room(self, kept_bytes: int = KEPT_LOADED_BYTES) -> None:
        """Unload the latest file, and the float model too if it is larger than this."""
        self._latest.clear()
        if self.source.bytes > kept_bytes:
            self._session = None

    def open(self, path: Path, fuse_qdq: bool = True) -> Session:
        """The source or a quantized form of it; for a model that draws random numbers, its steady twin."""
        return Session(steadied(load(path).model) if self.chancy else path, fuse_qdq=fuse_qdq, borrow=False)

    def latest(self, path: Path, fuse_qdq: bool) -> Session:
        """As `open`, for files that take turns: one stays loaded until the next is wanted."""
        if (path, fuse_qdq) not in self._latest:
            self.make_room(KEPT_FOR_TIMING_BYTES)
            self._latest[path, fuse_qdq] = self.open(path, fuse_qdq)
        return self._latest[path, fuse_qdq]

    def case(self, sample: Sample, outputs: Feed | None = None) -> Case:
        """Without `outputs`, the float model runs whenever they are wanted."""
        return Case(sample, Sample(sample.index, lambda _: outputs or self.run(sample.load())))

    def outputs(self, samples: Sequence[Sample]) -> list[Feed]:
        def run(sample: Sample) -> Feed:
            return {name: spilled(y, SMALL_OUTPUT) for name, y in self.run(sample.load()).items()}

        return list(pmap(run, samples, "Running the float model"))

    def with_draws(self, samples: list[Sample]) -> list[Sample]:
        """`samples`, each with the whole numbers that the steady twin takes as inputs."""
        if not (roundings := [node for node in self.chancy if op(node) in ROUNDINGS]):
            return samples
        free = Session(steadied(self.source.model, hold=False))

        def completed(sample: Sample) -> Sample:
            values = free.run(sample.load())
            draws = {held(node): ROUNDINGS[op(node)](values[unrounded(node)]) for node in roundings}
            return replace(sample, read=lambda index: sample.read(index) | draws)

        return list(pmap(completed, samples, "Drawing random numbers"))


def measure_quality(
    session: Session, metric: Metric, cases: Sequence[Case], label: str, own: UserMetric | None = None
) -> Quality:
    parts = spread_shards(partial(_compared, session, metric, bool(own), label), shards(cases), label, len(cases))
    tallies, results = zip(*(pair for part in parts for pair in part), strict=True)
    quality = metric.total(tallies, [case.sample.group for case in cases])
    if not own:
        return quality
    expected = [{name: spilled(y) for name, y in case.expected.load().items()} for case in cases]
    return replace(quality, own=own.score(expected, results, [case.sample.index for case in cases]))


def _compared(
    session: Session, metric: Metric, keep: bool, label: str, cases: Sequence[Case]
) -> list[tuple[Tally, Feed]]:
    def compare(case: Case) -> tuple[Tally, Feed]:
        expected, result = case.expected.load(), session.run(case.sample.load())
        tally = metric.compare(expected, result, case.sample.labels)
        shed(sum(y.nbytes for y in expected.values()))
        return tally, {name: spilled(y) for name, y in result.items() if keep}

    return list(pmap(compare, cases, label))
