"""What the API's functions share: checks of their arguments, and a place to work in."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import platformdirs

from onnxmpq import scratch
from onnxmpq.cache import DEFAULT_BYTES, Cache
from onnxmpq.errors import InputError
from onnxmpq.goals import Budget
from onnxmpq.report import folder

PathLike = str | os.PathLike[str]
WIDTHS = (2, 3, 4, 5, 6, 7, 8)


@contextmanager
def scratch_folder(out: PathLike | None = None) -> Iterator[Path]:
    if out is not None:
        folder.check_folder(Path(out))
    with scratch.Folder() as path:
        yield path


def open_cache(cache: bool | PathLike, size: str | int | None) -> Cache:
    if cache is False:
        return Cache(None)
    place = cache if cache is not True else os.environ.get("ONNXMPQ_CACHE") or platformdirs.user_cache_path("onnxmpq")
    limit = Budget.parse(size or os.environ.get("ONNXMPQ_CACHE_SIZE") or DEFAULT_BYTES, "bytes", "--cache-size")
    if limit.relative:
        raise InputError("--cache-size cannot be a percentage. Give an amount, such as 10GB.")
    return Cache(Path(place), limit.amount)


def check_choices(**options: tuple[object, Any]) -> None:
    for name, (value, allowed) in options.items():
        if value is not None and value not in get_args(allowed):
            raise InputError(f"{name} cannot be {value!r}. Choose one of {', '.join(get_args(allowed))}.")


def checked_widths(bits: Collection[int] | None) -> Collection[int] | None:
    if bits is not None and not (bits and set(bits) <= {*WIDTHS, 12, 16, 32}):
        raise InputError(
            f"--bits cannot be {bits}. Give widths from 2 to 8, 12, 16 for float16 or 32 for float, such as 2,4,8."
        )
    return bits
