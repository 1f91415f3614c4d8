"""CSV and TSV files. The csv module splits them, and every row must have the first one's cells."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from onnxmpq.data.files import read_text
from onnxmpq.errors import InputError

SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma"}
NO_SEPARATOR = "\0"
FIRST_ROWS = 50  # which decide the separator
MAX_NAME_WORDS = 3


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Table(NamedTuple):
    heading: list[str]  # empty if there is none
    rows: list[Row]
    separator: str

    @property
    def width(self) -> int:
        return len(self.rows[0].cells if self.rows else self.heading)

    @property
    def names(self) -> list[str]:
        return [name_of(cell) for cell in self.heading]

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def describe(self, index: int) -> str:
        return f"column {self.heading[index]!r}" if self.heading and self.heading[index] else f"column {index + 1}"

    def headed(self) -> "Table":
        """With the first row for its heading."""
        return Table(self.rows[0].cells, self.rows[1:], self.separator)


def name_of(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.lower())


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell))


def read_table(path: Path, names: Collection[str]) -> Table:
    """Its first row, below any title, is the heading if it has one of `names`."""
    text = read_text(path)
    separator = _separator(path, text, names)
    try:
        table = _table(path, text, separator, names, '"')
    except InputError:
        if separator == "\t" and (bare := _bare_table(path, text, names)):
            return bare
        raise
    merged = next((row for row in table.rows if any("\t" in cell and "\n" in cell for cell in row.cells)), None)
    if separator == "\t" and merged and _bare_table(path, text, names):
        raise InputError(
            f"{path}, line {merged.line}: a quotation mark opens a cell that takes in the next rows. "
            'If the mark is part of the text, write the cell as """like this".'
        )
    return table


def _bare_table(path: Path, text: str, names: Collection[str]) -> Table | None:
    """Many tab-separated files quote nothing, so their quotation marks are text. Doubled ones show that one does."""
    if not re.search(r'(^|\t)"[^\t\n]*""[^\t\n]*"(\t|$)', text, re.MULTILINE):
        with suppress(InputError):
            return _table(path, text, "\t", names, None)
    return None


def _separator(path: Path, text: str, names: Collection[str]) -> str:
    """The one that sets off a heading; or else the first that splits most rows."""
    starts = {mark: list(islice(_rows(path, text, mark, '"', strict=False), FIRST_ROWS)) for mark in SEPARATORS}
    if starts[","] and len(cells := starts[","][0].cells) == 1 and name_of(cells[0]) in names:
        return NO_SEPARATOR
    for mark, rows in starts.items():
        if (index := _heading(rows, names)) is not None and len(rows[index].cells) > 1:
            return mark
    marks = [mark for mark, rows in starts.items() if 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)]
    if path.suffix.lower() == ".tsv":  # its sentences may all have commas, so another mark must set off numbers
        return next((x for x in marks if x == "\t" or all(any(map(is_number, row.cells)) for row in starts[x])), "\t")
    return next(iter(marks), ",")


def _heading(rows: list[Row], names: Collection[str]) -> int | None:
    """Its place. Only titles, which fill one cell, stand above it; and a name that recurs in its column is a value."""
    below_titles = next((index for index, row in enumerate(rows) if len(row.filled) > 1), None)
    if below_titles is None:  # in a single column, only a blank line sets a title apart
        below_titles = int(len(rows) > 1 and rows[1].line > rows[0].line + 1)
    for index in (below_titles, *range(below_titles)) if rows else ():
        cells = rows[index].cells
        if any(is_number(cell) or len(cell.split()) > MAX_NAME_WORDS for cell in cells):
            continue
        others = [row.cells for row in rows[index + 1 :] if row.cells != cells]
        if any(name_of(x) in names and all(row[i : i + 1] != [x] for row in others) for i, x in enumerate(cells)):
            return index
    return None


def _table(path: Path, text: str, separator: str, names: Collection[str], quote: str | None) -> Table:
    rows = list(_rows(path, text, separator, quote, strict=True))
    if not rows:
        return Table([], [], separator)
    index = _heading(rows, names)
    first, *others = rows[index or 0 :]
    width = len(first.cells) if index is None else max(i for i, cell in enumerate(first.cells, 1) if cell)
    if uneven := next((row for row in others if len(row.cells) < width or any(row.cells[width:])), None):
        mark = SEPARATORS.get(separator, "separator")
        raise InputError(
            f"{path}, line {uneven.line}, splits at its {mark}s into {len(uneven.cells)}, but line {first.line} into "
            f"{width}. Give every row the same cells, and put quotation marks around any that holds a {mark} or a "
            "line break. Texts alone can go in a .txt file, one per line."
        )
    others = [row for row in others if index is None or row.cells != first.cells]  # joined files repeat their heading
    table = Table([], [Row(row.line, row.cells[:width]) for row in (first, *others)], separator)
    return table if index is None else table.headed()


def _rows(path: Path, text: str, separator: str, quote: str | None, strict: bool) -> Iterator[Row]:
    """Those that hold anything, with their cells stripped."""
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    reader, line = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if (row := Row(line, [cell.strip() for cell in cells])).filled:
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}, line {line}: a cell opens with a quotation mark, and does not close with one ({error}). "
                'Close it, and double the marks that are part of its text: "a ""quoted"" word".'
            ) from error
