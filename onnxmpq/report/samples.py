"""What a report says of the samples."""

from collections.abc import Sequence
from typing import Any

from onnxmpq.metrics import ERROR_NAMES
from onnxmpq.report.records import Report
from onnxmpq.report.text import LISTED, Rows
from onnxmpq.report.wording import plain


def overview(report: Report) -> Rows:
    data = report.data
    ranges = [(name, low, high) for name, (low, high) in data.ranges.items() if low is not None]
    rows: list[Sequence[Any]] = [
        (f"values of {x}", f"{plain(low)} to {plain(high)}") for x, low, high in ranges[:LISTED]
    ]
    rows.append(("samples, with near-duplicates counted once", f"{data.distinct:,} of {data.samples:,}"))
    rows.append(("their variety, from 0 if all are the same to 1", f"{data.variety:.2f}"))
    if data.distinct_answers is not None:
        rows.append(("classes that the float model answered in validation", data.distinct_answers))
    if data.varying_share is not None:
        rows.append(("share of its output that differs between samples", f"{100 * data.varying_share:.3g}%"))
    return rows, ["the data", ""]


def worst(report: Report) -> Rows:
    rows: list[Sequence[Any]] = [(x.name, x.error) for x in report.data.worst]
    return rows, ["worst validation samples", f"error ({ERROR_NAMES[report.task]})"]
