"""A registry that is a plain folder: NAME/VERSION/files.

A version is written aside, flushed to disk, and renamed into place. A rename onto a folder that holds files fails, so
of two writers one takes the number and the other tries the next. There is no lock for a killed writer to leave.
"""

import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from onnxmpq.errors import InputError
from onnxmpq.names import MANIFEST
from onnxmpq.registry.releases import Damaged, Release

STAGING = ".staging-"
ABANDONED_SECONDS = 24 * 3600


class FolderRegistry:
    def __init__(self, root: Path, writing: bool) -> None:
        self.root, existing = root, next(x for x in (root, *root.absolute().parents) if x.exists())
        if writing and not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise InputError(f"Releases cannot go to {root}: {existing} is not a writable folder. Change --registry.")
        if not writing and not root.is_dir():
            raise InputError(f"There is no registry at {root}. Give the folder that `quantize --registry` wrote to.")

    def add(self, name: str, fill: Callable[[Path], Release]) -> Release:
        stage = self.root / name / f"{STAGING}{uuid.uuid4().hex}"
        stage.mkdir(parents=True)
        try:
            release = fill(stage)
            for file in filter(Path.is_file, stage.rglob("*")):
                with file.open("r+b") as opened:
                    os.fsync(opened.fileno())
                file.chmod(file.stat().st_mode & ~0o222)
            return release.model_copy(update={"version": self._claim(stage)})
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            self._sweep(stage.parent)

    def versions(self) -> list[tuple[str, int]]:
        """A folder that never held a release is the user's own."""
        homes = [home for home in self.root.iterdir() if any(home.glob(f"*/{MANIFEST}")) or any(home.glob("*/source"))]
        return sorted((home.name, number) for home in homes for number in _numbers(home))

    def read(self, name: str, version: int) -> Release:
        try:
            return Release.parse(
                (self.root / name / str(version) / MANIFEST).read_text("utf-8", "replace"), name, version
            )
        except FileNotFoundError as error:
            raise Damaged(f"The {MANIFEST} of {name}:{version} is missing. Restore it from a backup.") from error

    def files(self, release: Release) -> AbstractContextManager[Path]:
        return nullcontext(self.root / release.name / str(release.version))

    def _claim(self, stage: Path) -> int:
        while True:
            place = stage.with_name(str(number := max(_numbers(stage.parent), default=0) + 1))
            try:
                stage.rename(place)
                return number
            except OSError:
                if not place.exists():
                    raise

    def _sweep(self, home: Path) -> None:
        for stage in home.glob(f"{STAGING}*"):
            with suppress(OSError):
                if time.time() - stage.stat().st_mtime > ABANDONED_SECONDS:
                    shutil.rmtree(stage)


def _numbers(home: Path) -> list[int]:
    return [int(entry.name) for entry in home.iterdir() if entry.name.isdecimal()]
