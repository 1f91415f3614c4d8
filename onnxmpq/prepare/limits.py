"""Refuse a model that is too large, before any work is spent on it."""

import shutil
from pathlib import Path

from onnxmpq.errors import InputError
from onnxmpq.graph.load import Source
from onnxmpq.machine import memory_bytes

MAX_NODES = 100_000
MEMORY_FACTOR, MEMORY_BASE = 1.3, 400e6  # onnxruntime holds the float model and a candidate at once
DISK_FACTOR = 3  # the rescaled weights, a copy to time, the rounded weights and the candidates


def check_limits(source: Source, scratch: Path) -> None:
    if len(source.model.nodes) > MAX_NODES:
        raise InputError(
            f"The model has {len(source.model.nodes):,} nodes, and the limit is {MAX_NODES:,}. "
            "Export it with its loops as loops, or in parts."
        )
    needs = [
        ("memory", MEMORY_FACTOR * source.bytes + MEMORY_BASE, memory_bytes(), "Use a larger machine or container"),
        (f"room in {scratch.parent}", DISK_FACTOR * source.bytes, shutil.disk_usage(scratch).free, "Set TMPDIR"),
    ]
    for what, needed, present, fix in needs:
        if needed > present:
            raise InputError(
                f"A model of {source.bytes / 1e9:.2f} GB needs at least {needed / 1e9:.1f} GB of {what}, "
                f"and there is {present / 1e9:.1f} GB. {fix}."
            )
