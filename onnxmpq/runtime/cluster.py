"""Send the jobs of `parallel.spread` to a Dask cluster."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from onnxmpq import parallel
from onnxmpq.errors import InputError, first_line

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS, WORKER_SECONDS = 10, 60
ATTEMPTS = 4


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
    with client:
        _check_workers(client)
        token = parallel.machines.set(partial(_map, client))
        try:
            yield
        finally:
            parallel.machines.reset(token)


def _check_workers(client: "Client") -> None:
    try:
        client.wait_for_workers(1, WORKER_SECONDS)
    except TimeoutError as error:
        raise InputError("The Dask cluster has no workers. Start some with `dask worker`.") from error
    for package in "onnxmpq", "onnxruntime":
        for worker, found in client.run(version, package, on_error="return").items():
            if found != version(package):
                raise InputError(f"The Dask worker {worker} lacks {package} {version(package)}. Install it there.")


def _map(client: "Client", function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    """The function, which holds the model, goes to each worker once. If it is lost with a worker, it goes again."""
    from distributed import KilledWorker

    left = deque(jobs)
    for attempt in itertools.count(1):
        try:
            (shared,) = client.scatter([function], broadcast=True, hash=False, timeout=WORKER_SECONDS)
            ahead, running = 2 * sum(client.nthreads().values()) or 1, deque[Any]()
            while left:
                for job in itertools.islice(left, len(running), ahead):
                    (sent,) = client.scatter([partial(_apply, job)], hash=False, timeout=WORKER_SECONDS)
                    running.append(client.submit(_apply, shared, sent, pure=False))
                result = running.popleft().result()
                left.popleft()
                yield result
            return
        except (CancelledError, KilledWorker, OSError) as error:
            if attempt == ATTEMPTS:
                raise InputError(
                    f"The Dask cluster keeps losing workers: {first_line(error)}. Check their logs and their memory."
                ) from error


def _apply(argument: Any, function: Callable[[Any], Any]) -> Any:
    return function(argument)
