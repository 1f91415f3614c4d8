"""What a release holds, and what a registry does."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from onnxmpq.errors import InputError
from onnxmpq.hashing import files_sha256
from onnxmpq.metrics import Task
from onnxmpq.names import MANIFEST

MAX_GAP = 1000  # a larger step is to a folder that someone numbered by hand, such as by its date


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name or ":" in name[:2]:
        raise ValueError("a release's files lie inside its folder")
    return name


class Accepted(BaseModel):
    """What the validation samples showed when the model was released."""

    samples: int
    error: float
    standard_error: float
    sqnr_db: float
    agreement: float | None
    accuracy: float | None


class Release(BaseModel):
    """The contents of release.json, with the version that the registry gave it."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    name: str
    version: int = 0
    created: str
    target: str
    task: Task
    bytes: int
    fused: bool  # quality is measured with onnxruntime's Q/DQ fusion on
    criteria: list[dict[str, Any]]  # the report's checks
    quality: Accepted
    source: Annotated[str, AfterValidator(_inside)]  # the float model, among the files
    source_sha256: str
    data_sha256: str
    model_sha256: str
    files: dict[Annotated[str, AfterValidator(_inside)], str]  # each one's SHA-256

    @classmethod
    def parse(cls, text: str, name: str, version: int) -> Self:
        try:
            return cls.model_validate_json(text).model_copy(update={"name": name, "version": version})
        except ValidationError as error:
            raise Damaged(f"The {MANIFEST} of {name}:{version} is damaged. Restore it from a backup.") from error

    def changed_files(self, folder: Path) -> list[str]:
        """Those that are missing from `folder`, or are not what was released."""
        changed = [
            name
            for name, sha256 in self.files.items()
            if not (folder / name).is_file() or files_sha256([folder / name]) != sha256
        ]
        with suppress(OSError, Damaged):  # a registry may hold its own record beside the file
            if self.parse((folder / MANIFEST).read_text("utf-8", "replace"), self.name, self.version) == self:
                return changed
        return [*changed, MANIFEST]

    def added_files(self, folder: Path) -> list[str]:
        """Those in `folder` that are no part of the release."""
        found = {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_symlink() or not x.is_dir()}
        return sorted(found - {*self.files, MANIFEST})

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


class Damaged(InputError):
    """A release is not what it was."""

    @classmethod
    def deleted(cls, name: str, version: int) -> Self:
        return cls(
            f"{name}:{version} was deleted. Restore it, or accept that with `onnxmpq registry retire {name}:{version}`."
        )


def gaps(versions: Iterable[tuple[str, int]]) -> set[tuple[str, int]]:
    """Numbers count up from 1, so those in between were versions too."""
    found, latest = set(), dict[str, int]()
    for name, number in sorted(versions):
        if len(between := range(latest.get(name, 0) + 1, number)) <= MAX_GAP:
            found |= {(name, x) for x in between}
        latest[name] = number
    return found


class Registry(Protocol):
    def check_writable(self, name: str) -> None:
        """Refuse, before the work starts, if a version of `name` could not be added."""

    def add(self, name: str, fill: Callable[[Path], Release]) -> Release:
        """Store the next version of `name`, whole or not at all. `fill` writes its files into an empty folder."""

    def versions(self) -> list[tuple[str, int]]:
        """Every name with each version that was issued and not retired, in order. Some may have been deleted."""

    def read(self, name: str, version: int) -> Release: ...

    def files(self, release: Release) -> AbstractContextManager[Path]:
        """A folder that holds them for a while, to be read only."""

    def retire(self, name: str, version: int) -> None:
        """Leave it out of `versions`. Its files stay as they are, and its number stays taken."""
