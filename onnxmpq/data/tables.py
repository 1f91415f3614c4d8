"""CSV files, as spreadsheets and people write them."""

import csv
import io
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from onnxmpq.errors import InputError


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or from a spreadsheet as CSV UTF-8.") from error


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, with their cells stripped."""
    text = read_text(path)
    lines = text.splitlines()
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    # A tab-separated file of sentences has quotation marks of its own, unless a spreadsheet doubled them.
    bare = delimiter == "\t" and any(cell[:1] == '"' != cell[-1:] for line in lines for cell in line.split("\t"))
    quote = None if bare and '""' not in text else '"'
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, quotechar=quote)
    try:
        return [Row(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Save it as CSV UTF-8.") from error


def under_heading(rows: list[Row], headings: Collection[str]) -> tuple[dict[str, int], list[Row]] | None:
    """The columns of the first row that has one of `headings`, and the rows below it."""
    for index, row in enumerate(rows):
        columns = {cell.lower().replace(" ", "_"): column for column, cell in enumerate(row.cells)}
        if not columns.keys().isdisjoint(headings):
            return columns, rows[index + 1 :]
    return None
