"""Draw from an iterable that may be long, sorted or endless."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
MAX_ITEMS, MAX_BYTES = 100_000, 4_000_000_000  # after which an iterable counts as endless


@dataclass(eq=False)
class Stream:
    items: Iterable[Any]
    least: int  # items, which are read whatever their size
    labels: int | None = None  # if there are any, their number shows how long it is
    rows: Callable[[Any], int] = lambda item: 1  # that an item has labels for
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Any]:
        is_sized, rows, size = isinstance(self.items, Sized), 0, 0
        for count, item in enumerate(self.items):
            if self.labels is None:
                is_enough = count >= self.least and (count >= MAX_ITEMS or size >= MAX_BYTES)
            else:
                is_enough = rows >= self.labels and (count == self.least or (count > self.least and not is_sized))
            if is_enough:
                self.notes.append(f"The samples were drawn from the first {count:,} items of the data, which has more.")
                return
            yield item
            size += sum(getattr(x, "nbytes", 0) for x in (item.values() if isinstance(item, Mapping) else [item]))
            rows += 0 if self.labels is None else self.rows(item)


def reservoir(items: Iterable[Any], count: int, seed: int, keep: Callable[[int, Any], T]) -> list[T]:
    """Any item is as likely as any other to be among these. `keep` is called before the next one is read."""
    kept: dict[int, tuple[int, T]] = {}
    rng = np.random.default_rng(seed)
    for index, item in enumerate(items):
        if (slot := index if index < count else int(rng.integers(index + 1))) < count:
            kept[slot] = index, keep(index, item)
    return [item for _, item in sorted(kept.values(), key=lambda pair: pair[0])]


def is_indexed(items: Any) -> bool:
    """As a list is, or a data set that can only be indexed. Other iterables may have an index that does not work."""
    has_index = isinstance(items, Sized) and hasattr(items, "__getitem__")
    return isinstance(items, Sequence) or (has_index and not isinstance(items, Iterable))


def places(length: int, count: int, seed: int) -> list[int]:
    """At most `count` of them."""
    return sorted(np.random.default_rng(seed).choice(length, min(count, length), replace=False).tolist())
