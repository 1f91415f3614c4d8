"""Check one release again: its files against their hashes, and its quality on fresh data."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxmpq.data.dataset import Dataset
from onnxmpq.errors import InputError
from onnxmpq.names import MODEL
from onnxmpq.prepare.given import open_model, prepare
from onnxmpq.prepare.reference import measure_quality
from onnxmpq.registry.drift import drifts
from onnxmpq.registry.releases import Damaged, Registry


def audit(
    registry: Registry, name: str, version: int, dataset: Dataset, max_drift: float, samples: int | None, scratch: Path
) -> dict[str, Any]:
    """The status is "ok", "drifted" or "changed"; or "unchecked", if the data does not suit the model."""

    def outcome(status: str, detail: str, **more: Any) -> dict[str, Any]:
        return {"name": name, "version": version, "status": status, "detail": detail, "samples": 0, "drifts": []} | more

    try:
        release = registry.read(name, version)
        with registry.files(release) as folder:
            faults = ("missing, or not as released", release.changed_files), ("added", release.added_files)
            if listed := [f"{fault}: {', '.join(names)}" for fault, find in faults if (names := find(folder))]:
                return outcome("changed", "; ".join(listed))
            source = open_model(folder / release.source, scratch)
            given = prepare(source, dataset, task=release.task, samples=samples, hold_out=False)
            session = given.reference.open(folder / MODEL, release.fused)
            quality = measure_quality(session, given.metric, given.tuning, f"Auditing {release}")
    except InputError as error:
        return outcome("changed" if isinstance(error, Damaged) else "unchecked", str(error))

    found = list(drifts(release.quality, quality, release.task))
    facts = {"samples": quality.samples, "drifts": list(map(asdict, found))}
    over = sorted((x for x in found if x.points > max_drift), key=lambda x: -x.beyond_chance)
    if not over:
        return outcome("ok", f"within {max_drift:g} points", **facts)
    moved = f"{over[0].measure} went from {over[0].released:.1f} to {over[0].now:.1f} points"
    if over[0].beyond_chance:
        return outcome("drifted", moved, **facts)
    chance = f"which chance explains on {release.quality.samples} and {quality.samples} samples"
    return outcome("ok", f"{moved}, {chance}", **facts)
