"""Class labels, from an array, an .npy file or a CSV file."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

import numpy as np

from onnxmpq.data.arrays import reading
from onnxmpq.data.classes import key
from onnxmpq.data.samples import Sample
from onnxmpq.data.tables import Row, Table, read_table
from onnxmpq.errors import InputError
from onnxmpq.formats import Array

Labels = str | os.PathLike[str] | Array | Sequence[int]
LABEL_HEADINGS = ("label", "labels", "class", "class_id", "target", "y")
INDEX_HEADING = r"|unnamed:_\d+|index|idx|id"  # pandas leaves its index's heading empty, and reads that as Unnamed: 0


def labelled(samples: Sequence[Sample], labels: Array | Sequence[int], rows: Sequence[int]) -> list[Sample]:
    """`samples` with their labels. `rows` is the batch size of each."""
    values = np.asarray(labels)
    if values.dtype.kind not in "biuf" or not np.all((values >= 0) & (values < np.inf) & (values == np.floor(values))):
        raise InputError("The labels are not class indices. Give whole numbers, counting from 0.")
    if not values.ndim or not 0 <= len(values) - sum(rows) < min(rows):  # a fixed batch may leave some rows over
        raise InputError(f"There are {values.size} labels for {sum(rows)} samples. Give one per sample, in order.")
    parts = np.split(values.astype(np.int64), np.cumsum(rows))
    return [replace(sample, labels=part.ravel()) for sample, part in zip(samples, parts, strict=False)]


def read_labels(path: Path, files: Sequence[Path], classes: Mapping[str, int]) -> tuple[Array, list[str]]:
    """The labels, and a note on the column that held them. `files` hold the samples, if they are a folder's."""
    if not path.is_file():
        raise InputError(f"There is no label file at {path}. Give an .npy or .csv file.")
    if path.suffix.lower() == ".npy":
        with reading(path):
            return np.load(path), []

    def index(cell: str) -> float | None:
        try:
            return float(cell)
        except ValueError:
            return classes.get(key(cell))

    table = read_table(path, LABEL_HEADINGS)
    if not table.heading:
        above = list(takewhile(lambda row: all(index(x) is None for x in row.cells), table.rows))
        table = Table(above[-1].cells if above else [], table.rows[len(above) :], table.separator)
        if not above and table.width > 1 and not table.rows[0].cells[0] and all(table.headed().column(0)):
            table = table.headed()  # pandas numbers the columns that have no name
    naming, rows = _by_file(path, table.rows, files)
    columns = [table.names.index(name) for name in LABEL_HEADINGS if name in table.names][:1]
    if not columns:
        columns = [i for i, cell in enumerate(rows[0].cells if rows else []) if i != naming and index(cell) is not None]
    if table.heading:
        columns = [i for i in columns if not re.fullmatch(INDEX_HEADING, table.names[i])]
    if len(columns) != 1:
        raise InputError(f"{path} has {len(columns)} columns of numbers. Head the one with the class indices 'label'.")
    (column,) = columns
    if wrong := next((row for row in rows if index(row.cells[column]) is None), None):
        raise InputError(
            f"{path}, line {wrong.line}: {wrong.cells[column]!r} is not a class index. "
            "Give whole numbers, or put a config.json with an id2label beside the model."
        )
    matched = "in order" if naming is None else f"by the file names in {table.describe(naming)}"
    note = f"Labels were read from {table.describe(column)} of {path.name}, {matched}."
    return np.array([index(row.cells[column]) for row in rows]), [note] * (table.width > 1)


def _by_file(path: Path, rows: list[Row], files: Sequence[Path]) -> tuple[int | None, list[Row]]:
    """The column that names the files, if one does, and then each file's row."""

    def parts(cell: str) -> tuple[str, ...]:
        return PureWindowsPath(normalize("NFC", cell).lower()).parts

    def endings(file: Path) -> list[tuple[str, ...]]:
        """The ways to name it, the most exact first. A bare number would be mistaken for a label."""
        names = [
            file.name,
            *[file.stem] * (not file.stem.isdecimal() or str(int(file.stem)) != file.stem),
        ]
        return [parts(f"{folder}{name}") for folder in (f"{file.parent.name}/", "") for name in names]

    known = {ending for file in files for ending in endings(file)}
    columns = range(len(rows[0].cells) if rows else 0)
    naming = next(
        (i for i in columns if 2 * sum(parts(row.cells[i])[-1:] in known for row in rows) > min(len(rows), len(files))),
        None,
    )
    if naming is None:
        return None, rows
    named = defaultdict(list)
    for row in rows:
        for ending in {parts(row.cells[naming])[-2:], parts(row.cells[naming])[-1:]}:
            named[ending].append(row)
    matches = [next(filter(None, map(named.get, endings(file))), []) for file in files]
    for file, match in zip(files, matches, strict=True):
        if len(match) != 1:
            raise InputError(
                f"{path} has {len(match)} rows for {file}. Give each file one, with its folder if names repeat."
            )
    return naming, [match[0] for match in matches]
