"""What a file takes on its target, and can be budgeted. The options, the search and the reports all read this table."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

ERROR = "error"  # not one of them, but a search adds it up and limits it as it does them
ERROR_TIE = 0.02


@dataclass(frozen=True)
class Quantity:
    name: str  # its key in costs and reports, with its unit
    word: str  # in --max-WORD and --minimize WORD
    example: str
    least: str  # "the {least} that can be reached"
    typed_units: Mapping[str, float]  # in lower case
    shown_units: Mapping[str, float]  # the largest first
    tie: float  # two files that are closer than this share count as equal, and the next criterion decides
    slack: float  # more of a budget than this share left unspent is worth another search
    digits: int = 3  # that are shown
    # For one that follows the stored weights, and is read off the written files. The others come from the back end.
    of_files: Callable[[Collection[Path]], int] | None = None

    @property
    def option(self) -> str:
        return f"--max-{self.word}"


def _size(files: Collection[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _metric_units(unit: str) -> dict[str, float]:
    """In thousandths."""
    return {unit: 1e3, f"m{unit}": 1} | {micro + unit: 1e-3 for micro in "uµμ"}


SIZE = Quantity(
    "bytes",
    "size",
    example="6MB",
    least="smallest size",
    typed_units={"b": 1}
    | {
        letter + ending: base**power
        for power, letter in enumerate("kmg", 1)
        for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
    },
    shown_units={"MB": 1e6, "kB": 1e3},
    digits=4,
    tie=0.002,
    slack=0.004,
    of_files=_size,
)
LATENCY = Quantity(
    "latency_ms",
    "latency",
    example="4ms",
    least="least latency",
    typed_units=_metric_units("s"),
    shown_units={"ms": 1},
    tie=0.015,
    slack=0.04,  # about what a timing is sure to
)
ENERGY = Quantity(
    "energy_mj",
    "energy",
    example="3mJ",
    least="least energy",
    typed_units=_metric_units("j"),
    shown_units={"mJ": 1},
    tie=0.005,
    slack=1.0,  # it is only ever predicted, so no file can show that there is room
)
QUANTITIES = {quantity.name: quantity for quantity in (SIZE, LATENCY, ENERGY)}


def tie_of(name: str) -> float:
    return QUANTITIES[name].tie if name in QUANTITIES else ERROR_TIE * (name == ERROR)


def is_of_files(name: str) -> bool:
    return name in QUANTITIES and QUANTITIES[name].of_files is not None
