"""Texts from files: one per line, per row, or per file of a folder."""

import json
from pathlib import Path

from onnxmpq.data.tables import read_rows, read_text, under_heading
from onnxmpq.errors import InputError

SUFFIXES = ".txt", ".csv", ".tsv", ".jsonl"
HEADINGS = "text", "sentence", "prompt", "content", "question", "review"
MAX_BYTES = 500_000_000


def read_texts(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Give its first few thousand lines.")
    if path.suffix.lower() in (".csv", ".tsv"):
        return _column(path)
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    return [_field(path, *line) if path.suffix.lower() == ".jsonl" else line[1] for line in lines]


def _column(path: Path) -> list[str]:
    """The one that is headed as text, or else the one that holds the most."""
    rows = read_rows(path)
    if found := under_heading(rows, HEADINGS):
        column, rows = next(found[0][name] for name in HEADINGS if name in found[0]), found[1]
    else:
        columns = range(max((len(row.cells) for row in rows), default=1))
        column = max(columns, key=lambda column: sum(len(row.at(column)) for row in rows))
    if blank := next((row for row in rows if not row.at(column)), None):
        raise InputError(
            f"{path}, line {blank.line}, has no text. Fill in or remove the row, and head the column 'text'."
        )
    return [row.at(column) for row in rows]


def _field(path: Path, number: int, line: str) -> str:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise InputError(f"{path}, line {number}, is not JSON: {error}. Write one object per line.") from error
    text = next((value[key] for key in HEADINGS if key in value), None) if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise InputError(f'{path}, line {number}, has no "text". Give each object one.')
    return text
