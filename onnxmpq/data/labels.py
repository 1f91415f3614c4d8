"""Class labels, from an array, an .npy file or a CSV file."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

import numpy as np

from onnxmpq.data.arrays import reading
from onnxmpq.data.classes import key
from onnxmpq.data.samples import Sample
from onnxmpq.data.tables import Row, read_rows, under_heading
from onnxmpq.errors import InputError
from onnxmpq.formats import Array

Labels = str | os.PathLike[str] | Array | Sequence[int]
LABEL_HEADINGS = ("label", "labels", "class", "class_id", "target", "y")


def labelled(
    samples: Sequence[Sample], labels: Labels, rows: Sequence[int], files: Sequence[Path], classes: Mapping[str, int]
) -> list[Sample]:
    """`samples` with their labels. `rows` is the batch size of each; `files` hold them, if they are a folder's."""
    values = _read(Path(labels), files, classes) if isinstance(labels, str | os.PathLike) else np.asarray(labels)
    if values.dtype.kind not in "biuf" or not np.all((values >= 0) & (values < np.inf) & (values == np.floor(values))):
        raise InputError("The labels are not class indices. Give whole numbers, counting from 0.")
    if not values.ndim or not 0 <= len(values) - sum(rows) < min(rows):  # a fixed batch may leave some rows over
        raise InputError(f"There are {values.size} labels for {sum(rows)} samples. Give one per sample, in order.")
    parts = np.split(values.astype(np.int64), np.cumsum(rows))
    return [replace(sample, labels=part.ravel()) for sample, part in zip(samples, parts, strict=False)]


def _read(path: Path, files: Sequence[Path], classes: Mapping[str, int]) -> Array:
    if not path.is_file():
        raise InputError(f"There is no label file at {path}. Give an .npy or .csv file.")
    if path.suffix.lower() == ".npy":
        with reading(path):
            return np.load(path)

    def index(cell: str) -> float | None:
        try:
            return float(cell)
        except ValueError:
            return classes.get(key(cell))

    rows = read_rows(path)
    found = under_heading(rows, LABEL_HEADINGS)
    rows = found[1] if found else list(dropwhile(lambda row: all(index(cell) is None for cell in row.cells), rows))
    naming, rows = _by_file(path, rows, files)
    if found:
        column = next(found[0][name] for name in LABEL_HEADINGS if name in found[0])
    else:
        numeric = [i for i, cell in enumerate(rows[0].cells if rows else []) if i != naming and index(cell) is not None]
        if len(numeric) != 1:
            raise InputError(
                f"{path} has {len(numeric)} columns of numbers. Head the one with the class indices 'label'."
            )
        column = numeric[0]
    if wrong := next((row for row in rows if index(row.at(column)) is None), None):
        raise InputError(
            f"{path}, line {wrong.line}: {wrong.at(column)!r} is not a class index. "
            "Give whole numbers, or put a config.json with an id2label beside the model."
        )
    return np.array([index(row.at(column)) for row in rows])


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
        (i for i in columns if 2 * sum(parts(row.at(i))[-1:] in known for row in rows) > min(len(rows), len(files))),
        None,
    )
    if naming is None:
        return None, rows
    named = defaultdict(list)
    for row in rows:
        for ending in {parts(row.at(naming))[-2:], parts(row.at(naming))[-1:]}:
            named[ending].append(row)
    matches = [next(filter(None, map(named.get, endings(file))), []) for file in files]
    for file, match in zip(files, matches, strict=True):
        if len(match) != 1:
            raise InputError(
                f"{path} has {len(match)} rows for {file}. Give each file one, with its folder if names repeat."
            )
    return naming, [match[0] for match in matches]
