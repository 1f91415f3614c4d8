"""Every option, declared once. The commands, the config file, the Python API and a report's command all follow this.

Each class is the keywords of one function, or a group that several share. Nothing numerical is imported here.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, TypedDict, get_args, get_type_hints

from onnxmpq.errors import InputError
from onnxmpq.quantities import ENERGY, ERROR, LATENCY, QUANTITIES, SIZE, Quantity
from onnxmpq.task_names import Task

PathLike = str | os.PathLike[str]
Values = PathLike | Iterable[Any]  # in a file or in memory
Effort = Literal["fast", "default", "max"]
Search = Literal["ilp", "evoq", "haq", "quide", "uniform"]
Calibrator = Literal["gradient", "kl", "minmax"]
MINIMIZED = {quantity.word: name for name, quantity in QUANTITIES.items()} | {"error": ERROR}
WIDTHS = (2, 3, 4, 5, 6, 7, 8)
DELTA = 0.15  # wide enough that a few near ties among 64 samples do not gate a sound model


@dataclass(frozen=True)
class Option:
    help: str
    form: str = ""  # as --help shows it. In a config file, a PATH, URI or …|FILE counts from that file's folder
    default: Any = None
    choices: Sequence[str] = ()  # if there are none, those of the Literal that it annotates
    parse: Callable[[Any], Any] = lambda value: value  # from what was typed or passed; may raise ValueError
    wanted: str = "a number"  # if it cannot be parsed
    typed: Callable[[Any], Any] = lambda value: value  # and back
    many: bool = False  # it may be given several times
    repeated: bool = True  # in the report's command. No address is, as it may hold a password
    flag: str = ""  # if it is not the keyword's own
    variable: str | None = None  # of the environment, which the command line falls back on

    def read(self, name: str, value: Any) -> Any:
        try:
            if self.choices:
                return self.choices[self.choices.index(str(value).lower())]
            return self.parse([value] if self.many and isinstance(value, str) else value)
        except (TypeError, ValueError) as error:
            fix = f"Choose one of {', '.join(self.choices)}" if self.choices else f"Give {self.wanted}"
            raise InputError(f"{flag(name)} cannot be {value!r}. {fix}.") from error


def _points(value: str | float) -> float:
    return float(str(value).strip().removesuffix("%"))


def _count(value: str | int, least: int = 0) -> int:
    if (count := int(str(value))) < least:
        raise ValueError
    return count


def _widths(value: str | Collection[int]) -> list[int]:
    widths = [_count(x) for x in (value.replace(",", " ").split() if isinstance(value, str) else value)]
    if not (widths and set(widths) <= {*WIDTHS, 12, 16, 32}):
        raise ValueError
    return widths


def _shapes(value: Iterable[str] | Mapping[str, Sequence[int]]) -> Mapping[str, Sequence[int]]:
    if isinstance(value, Mapping):
        return value
    pairs = (text.rsplit("=", 1) for text in value)
    return {name: [_count(size) for size in re.split("[xX×,]", sizes)] for name, sizes in pairs}


def _with_unit(unit: str, value: str | float) -> str:
    return value if isinstance(value, str) else f"{value}{unit}"


def _counting(help: str, least: int = 0, default: int | None = None) -> Option:
    return Option(help, "INTEGER", default, parse=partial(_count, least=least), wanted=f"a whole number from {least}")


def _budget(quantity: Quantity) -> Option:
    return Option(
        f"Budget for {'the written files' if quantity.of_files else 'one run'}.",
        f"{quantity.example}|60%",
        typed=partial(_with_unit, "B"),
    )


DATA = Option("Unlabelled inputs: an .npz or .npy, a text file, or a folder of feeds, photos or texts.", "PATH")
TARGETS = Option("The device to ship to.", "NAME|FILE", ["cpu"], many=True, flag="--target")
_BITS = Option(
    "Use only these fixed weight widths.",
    "2,4,8",
    wanted="widths from 2 to 8, 12, 16 for float16 or 32 for float, such as 2,4,8",
    parse=_widths,
    typed=lambda widths: ",".join(map(str, widths)),
)
_CLUSTER = Option("Spread the work over this Dask scheduler's workers.", "ADDRESS", repeated=False)
_PRESETS = "imagenet, inception, caffe, clip, yolo, unit, raw"
_BESIDE = "Default: the one beside the model."


class Output(TypedDict, total=False):
    out: Annotated[PathLike | None, Option("The folder for the results.", "PATH", repeated=False)]


class Reading(TypedDict, total=False):
    preprocess: Annotated[
        PathLike | None, Option(f"For photos: {_PRESETS}, or a preprocessor_config.json. {_BESIDE}", "PRESET|FILE")
    ]
    tokenizer: Annotated[PathLike | None, Option(f"For text: a tokenizer.json. {_BESIDE}", "PATH")]
    samples: Annotated[int | None, _counting("Use at most this many samples.")]


class Sampling(Reading, total=False):
    task: Annotated[Task | None, Option("How outputs are compared. Default: inferred from the graph.")]
    seed: Annotated[int, _counting("Decides how the samples are divided.", default=0)]


class Labelling(TypedDict, total=False):
    labels: Annotated[
        Values | None, Option("Labels (.npy, CSV, COCO .json or masks) for --val-data, or else for --data.", "PATH")
    ]


class CompareOptions(Labelling, Sampling):
    pass


class Deploying(TypedDict, total=False):
    shape: Annotated[
        Mapping[str, Sequence[int]] | Sequence[str] | None,
        Option(
            "An input's deployed shape.",
            "NAME=1x3x224x224",
            {},
            parse=_shapes,
            wanted="a name and its sizes, such as input=1x3x224x224",
            typed=lambda shapes: [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()],
            many=True,
        ),
    ]
    provider: Annotated[str | None, Option("The execution provider that a measured target is timed on.", "NAME")]
    threads: Annotated[int | None, _counting("The threads that a measured target is timed on.", least=1)]


class TargetOptions(Deploying, total=False):
    target: Annotated[PathLike, replace(TARGETS, default="cpu", many=False)]


class Searching(CompareOptions, total=False):
    val_data: Annotated[Values | None, Option("Inputs that judge the result. Default: a quarter of --data.", "PATH")]
    delta: Annotated[float, Option("The share of accuracy lost at which I′ is 0.", "NUMBER", DELTA, parse=float)]
    cluster: Annotated[str | None, _CLUSTER]
    cache: Annotated[
        bool | PathLike,
        Option("Where finished stages are kept. Default: $ONNXMPQ_CACHE, or the user's cache.", "PATH", repeated=False),
    ]
    cache_size: Annotated[
        str | int | None,
        Option("The most that it may hold. Default: $ONNXMPQ_CACHE_SIZE, or 10GB.", "10GB", repeated=False),
    ]


class Wishes(TypedDict, total=False):
    max_size: Annotated[str | int | None, _budget(SIZE)]
    max_latency: Annotated[str | None, _budget(LATENCY)]
    max_energy: Annotated[str | None, _budget(ENERGY)]
    max_drop: Annotated[
        float | str | None,
        Option("Goal: the points of accuracy, or else of agreement, that may be lost.", "POINTS", parse=_points),
    ]
    max_error: Annotated[float | None, Option("Goal: the task's error.", "NUMBER", parse=float)]
    minimize: Annotated[
        Literal["latency", "size", "energy", "error"],
        Option("What to make least inside the budgets and goals.", default="latency", choices=[*MINIMIZED]),
    ]
    effort: Annotated[
        Effort,
        Option(
            "fast: nearest rounding. default: rescaling, error-compensated rounding and coded weights; "
            "AdaRound and training only to rescue a goal. max: always those too.",
            default="default",
        ),
    ]
    time_budget: Annotated[
        str | float | None,
        Option("Take only the steps of recovery that fit in this time.", "30m", typed=partial(_with_unit, "s")),
    ]
    bits: Annotated[Collection[int] | str | None, _BITS]
    keep_float: Annotated[
        Sequence[str], Option("Leave the layers with matching names in float.", "GLOB", [], parse=list, many=True)
    ]
    allocation: Annotated[PathLike | None, Option("Replay an allocation.json, edited or not, with no search.", "PATH")]
    search: Annotated[Search, Option("How formats are chosen.", default="ilp")]
    real_reward: Annotated[bool, Option("Reward HAQ's agent by real forward passes, not by the table.", default=False)]
    calibrator: Annotated[Calibrator, Option("How activation ranges are chosen.", default="gradient")]


class QuantizeOptions(Output, Wishes, Searching, Deploying, total=False):
    registry: Annotated[
        PathLike | None, Option("Release the result: to a folder, or an MLflow server.", "URI", repeated=False)
    ]
    name: Annotated[str | None, Option("The release's name. Default: the model file's.", "NAME", repeated=False)]


class SweepOptions(Output, Searching, TargetOptions, total=False):
    effort: Annotated[Literal["fast", "default"], Option("As for quantize.", default="default")]


class DiagnoseOptions(Output, Sampling, total=False):
    method: Annotated[
        Literal["gradient", "measured"],
        Option("One backward pass per sample, or one forward pass per layer and width.", default="gradient"),
    ]
    metric: Annotated[Literal["kl", "mse", "sqnr"] | None, Option("Default: the task's error.")]
    bits: Annotated[Collection[int] | str | None, _BITS]
    cluster: Annotated[str | None, _CLUSTER]


class AuditOptions(Labelling, Reading, total=False):
    names: Annotated[Sequence[str], Option("Audit only this.", "NAME[:VERSION]", [], many=True, flag="--name")]
    max_drift: Annotated[float | str, Option("In points, since the release.", "POINTS", 0.5, parse=_points)]
    webhook: Annotated[str | None, Option("Where to post an alert.", "URL", variable="ONNXMPQ_WEBHOOK")]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def declared(keywords: type) -> dict[str, Option]:
    hints = {name: get_args(hint) for name, hint in get_type_hints(keywords, include_extras=True).items()}
    return {name: replace(x, choices=x.choices or _literals(kind)) for name, (kind, x) in hints.items()}


def _literals(kind: Any) -> list[str]:
    return [kind] if isinstance(kind, str) else [word for part in get_args(kind) for word in _literals(part)]


def read(keywords: type, given: Mapping[str, Any], **defaults: Any) -> SimpleNamespace:
    """Every option's value, checked, or else its default."""
    options = declared(keywords)
    if unknown := given.keys() - options.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    values = {name: options[name].read(name, value) for name, value in given.items() if value is not None}
    return SimpleNamespace(**{name: option.default for name, option in options.items()} | defaults | values)


def words(options: Mapping[str, Option], values: Mapping[str, Any]) -> Iterator[str]:
    """The command line that gives these values."""
    for name, option in options.items():
        value = values[name]
        if option.repeated and value is not None and (option.default is None or value != option.default):
            for item in option.typed(value) if option.many else [option.typed(value)]:
                yield from [option.flag or flag(name), word(name, item)][: 1 if item is True else 2]


def word(name: str, value: object) -> str:
    """What was passed in memory is named in capitals."""
    return str(value) if isinstance(value, str | int | float | os.PathLike) else name.upper()
