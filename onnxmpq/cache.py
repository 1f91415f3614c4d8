"""Finished stages, on disk, under the hash of all that decided them. A run that was killed resumes from here.

An entry is one file: its arrays, then a JSON tree that says where they are, then that tree's length, then a
checksum of all that. Nothing is pickled, and arrays are mapped and not loaded.
"""

import dataclasses
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from onnxmpq import memory, scratch
from onnxmpq.hashing import files_sha256
from onnxmpq.versions import versions

T = TypeVar("T")
SUFFIX = ".stage"
CHECKSUM_BYTES, BLOCK_BYTES = 4, 1 << 20
DEFAULT_BYTES = 10_000_000_000


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path | None  # None keeps nothing
    limit: float = DEFAULT_BYTES
    key: str = ""

    def under(self, *facts: object) -> "Cache":
        """For stages that also depend on `facts`, whose repr must hold all that matters."""
        return dataclasses.replace(self, key=hashlib.sha256(repr((self.key, facts)).encode()).hexdigest())

    def stage(self, name: str, compute: Callable[[], T]) -> T:
        """What `compute` gives: numbers, text and arrays, in lists, tuples, dicts and this package's dataclasses."""
        found = self.read(name)
        return self.write(name, compute()) if found is None else found

    def read(self, name: str) -> Any:
        """None if there is no such entry, or it is damaged."""
        if self.folder:
            with suppress(OSError, ValueError, LookupError, TypeError):
                if _is_intact(path := self.folder / self._file(name)):
                    return _read(path)
        return None

    def write(self, name: str, value: T) -> T:
        """Returns the value as it was stored. A cache that cannot be written costs time, and stops nothing."""
        if self.folder:
            with suppress(OSError):
                self._write(path := self.folder / self._file(name), value)
                value = _read(path)
                self._trim(self.folder)
        return value

    def _file(self, name: str) -> str:
        return self.under(_code(), name).key + SUFFIX

    def _write(self, path: Path, value: object) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with scratch.Folder(inside=path.parent) as stage:
            (part := stage / "part").touch(0o600)
            with part.open("r+b") as file:
                tree = json.dumps(_encoded(value, file)).encode()
                file.write(tree + len(tree).to_bytes(8))
                file.write(_checksum(file, file.tell()))
            part.replace(path)

    def _trim(self, folder: Path) -> None:
        """The entries that were used longest ago go first."""
        entries = [(path.stat(), path) for path in folder.iterdir() if path.suffix.startswith(SUFFIX)]
        room = self.limit
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            room -= stat.st_size
            if room < 0:
                path.unlink(missing_ok=True)


@cache
def _code() -> tuple[str, ...]:
    """Another version of the code may compute something else."""
    return files_sha256(Path(__file__).parent.rglob("*.py")), *versions().values()


def _checksum(file: IO[bytes], length: int) -> bytes:
    """Of the first `length` bytes, after which the file is left. CRC-32 finds accidents, and is as fast as a disk."""
    file.seek(0)
    crc = 0
    for start in range(0, length, BLOCK_BYTES):
        crc = zlib.crc32(file.read(min(BLOCK_BYTES, length - start)), crc)
    return crc.to_bytes(CHECKSUM_BYTES)


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return _checksum(file, file.seek(0, os.SEEK_END) - CHECKSUM_BYTES) == file.read()


def _read(path: Path) -> Any:
    map_ = memory.mapped(path)
    end = len(map_) - CHECKSUM_BYTES - 8
    value = _decoded(json.loads(map_[end - int.from_bytes(map_[end : end + 8]) : end]), map_)
    os.utime(path)
    return value


def _encoded(value: Any, file: IO[bytes]) -> Any:
    def all_of(items: Any) -> Iterator[Any]:
        return (_encoded(item, file) for item in items)

    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return ["text", value.tolist()]
        return ["array", value.shape, value.dtype.name, *memory.append(file, value)]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return ["record", type(value).__module__, type(value).__name__, *all_of(fields)]
    if isinstance(value, Mapping):
        return ["dict", *all_of(value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *all_of(value)]
    return value.item() if isinstance(value, np.generic) else value


def _decoded(tree: Any, map_: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, *parts = tree
    if kind == "array":
        return memory.view(map_, *parts)
    if kind == "dtype":
        return np.dtype(parts[0])
    if kind == "text":
        return np.array(parts[0], object)
    items = [_decoded(part, map_) for part in parts]
    if kind != "record":
        return {"dict": dict, "list": list, "tuple": tuple}[kind](items)
    record = vars(sys.modules[items[0]])[items[1]]
    if not (isinstance(record, type) and dataclasses.is_dataclass(record) and record.__module__.startswith("onnxmpq.")):
        raise ValueError("not one of this package's records")
    return record(*items[2:])
