"""Numbers with their units, and tables in which the user's names stay text."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from onnxmpq.quantities import QUANTITIES

SOURCES = {"measured": "measured", "table": "estimate, from a table", "model": "estimate, from a model"}


def plain(value: Any, markdown: bool = False) -> str:
    """Control characters are escaped, and so is markup where it would count."""
    text = "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
    text = text if text.isprintable() else repr(text)[1:-1]
    return re.sub(r"([\\`*_<>\[\]|&~$@]|:(?=//))", r"\\\1", text) if markdown else text


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str], markdown: bool = False, words: int = 1) -> str:
    """The first `words` columns are set left."""
    cells = [[plain(value, markdown) for value in row] for row in rows]
    align = ["left" if column < words else "right" for column in range(len(headers))] if cells else None
    return tabulate(cells, headers, "github" if markdown else "simple", disable_numparse=True, colalign=align)


def rounded_up(value: float) -> str:
    """To two digits, so that the result works as a limit."""
    unit = 10.0 ** (math.floor(math.log10(max(value, 1e-30))) - 1)
    return f"{math.ceil(value / unit) * unit:.2g}"


def speed_up(float_ms: float, latency_ms: float) -> str:
    return f"{float_ms / latency_ms:.2f}×" if latency_ms > 0 else "–"


def amount(quantity: str, value: float | None, upward: bool = False) -> str:
    """With its unit, to three or four digits; `upward` rounds so that the result works as a budget."""
    if value is None:
        return ""
    units = QUANTITIES[quantity].shown_units
    unit, size = next((x for x in units.items() if value >= x[1]), list(units.items())[-1])
    decimals = max(QUANTITIES[quantity].digits - 1 - math.floor(math.log10(max(value / size, 1e-9))), 0)
    shown = math.ceil(value / size * 10**decimals) / 10**decimals if upward else value / size
    return f"{shown:.{decimals}f} {unit}"
