"""Send the jobs of `parallel.spread` to a Dask cluster."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxmpq import parallel
from onnxmpq.errors import InputError, first_line
from onnxmpq.versions import versions

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS, WORKER_SECONDS, RESTART_SECONDS = 10, 60, 20
ATTEMPTS = 4
RESUME = "The same command then resumes from the stages that are finished."


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError.missing_extra("--cluster", "dask") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {first_line(error)}. Start one with `dask scheduler`."
        ) from error
    with _quiet(), client:
        with _scheduler_watched(client):
            _check_workers(client)
        token = parallel.machines.set(partial(_map, client))
        try:
            yield
        finally:
            parallel.machines.reset(token)


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask's client logs a traceback when it gives up on a scheduler. The error that follows says all there is."""
    log = logging.getLogger("distributed.client")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def _scheduler_watched(client: "Client") -> Iterator[None]:
    """Once the scheduler is gone, Dask's calls fail in many ways, down to a bare Exception."""
    try:
        yield
    except Exception as error:
        if _is_connected(client):
            raise
        raise InputError(f"The Dask scheduler was lost. Start it again, or leave out --cluster. {RESUME}") from error


def _is_connected(client: "Client") -> bool:
    with suppress(Exception):
        return client.status == "running" and client.nthreads() is not None
    return False


def _await_worker(client: "Client", seconds: float, otherwise: str) -> None:
    try:
        client.wait_for_workers(1, seconds)
    except TimeoutError as error:
        raise InputError(otherwise) from error


def _check_workers(client: "Client") -> None:
    _await_worker(client, WORKER_SECONDS, "The Dask cluster has no workers. Start some with `dask worker`.")
    wanted = versions()
    # A lambda travels as code, and so also reaches a worker that lacks this package.
    ask = lambda: __import__("onnxmpq.versions").versions.versions()  # noqa: E731
    for worker, found in client.run(ask, on_error="return").items():
        for package in "onnxmpq", "onnxruntime":
            if not isinstance(found, dict) or found[package] != wanted[package]:
                raise InputError(f"The Dask worker {worker} lacks {package} {wanted[package]}. Install it there.")


def _map(client: "Client", function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    """The function, which holds the model, goes to each worker once. If it is lost with a worker, it goes again."""
    from distributed import KilledWorker

    left = deque(jobs)
    none_left = f"The Dask cluster has lost all its workers. Check their logs and memory, and start some. {RESUME}"
    with _scheduler_watched(client):
        for attempt in itertools.count(1):
            _await_worker(client, RESTART_SECONDS, none_left)
            try:
                yield from _results(client, function, left)
                return
            except (CancelledError, KilledWorker, OSError) as error:
                if client.status != "running":
                    raise
                if attempt == ATTEMPTS:
                    raise InputError(
                        f"The Dask cluster keeps losing workers: {first_line(error)}. Check their logs and memory."
                    ) from error


def _results(client: "Client", function: Callable[[Any], Any], left: deque[Any]) -> Iterator[Any]:
    """A job leaves `left` once its result is in hand."""
    threads, running = client.nthreads(), deque[Any]()
    (shared,) = client.scatter([function], broadcast=True, hash=False, timeout=RESTART_SECONDS)
    # Dask's memory manager keeps only as many copies as there are tasks that wait for them. These wait for good.
    holders = [client.submit(id, shared, resources={"onnxmpq-never": 1}, pure=False) for _ in threads]
    while left:
        for job in itertools.islice(left, len(running), 2 * sum(threads.values()) or 1):
            (sent,) = client.scatter([partial(_apply, job)], hash=False, timeout=RESTART_SECONDS)
            running.append(client.submit(_apply, shared, sent, pure=False))
        result = running.popleft().result()
        left.popleft()
        yield result
    del holders


def _apply(argument: Any, function: Callable[[Any], Any]) -> Any:
    return function(argument)
