"""Put results in place, so that a reader never finds half of one and nothing of the user's is lost.

A folder's ledger has the hash of each file that was written there. Only a file that still has that hash is ever
replaced or removed. Any other that is in the way moves to a new folder, kept-N.
"""

import itertools
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from onnxmpq import scratch
from onnxmpq.errors import InputError
from onnxmpq.hashing import files_sha256
from onnxmpq.names import ALLOCATION, CLOSEST, MANIFEST, MODEL, REPORT, TEXTS

MODEL_FILES = (MODEL, f"{MODEL}.data", CLOSEST)
RESULT_FILES = (*MODEL_FILES, *TEXTS)
LEDGER, PREVIOUS, KEPT = ".onnxmpq.sha256", "previous", "kept"

Contents = Mapping[str, Path | bytes | None]  # by name: a file to copy, its bytes, or None if there is to be none

log = logging.getLogger(__name__)


def check_folder(out: Path, inputs: Collection[Path] = ()) -> None:
    """Refuse, before the work starts, a folder that the results cannot or must not go to."""
    existing = next(folder for folder in (out, *out.absolute().parents) if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(
            f"Results cannot be written to {out}: {existing} is not a writable folder. Choose another --out."
        )
    if (out / MANIFEST).exists():
        raise InputError(f"{out} is a release, which never changes. Choose another --out.")
    if not inputs:
        return
    present = [out / name for name in RESULT_FILES if (out / name).exists()]
    if clash := next((file for file in present if file.resolve() in inputs), None):
        raise InputError(f"{clash} is the source model, and the results would replace it. Choose another --out.")
    held_a_result = REPORT in _ledger(out) or ((out / REPORT).exists() and (out / ALLOCATION).exists())
    if present and not held_a_result and present != [out / ALLOCATION]:
        raise InputError(
            f"{present[0]} is not from an earlier run, and would be replaced. Move it, or choose another --out."
        )


def write_result(out: Path, contents: Contents) -> Path:
    """Replace a whole result, and return its model's path.

    A miss moves an earlier model.onnx and its reports into previous/, so that no script ships it by mistake.
    """
    met = MODEL in contents
    write(out, dict.fromkeys(RESULT_FILES) | dict(contents), to_previous=not met and os.path.lexists(out / MODEL))
    return out / (MODEL if met else CLOSEST)


def write(out: Path, contents: Contents, to_previous: bool = False) -> None:
    """The files move into `out` together once all are whole, the model last."""
    out.mkdir(parents=True, exist_ok=True)
    with scratch.Folder(inside=out) as stage:
        for name, content in contents.items():
            if isinstance(content, Path):
                shutil.copyfile(content, stage / name)
            elif content is not None:
                (stage / name).write_bytes(content)
        new = {file.name: files_sha256([file]) for file in stage.iterdir()}
        if to_previous:
            _move_to_previous(out, contents)
        _move_in(out, stage, {name: new.get(name) for name in contents}, new)


def _move_to_previous(out: Path, names: Collection[str]) -> None:
    previous, present, ledger = out / PREVIOUS, _hashes(out, names), _ledger(out)
    if previous.is_symlink() or previous.is_file():
        _keep(out, [PREVIOUS])
    previous.mkdir(exist_ok=True)
    own = {name: sha256 for name, sha256 in present.items() if ledger.get(name) == sha256}
    _move_in(previous, out, {name: present.get(name) for name in names}, own)
    if others := present.keys() - own.keys():
        _say_kept(others, previous)


def _move_in(out: Path, source: Path, coming: Mapping[str, str | None], own: Mapping[str, str]) -> None:
    """Move files from `source`, given with their hashes, and clear the names that have none. Record the `own` ones."""
    present, ledger = _hashes(out, coming), _ledger(out)
    others = {name for name, sha256 in present.items() if not sha256 or sha256 not in (ledger.get(name), own.get(name))}
    if others & {*MODEL_FILES}:  # a model is of no use without its weights
        others |= present.keys() & {*MODEL_FILES}
    if others:
        _keep(out, others)
    entries = {name: sha256 for name, sha256 in ledger.items() if name not in coming} | dict(own)
    with scratch.Folder(inside=out) as stage:
        lines = "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(entries.items()))
        (stage / LEDGER).write_bytes(os.fsencode(lines))
        for name in sorted(coming, key=lambda name: (coming[name] is not None, name in (MODEL, CLOSEST))):
            if coming[name] is None:
                (out / name).unlink(missing_ok=True)
            else:
                (source / name).replace(out / name)
        (stage / LEDGER).replace(out / LEDGER)


def _keep(out: Path, names: Collection[str]) -> None:
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (kept := out / f"{KEPT}-{number}").mkdir()
            break
    for name in names:
        (out / name).rename(kept / name)
    _say_kept(names, kept)


def _say_kept(names: Iterable[str], place: Path) -> None:
    log.warning("Kept in %s, since it may be your own work: %s.", place, ", ".join(sorted(names)))


def _hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those that exist. A link, a folder or an unreadable file has an empty one."""
    found = {name: "" for name in names if os.path.lexists(folder / name)}
    for name in found:
        with suppress(OSError):
            if (file := folder / name).is_file() and not file.is_symlink():
                found[name] = files_sha256([file])
    return found


def _ledger(folder: Path) -> dict[str, str]:
    """It is in the format of sha256sum."""
    with suppress(OSError):
        lines = (line.partition("  ") for line in os.fsdecode((folder / LEDGER).read_bytes()).splitlines())
        return {name: sha256 for sha256, _, name in lines}
    return {}
