"""Costs from a device's profile, or from a CSV file with the columns layer, format, latency_ms and energy_mj."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from onnxmpq.backends.base import Backend
from onnxmpq.costs.costs import AllowedFormats, Cost, Costs
from onnxmpq.costs.profiled import predict_costs
from onnxmpq.data.tables import Row, read_table
from onnxmpq.errors import InputError
from onnxmpq.formats import FLOAT, Feed, Format
from onnxmpq.graph.model import Model
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import Workload

EVERYTHING_ELSE = "*"


class Tabled(Backend):
    @property
    def may_know_energy(self) -> bool:
        return bool(self.settings.csv)

    def costs(self, model: Model, steps: Sequence[Step], allowed: AllowedFormats, work: Workload, feed: Feed) -> Costs:
        if self.settings.csv:
            return _listed_costs(steps, allowed, self.target, Path(self.settings.csv))
        return predict_costs(steps, allowed, work, self.target, self.settings.timings)


def _listed_costs(steps: Sequence[Step], allowed: AllowedFormats, target: Target, path: Path) -> Costs:
    """A layer may take the formats that are listed for it, and those that run as one of them."""
    table = read_table(path, ["layer", "format", "latency_ms"])
    columns = {name: column for column, name in enumerate(table.names)}
    if not {"layer", "format", "latency_ms"} <= columns.keys():
        raise InputError(f"{path} needs a heading row with the columns layer, format and latency_ms.")
    quantities: list[str] = [name for name in ("latency_ms", "energy_mj") if name in columns]
    if repeated := [name for name in ("layer", "format", *quantities) if table.names.count(name) > 1]:
        raise InputError(f"{path} has two columns headed {repeated[0]}. Keep one.")
    listed: dict[str, dict[Format, Cost]] = defaultdict(dict)
    for row in table.rows:
        name, format_ = row.cells[columns["layer"]], Format.parse(row.cells[columns["format"]].lower() or "float")
        if name not in allowed and name != EVERYTHING_ELSE:
            raise InputError(f"{path}, line {row.line}: the model has no layer {name!r}. `onnxmpq inspect` lists them.")
        cost = {quantity: _amount(row, columns[quantity], path) for quantity in quantities}
        if listed[name].setdefault(format_, cost) != cost:
            raise InputError(f"{path}, line {row.line}: {name!r} is listed twice in {format_}. Keep one row.")

    free = dict.fromkeys(quantities, 0.0)
    by_step = {}
    for step in steps:
        known = listed[step.name] or ({} if step.layer else dict.fromkeys(allowed[step.name], free) | {FLOAT: free})
        if FLOAT not in known:
            raise InputError(f"{path} has no row for {step.name!r} in float. Every layer needs one, as the baseline.")
        found = {f: known.get(f) or known.get(target.runs_as(f)) for f in (*allowed[step.name], FLOAT)}
        by_step[step.name] = {f: cost for f, cost in found.items() if cost}
    borders = dict.fromkeys(integer_tensors(steps), free)
    return Costs("table", by_step, {"": listed[EVERYTHING_ELSE].get(FLOAT, free)}, borders, borders)


def _amount(row: Row, column: int, path: Path) -> float:
    cell = row.cells[column]
    try:
        amount = math.nan if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) else float(cell.replace(",", "."))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise InputError(
            f"{path}, line {row.line}: {cell!r} is not a plain number. Write it like 1234.5, with no unit."
        )
    return amount
