"""The one place where work spreads: over cores with `pmap`, and over machines with `spread`.

Threads are enough for the cores: numpy and onnxruntime release the interpreter lock. Many single-threaded jobs scale
better than one job on many threads, and their results do not depend on the number of cores.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from onnxmpq.machine import cores, memory_bytes
from onnxmpq.progress import as_one, track

T = TypeVar("T")
R = TypeVar("R")
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

SHARD = 32  # samples per job of `spread`
WORKER_BYTES = 500_000_000  # about what one thread needs, for a sample's activations or a layer's rounding

machines: ContextVar[Mapper] = ContextVar("machines", default=map)
_thread_pools = cache(ThreadpoolController)


def workers() -> int:
    return int(max(min(cores(), memory_bytes() / WORKER_BYTES), 1))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For small matrices, and for jobs that already run side by side."""
    with _thread_pools().limit(limits=1):
        yield


def pmap(function: Callable[[T], R], items: Collection[T], label: str = "", ahead: int = 3) -> Iterator[R]:
    """`map` on every core, in order. At most `ahead` items a core are running, or waiting for the reader."""
    return iter(track(_results(function, items, ahead), label, len(items)))


def spread(function: Callable[[T], R], jobs: Collection[T], label: str) -> Iterator[R]:
    """`map` for large jobs that use `pmap` themselves: one after another here, or side by side on a cluster.

    The function, the jobs and the results must pickle, and a job must change nothing, for it may run twice.
    Here, a job shows its own progress.
    """
    mapper = machines.get()
    return iter(track(mapper(function, jobs), "" if mapper is map else label, len(jobs)))


def spread_shards(function: Callable[[T], R], jobs: Collection[T], label: str, items: int) -> Iterator[R]:
    """`spread` for jobs that give this label to their `pmap`, over so many `items` in all."""
    with as_one(label if machines.get() is map else "", items):
        yield from spread(function, jobs, label)


def shards(items: Sequence[T]) -> list[Sequence[T]]:
    """Jobs of a fixed size, so that sums are added in the same order on any number of machines."""
    return [items[start : start + SHARD] for start in range(0, len(items), SHARD)]


def _results(function: Callable[[T], R], items: Collection[T], ahead: int) -> Iterator[R]:
    count = workers()
    pending: deque[Future[R]] = deque()
    with one_blas_thread(), ThreadPoolExecutor(count) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) >= ahead * count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
