"""Open a registry, put a verified model in it, and find one again."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from onnxmpq.errors import InputError
from onnxmpq.graph.load import Source
from onnxmpq.hashing import files_sha256
from onnxmpq.names import MANIFEST, MAX_LENGTH, REPORT, SAFE_NAME, named_after, readable
from onnxmpq.registry.folder import FolderRegistry
from onnxmpq.registry.mlflow import MlflowRegistry
from onnxmpq.registry.releases import Accepted, Registry, Release

SOURCE = "source"


def open_registry(place: str | os.PathLike[str], writing: bool = False) -> Registry:
    if re.match(r"(mlflow\+)?https?://", str(place)):
        return MlflowRegistry(str(place).removeprefix("mlflow+"))
    if "://" in str(place).removeprefix("file://"):
        raise InputError(
            "A registry is a folder, or an MLflow server's http:// or https:// address. Give one of those."
        )
    return FolderRegistry(Path(str(place).removeprefix("file://")), writing)


def default_name(model: object) -> str:
    return named_after(Path(model)) if isinstance(model, str | os.PathLike) else "model"


def checked_name(name: str) -> str:
    if len(name) > MAX_LENGTH or not re.fullmatch(SAFE_NAME, name):
        raise InputError(f"--name {name!r} cannot name a release. Use up to 100 letters, digits, '_', '-' and '.'.")
    return name


def release(
    registry: Registry, name: str, model: Path, source: Source, texts: Mapping[str, bytes], fused: bool
) -> Release:
    """`model` lies in a folder of its own. The float model is stored too, for audits to compare with."""
    report, float_model = json.loads(texts[REPORT]), f"{SOURCE}/{readable(source.path.name)}"
    copies = {f"{SOURCE}/{readable(place)}": file for place, file in source.parts.items()}
    copies |= {file.name: file for file in model.parent.iterdir()}

    def fill(stage: Path) -> Release:
        for place, file in copies.items():
            (stage / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, stage / place)
        for place, text in texts.items():
            (stage / place).write_bytes(text)
        made = Release(
            name=name,
            created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            target=report["target"],
            task=report["task"],
            bytes=report["quantized"]["bytes"],
            fused=fused,
            criteria=report["checks"],
            quality=Accepted.model_validate(report["quantized"] | {"samples": report["samples"]["validation"]}),
            source=float_model,
            **{key: value for key, value in report["provenance"].items() if key.endswith("sha256")},
            files={place: files_sha256([stage / place]) for place in sorted([*copies, *texts])},
        )
        (stage / MANIFEST).write_text(made.model_dump_json(indent=1, exclude={"version"}) + "\n", "utf-8")
        return made

    return registry.add(name, fill)


def find(registry: Registry, wanted: str) -> list[tuple[str, int]]:
    """The versions that NAME or NAME:VERSION stands for, the latest last."""
    versions = registry.versions()
    if not (found := [(name, number) for name, number in versions if wanted in (name, f"{name}:{number}")]):
        names = ", ".join(f"{name}:{number}" for name, number in list(dict(versions).items())[:10]) or "nothing"
        raise InputError(f"The registry has no {wanted!r}. It holds {names}; `onnxmpq registry list` shows all.")
    return found
