"""A registry that is a plain folder: NAME/VERSION/files.

A version is written aside, flushed to disk, and renamed into place. A rename onto a folder that holds files fails, so
of two writers one takes the number and the other tries the next. There is no lock for a killed writer to leave.
An empty file, .issued/NAME/VERSION, remembers each number when its folder is gone.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from onnxmpq import scratch
from onnxmpq.errors import InputError
from onnxmpq.names import MANIFEST
from onnxmpq.registry.releases import Damaged, Release, gaps

ISSUED, RETIRED = ".issued", ".retired"


class FolderRegistry:
    def __init__(self, root: Path, writing: bool) -> None:
        self.root = root
        if not writing and not root.is_dir():
            raise InputError(f"There is no registry at {root}. Give the folder that `quantize --registry` wrote to.")

    def check_writable(self, name: str) -> None:
        for place in self.root / name, self.root / ISSUED / name:
            existing = next(x for x in (place, *place.absolute().parents) if os.path.lexists(x))
            if not (existing.is_dir() and os.access(existing, os.W_OK)):
                raise InputError(
                    f"Releases cannot go to {self.root}: {existing} is not a writable folder. Change --registry."
                )

    def add(self, name: str, fill: Callable[[Path], Release]) -> Release:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        with scratch.Folder(inside=self.root / name) as stage:
            release = fill(stage)
            for file in filter(Path.is_file, stage.rglob("*")):
                with file.open("r+b") as opened:
                    os.fsync(opened.fileno())
                file.chmod(file.stat().st_mode & ~0o222)
            version = self._claim(name, stage)
        for known in {(name, version), *self._issued()} - self._marked(ISSUED):
            with suppress(OSError):  # another user's name
                self._mark(ISSUED, *known)
        return release.model_copy(update={"version": version})

    def versions(self) -> list[tuple[str, int]]:
        return sorted(self._issued() - self._marked(RETIRED))

    def read(self, name: str, version: int) -> Release:
        if not (place := self.root / name / str(version)).exists():
            raise Damaged.deleted(name, version)
        try:
            return Release.parse((place / MANIFEST).read_text("utf-8", "replace"), name, version)
        except OSError as error:
            fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
            raise Damaged(f"The {MANIFEST} of {name}:{version} {fault}. Restore it from a backup.") from error

    def files(self, release: Release) -> AbstractContextManager[Path]:
        return nullcontext(self.root / release.name / str(release.version))

    def retire(self, name: str, version: int) -> None:
        for kind in ISSUED, RETIRED:
            self._mark(kind, name, version)

    def _issued(self) -> set[tuple[str, int]]:
        """A folder that never held a release is the user's own."""
        held = {file.parent for sign in (MANIFEST, "source") for file in self.root.glob(f"*/*/{sign}")}
        known = self._marked(ISSUED) | {(x.parent.name, int(x.name)) for x in held if x.name.isdecimal()}
        present = {(name, number) for name in dict(known) for number in _numbers(self.root / name)}
        return known | present | gaps(known)

    def _claim(self, name: str, stage: Path) -> int:
        while True:
            number = max([0, *_numbers(self.root / name), *_numbers(self.root / ISSUED / name)]) + 1
            try:
                stage.rename(place := self.root / name / str(number))
                return number
            except OSError:
                if not place.exists():
                    raise

    def _marked(self, kind: str) -> set[tuple[str, int]]:
        return {(home.name, number) for home in (self.root / kind).glob("*") for number in _numbers(home)}

    def _mark(self, kind: str, name: str, version: int) -> None:
        (home := self.root / kind / name).mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (home / str(version)).touch(exist_ok=False)


def _numbers(home: Path) -> list[int]:
    return [int(entry.name) for entry in home.glob("*") if entry.name.isdecimal()]
