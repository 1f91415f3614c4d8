"""What the files of a result are called, and what a target or a release may be called."""

import re
from pathlib import Path

MODEL, CLOSEST = "model.onnx", "closest.onnx"
REPORT, ALLOCATION, TICKET, PAGE, SUMMARY = TEXTS = (
    "report.json",
    "allocation.json",
    "ticket.md",
    "report.html",
    "report.md",
)
MANIFEST = "release.json"
MAX_LENGTH = 100


def named_after(file: Path) -> str:
    """A name that is safe as a folder's."""
    return re.sub(r"^\W|[^\w.+-]", "_", file.stem)[:MAX_LENGTH]
