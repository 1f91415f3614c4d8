"""Temporary folders that do not outlast their process for long, however it ends.

A process keeps its folders in a home, whose mark it holds locked. The system drops the lock when the process dies, so
the next one to make a home in the same place can tell which others are abandoned, and removes them.
"""

import os
import shutil
import socket
import sys
import tempfile
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

MARK = "owner"
OTHER_HOST_SECONDS = 7 * 24 * 3600  # a shared disk may not show the locks of another machine


class Folder:
    """An empty folder at `path`, until it is closed or collected, or its `with` block ends.

    It lies in the system's temporary folder, or hidden `inside` another, to which its files can then be renamed.
    """

    def __init__(self, inside: Path | None = None) -> None:
        place = os.getpid(), Path(inside or tempfile.gettempdir()).absolute(), ".staging-" if inside else "onnxmpq-"
        if not ((home := _homes.get(place)) and home.path.is_dir()):
            home = _homes[place] = _Home(*place[1:])
        self.path = home.path / uuid.uuid4().hex[:12]
        self.path.mkdir()
        self.close = weakref.finalize(self, _remove, self.path, os.getpid(), home)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


class _Home:
    def __init__(self, parent: Path, prefix: str) -> None:
        for other in parent.glob(f"{prefix}*"):
            with suppress(OSError):
                if _is_abandoned(other):
                    shutil.rmtree(other)
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        mark = (self.path / MARK).open("wb", buffering=0)
        weakref.finalize(self, _leave, self.path, os.getpid(), mark)
        with suppress(OSError):  # on a disk without locks the mark stays empty, and the home is never swept
            _lock(mark)
            mark.write(f"{self.path.name}\n{socket.gethostname()}".encode())


_homes: weakref.WeakValueDictionary[tuple[int, Path, str], _Home] = weakref.WeakValueDictionary()


def _is_abandoned(home: Path) -> bool:
    """The mark names its home, so a folder that is only called like one, or is a copy of one, is left alone."""
    name, _, host = (home / MARK).read_text("utf-8", "replace").partition("\n")
    is_local = host == socket.gethostname()
    if name != home.name or not (is_local or time.time() - home.stat().st_mtime > OTHER_HOST_SECONDS):
        return False
    with (home / MARK).open("r+b") as mark:
        _lock(mark)
    return True


def _lock(file: IO[bytes]) -> None:
    """Raises OSError if it is held."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(path: Path, maker: int, _home: _Home | None = None) -> None:
    """A forked child leaves its parent's folders. Being an argument here keeps a home until its last folder goes."""
    if os.getpid() == maker:
        shutil.rmtree(path, ignore_errors=True)


def _leave(home: Path, maker: int, mark: IO[bytes]) -> None:
    mark.close()
    _remove(home, maker)
