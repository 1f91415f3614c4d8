"""Labels, from an array or a file. What they mean is for the task to say."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product, takewhile
from pathlib import Path, PureWindowsPath
from typing import Any
from unicodedata import normalize

import numpy as np

from onnxmpq.data.annotations import read_coco, read_masks
from onnxmpq.data.arrays import reading
from onnxmpq.data.classes import key
from onnxmpq.data.samples import Sample
from onnxmpq.data.tables import Row, Table, read_table
from onnxmpq.errors import InputError
from onnxmpq.formats import Array
from onnxmpq.metrics.measures import is_whole

Labels = str | os.PathLike[str] | Array | Sequence[Any]
LABEL_HEADINGS = ("label", "labels", "class", "class_id", "target", "y", "relevance")
QUERY_HEADINGS = ("query_id", "qid", "query")
INDEX_HEADING = r"|unnamed:_\d+|index|idx|id"  # pandas leaves its index's heading empty, and reads that as Unnamed: 0


def labelled(samples: Sequence[Sample], labels: Array | Sequence[Any], rows: Sequence[int]) -> list[Sample]:
    """`samples` with their labels. `rows` is the batch size of each."""
    try:
        values = [np.asarray(x) for x in (labels if isinstance(labels, list | tuple) else np.atleast_1d(labels))]
    except ValueError as error:
        raise InputError("The labels are not arrays of numbers. Give a number or an array for each sample.") from error
    if not all(x.dtype.names or (x.dtype.kind in "biuf" and np.isfinite(x).all()) for x in values):
        raise InputError("The labels are not all finite numbers. Give classes as whole numbers, counting from 0.")
    if not 0 <= len(values) - sum(rows) < min(rows):  # a fixed batch may leave some rows over
        raise InputError(f"There are {len(values)} labels for {sum(rows)} samples. Give one per sample, in order.")
    parts = (values[end - count : end] for count, end in zip(rows, np.cumsum(rows), strict=True))
    return [replace(sample, labels=_batch(part)) for sample, part in zip(samples, parts, strict=True)]


def _batch(rows: Sequence[Array]) -> Array:
    if rows[0].dtype.names:
        objects = np.concatenate(rows)
        objects["picture"] = np.repeat(np.arange(len(rows)), [len(x) for x in rows])
        return objects
    if len({x.shape for x in rows}) > 1:
        raise InputError("The labels of one batch differ in shape. Give them all one size.")
    batch = rows[0][None] if len(rows) == 1 else np.stack(rows)
    batch = batch.astype(np.int64) if batch.ndim < 3 and is_whole(batch) else batch
    return batch.ravel() if rows[0].size == 1 else batch


def read_labels(path: Path, files: Sequence[Path], classes: Mapping[str, int]) -> tuple[Array | list[Array], list[str]]:
    """The labels, and a note on the columns that held them. `files` hold the samples, if they are a folder's."""
    if path.is_dir():
        return read_masks(path, files), []
    if not path.is_file():
        raise InputError(f"There are no labels at {path}. Give an .npy, .csv or COCO .json file, or a folder of masks.")
    if path.suffix.lower() == ".json":
        return read_coco(path, files, classes), []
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
    query = next((table.names.index(name) for name in QUERY_HEADINGS if name in table.names), None)
    if not (columns := [i for i in columns if i != query]):
        raise InputError(f"{path} has 0 columns of numbers. Head the one with the class indices 'label'.")
    for row, column in product(rows, columns):
        if index(row.cells[column]) is None:
            raise InputError(
                f"{path}, line {row.line}: {row.cells[column]!r} is not a number or a class. "
                "Give numbers, or put a config.json with an id2label beside the model."
            )
    values = np.array([[index(row.cells[column]) for column in columns] for row in rows])
    if query is not None and "relevance" in table.names:
        values = np.c_[np.unique([row.cells[query] for row in rows], return_inverse=True)[1], values]
    matched = "in order" if naming is None else f"by the file names in {table.describe(naming)}"
    held = table.describe(columns[0]) if len(columns) == 1 else f"{len(columns)} columns"
    return values, [f"Labels were read from {held} of {path.name}, {matched}."] * (table.width > 1)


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
