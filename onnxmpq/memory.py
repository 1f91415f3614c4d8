"""Keep large arrays in files, mapped into memory, so that only those in use take any."""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

LARGE = 2_000_000  # bytes
ARENA = 1 << 28  # bytes per file; each holds a file descriptor open
ALIGNMENT = 64
SHED_AFTER = 50_000_000  # bytes

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_arenas: weakref.WeakKeyDictionary[mmap.mmap, IO[bytes]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_read = 0
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_arenas.clear)  # or two processes would write to the same places


def mapped(file: Path | IO[bytes]) -> mmap.mmap:
    """A whole file, read-only."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            return mapped(opened)
    with _lock:
        _maps.add(found := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return found


def shed(read: int = SHED_AFTER) -> None:
    """Note that so many mapped bytes were read. Once there are enough, hand their pages back to the system."""
    global _read
    with _lock:
        _read += read
        if _read >= SHED_AFTER and hasattr(mmap, "MADV_DONTNEED"):
            _read = 0
            for map_ in _maps:
                map_.madvise(mmap.MADV_DONTNEED)


def make_room() -> None:
    """Between two stages: hand back the mapped pages, and the freed memory that the C library would keep."""
    shed()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def append(file: IO[bytes], array: npt.NDArray[Any]) -> tuple[int, bool]:
    """Write `array` at the next aligned place. Returns that place, and whether it was written transposed."""
    transposed = np.isfortran(array)
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.write(np.ascontiguousarray(array.T if transposed else array).reshape(-1).view(np.uint8).data)
    shed(array.nbytes)
    return offset, transposed


def view(
    map_: mmap.mmap, shape: tuple[int, ...], dtype: Any, offset: int, transposed: bool = False
) -> npt.NDArray[Any]:
    return np.ndarray(shape, dtype, map_, offset, order="F" if transposed else "C")


def spilled(array: npt.NDArray[Any], large: int = LARGE) -> npt.NDArray[Any]:
    """The same values; in a temporary file if they are many, and not in a file already."""
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if array.nbytes < large or array.dtype.hasobject or isinstance(owner, mmap.mmap):
        return array
    with _lock:
        map_, file = _arena_with_room(array.nbytes + ALIGNMENT)
        place = append(file, array)
        file.flush()
    return view(map_, array.shape, array.dtype, *place)


def _arena_with_room(size: int) -> tuple[mmap.mmap, IO[bytes]]:
    """An arena's file has no name, and is gone once its last array is."""
    for map_, file in _arenas.items():
        if file.tell() + size <= len(map_):
            return map_, file
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(max(size, ARENA))
    _arenas[map_ := mapped(file)] = file
    weakref.finalize(map_, file.close)
    return map_, file
