"""Put results in place, so that a reader never finds half of one and nothing of the user's is overwritten."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from onnxmpq.errors import InputError
from onnxmpq.names import ALLOCATION, CLOSEST, MANIFEST, MODEL, REPORT, TEXTS

RESULT_FILES = (MODEL, f"{MODEL}.data", CLOSEST, *TEXTS)
PREVIOUS = "previous"


def check_folder(out: Path, inputs: Collection[Path] = ()) -> None:
    """Refuse, before the work starts, a folder that the results cannot or must not go to."""
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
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
    if present and not ((out / REPORT).exists() and (out / ALLOCATION).exists()) and present != [out / ALLOCATION]:
        raise InputError(
            f"{present[0]} is not from an earlier run, and would be replaced. Move it, or choose another --out."
        )


@contextmanager
def staged(out: Path) -> Iterator[Callable[[str], Path]]:
    """Gives a place for each file by its name. They move into `out` together once all are whole, the model last."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=out) as stage:
        yield lambda name: Path(stage) / f"{name}.part"
        for file in sorted(Path(stage).iterdir(), key=lambda file: file.stem == MODEL):
            file.replace(out / file.stem)


def write_texts(out: Path, texts: Mapping[str, str]) -> None:
    with staged(out) as stage:
        for name, text in texts.items():
            stage(name).write_text(text, "utf-8")


def write_result(out: Path, model: Path, met: bool, texts: Mapping[str, str]) -> Path:
    """A miss moves an earlier model.onnx and its reports into previous/, so that no script ships it by mistake."""
    with staged(out) as stage:
        for name, text in texts.items():
            stage(name).write_text(text, "utf-8")
        for file in model.parent.iterdir():  # any external data keeps the name that the model knows it by
            shutil.copyfile(file, stage(CLOSEST if file == model and not met else file.name))
        old = [out / name for name in RESULT_FILES if (out / name).exists()]
        if not met and out / MODEL in old:
            (out / PREVIOUS).mkdir(exist_ok=True)
            for file in old:
                file.replace(out / PREVIOUS / file.name)
        for file in old:
            if not stage(file.name).exists():
                file.unlink(missing_ok=True)
    return out / (MODEL if met else CLOSEST)
