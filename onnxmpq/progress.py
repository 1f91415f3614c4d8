"""Long loops announce themselves here. Nothing is shown unless the caller installs a display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, repeat
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str, int], Iterable[Any]]

display: ContextVar[Display | None] = ContextVar("display", default=None)
_whole: ContextVar[tuple[str, Iterator[int]] | None] = ContextVar("whole", default=None)


def track(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    if label and (whole := _whole.get()) and whole[0] == label:
        return (item for item, _ in zip(items, chain(whole[1], repeat(0)), strict=False))
    show = display.get()
    return show(items, label, total) if show and label else items


@contextmanager
def as_one(label: str, total: int) -> Iterator[None]:
    """The loops with this label, of `total` items together, count as one. So the time left is that of them all."""
    steps = iter(track(range(total), label, total))
    token = _whole.set((label, steps))
    try:
        yield
        next(steps, None)  # which ends the loop
    finally:
        _whole.reset(token)
