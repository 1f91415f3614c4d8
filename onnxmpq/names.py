"""What the files of a result are called, and what a target or a release may be called."""

import os
import re
from pathlib import Path

MODEL, CLOSEST = "model.onnx", "closest.onnx"
TEXTS = "report.json", "allocation.json", "ticket.md", "report.html", "report.md"
REPORT, ALLOCATION, TICKET, PAGE, SUMMARY = TEXTS
MANIFEST = "release.json"
SAFE_NAME, MAX_LENGTH = r"^\w[\w.+-]*$", 100


def named_after(file: Path) -> str:
    """A name that is safe as a folder's."""
    return re.sub(r"^\W|[^\w.+-]", "_", file.stem)[:MAX_LENGTH]


def readable(name: str) -> str:
    """A file's name as Unicode text: any byte of it that is not UTF-8 becomes U+FFFD."""
    return os.fsencode(name).decode(errors="replace")
