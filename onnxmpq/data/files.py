"""Find the user's files among the strays that file managers and archives leave, and read them."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxmpq.errors import InputError

MAX_FILES = 2_000_000


def in_order(files: Iterable[Path]) -> list[Path]:
    """By name, with 2 before 10."""

    def key(file: Path) -> list[list[str | int]]:
        return [[int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", part))] for part in file.parts]

    return sorted(sorted(files), key=key)


def files_under(folder: Path) -> list[Path]:
    found = list(itertools.islice(_walk(folder, {folder.resolve()}), MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise InputError(f"{folder} holds over {MAX_FILES:,} files. Name a smaller folder; a few hundred are enough.")
    return found


def with_suffix(files: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def beside(model: Path | None, name: str) -> Path | None:
    """A hub keeps such a file next to the model, or next to its onnx/ folder."""
    folders = [model.parent, *[model.parent.parent] * (model.parent.name == "onnx")] if model else []
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or from a spreadsheet as CSV UTF-8.") from error


def read_settings(path: Path | None) -> dict[str, Any]:
    """The keys of a JSON file; none if there is no file."""
    try:
        found = json.loads(read_text(path)) if path else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}. Correct it.") from error
    return found if isinstance(found, dict) else {}


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name.startswith((".", "~$")) or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in visited:
            visited.add(entry.resolve())
            yield from _walk(entry, visited)
