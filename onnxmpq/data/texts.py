"""Texts and pairs of texts: from lines, from the columns of a table, from JSON objects, or from Python's values."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxmpq.data.files import read_text
from onnxmpq.data.tables import Table, is_number, name_of, read_table
from onnxmpq.errors import InputError

Text = str | tuple[str, str]
SUFFIXES = ".txt", ".csv", ".tsv", ".jsonl"
MAX_BYTES = 500_000_000
SENTENCE_WORDS = 3

# The names of columns and of JSON keys. The first that fits counts.
_PASSAGES = "passage", "document", "context", "sentence", "text", "answer"
PAIRS = (
    ("text", "text_pair"),
    *((f"{name}1", f"{name}2") for name in ("text", "sentence", "question")),
    *((f"{name}_a", f"{name}_b") for name in ("text", "sentence")),
    ("premise", "hypothesis"),
    *((query, passage) for query in ("query", "question") for passage in _PASSAGES),
)
SURE_NAMES = "text", "sentence"  # which settle the choice, whatever the other columns hold
NAMES = *SURE_NAMES, "prompt", "content", "question", "review", "message"
OTHER_NAMES = "label", "labels", "class", "category", "id"


class Texts(NamedTuple):
    texts: list[Text]
    notes: list[str]  # which columns or keys were read, and which were left out


def read_texts(path: Path) -> Texts:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Give its first few thousand lines.")
    if path.suffix.lower() in (".csv", ".tsv"):
        return _from_table(path)
    lines = {number: line.strip() for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    if path.suffix.lower() == ".jsonl":
        return from_values(((f"{path}, line {n},", _parsed(path, n, line)) for n, line in lines.items()), path.name)
    if lines and all("\t" in line for line in lines.values()):  # as a spreadsheet saves columns as text
        return _from_table(path)
    return Texts([*lines.values()], [])


def is_text(value: Any) -> bool:
    """Whether a value is meant as a text or a pair, and not as a feed."""
    if isinstance(value, Mapping):
        return all(isinstance(value[key], str) for key in keys) if (keys := _keys(value)) else False
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return isinstance(value[0] if listed and len(value) else value, str)


def from_values(values: Iterable[tuple[str, Any]], source: str) -> Texts:
    """Each value, which comes after its place, is a string, two strings, or a mapping that names them."""
    texts: list[Text] = []
    used: dict[str, None] = {}
    unused: dict[str, None] = {}
    for place, value in values:
        parts = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
        if isinstance(value, Mapping):
            parts = [value[key] for key in _keys(value)]
            used |= dict.fromkeys(map(repr, _keys(value)))
            unused |= {repr(key): None for key in value if key not in _keys(value) and value[key] is not None}
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise InputError(f'{place} has no text. Give a string under "text", and for a pair one under "text_pair".')
        texts.append(_text(parts))
    return Texts(texts, [_note(source, texts, used, unused)] if used else [])


def _parsed(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise InputError(f"{path}, line {number}, is not JSON: {error}. Write one object per line.") from error


def _keys(value: Mapping[Any, Any]) -> list[Any]:
    keys = {name_of(str(key)): key for key in value if value[key] is not None}
    strings = [name for name, key in keys.items() if isinstance(value[key], str) or name == "text_pair"]
    return [keys[name] for name in _named(strings, NAMES)]


def _named(names: Collection[str], singles: Sequence[str]) -> tuple[str, ...]:
    choices = *PAIRS, *((name,) for name in singles)
    return next((choice for choice in choices if all(name in names for name in choice)), ())


def _from_table(path: Path) -> Texts:
    table = read_table(path, {*NAMES, *OTHER_NAMES, *(name for pair in PAIRS for name in pair)})
    if not table.rows:
        return Texts([], [])
    table = table.headed() if not table.heading and _starts_with_names(table) else table
    used = _text_columns(path, table)
    for row in table.rows:
        if blank := [column for column in used if not row.cells[column]]:
            raise InputError(
                f"{path}, line {row.line}, has no text in {table.describe(blank[0])}. Fill in or remove the row."
            )
    texts = [_text([row.cells[column] for column in used]) for row in table.rows]
    unused = [table.describe(x) for x in range(table.width) if x not in used and any(table.column(x))]
    return Texts(texts, [_note(path.name, texts, [*map(table.describe, used)], unused)])


def _starts_with_names(table: Table) -> bool:
    """Single words that do not recur, above sentences."""
    first, below = table.rows[0].cells, table.headed()
    words = all(re.fullmatch(r"\w*", x, re.ASCII) and x not in below.column(i) for i, x in enumerate(first))
    numbered = first[0] and any(map(is_number, first))  # pandas numbers its columns too, but after an empty cell
    return (
        table.width > 1 and words and not numbered and any(_has_sentences(below.column(i)) for i in range(table.width))
    )


def _text_columns(path: Path, table: Table) -> list[int]:
    names = table.names
    if named := _named(names, SURE_NAMES):
        if repeated := [name for name in named if names.count(name) > 1]:
            raise InputError(f"{path} has two columns headed {repeated[0]!r}. Head a pair 'text' and 'text_pair'.")
        return [names.index(name) for name in named]
    columns = [i for i in range(table.width) if not (names and names[i] in OTHER_NAMES)]
    columns = [i for i in columns if not _has_numbers(table.column(i))]
    columns = [i for i in columns if not _has_codes(table.column(i))] or columns
    sentences = [i for i in columns if _has_sentences(table.column(i))]
    if len(headed := [i for i in columns if names and names[i] in NAMES]) == 1 and set(sentences) <= set(headed):
        return headed
    # With no heading, a comma or a semicolon between two sentences may be part of one text.
    if len(columns) == 1 or (len(columns) == 2 and columns == sentences and (names or table.separator == "\t")):
        return columns
    row = table.rows[0]
    listed = " or ".join(f"{table.describe(i)} ({row.cells[i][:30]!r})" for i in columns[:4]) or "no column"
    raise InputError(
        f"{path}, line {row.line}: the text may be in {listed}. Head its column 'text', and for pairs the other one "
        "'text_pair'. If each whole line is one text, make the first line 'text'."
    )


def _has_sentences(cells: list[str]) -> bool:
    return 2 * sum(len(cell.split()) >= SENTENCE_WORDS for cell in cells) > len(cells)


def _has_numbers(cells: list[str]) -> bool:
    """Mostly; or nothing at all."""
    filled = [cell for cell in cells if cell]
    return not filled or 2 * sum(map(is_number, filled)) > len(filled)


def _has_codes(cells: list[str]) -> bool:
    """Single words that are identifiers or that repeat, as labels do."""
    words = [cell for cell in cells if cell]
    if not all(word.isascii() and len(word.split()) == 1 for word in words):
        return False
    return 2 * len(set(words)) <= len(words) or all(re.search(r"\d", word) for word in words)


def _text(parts: Sequence[str]) -> Text:
    return str(parts[0]) if len(parts) == 1 else (str(parts[0]), str(parts[1]))


def _note(source: str, texts: Sequence[Text], used: Collection[str], unused: Collection[str]) -> str:
    kind = "Pairs of texts" if any(isinstance(text, tuple) for text in texts) else "Texts"
    left_out = f" Left out: {', '.join(unused)}." if unused else ""
    return f"{kind} were read from {' and '.join(used)} of {source}.{left_out}"
