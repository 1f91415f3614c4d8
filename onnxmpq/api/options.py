"""The options of `quantize`, and the request that they make."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from onnxmpq.api.arguments import PathLike, check_choices, checked_widths
from onnxmpq.data.dataset import Data
from onnxmpq.data.labels import Labels
from onnxmpq.deadline import Deadline
from onnxmpq.errors import InputError
from onnxmpq.goals import Budget, Goals
from onnxmpq.graph.package import Shapes
from onnxmpq.hardware.target import TargetLike, load_targets
from onnxmpq.metrics import Task, UserMetric
from onnxmpq.prepare.pricing import Calibrator
from onnxmpq.problem.allowed import Restrictions
from onnxmpq.problem.request import Effort, Request, Search
from onnxmpq.quant.allocation import read_allocation
from onnxmpq.quantities import QUANTITIES
from onnxmpq.report.shell import command_line
from onnxmpq.search.index import DEFAULT_DELTA

Minimize = Literal["latency", "size", "energy", "error"]


class Options(TypedDict, total=False):
    """Those of `onnxmpq quantize`, which `--help` describes, and `metric`."""

    out: PathLike | None
    val_data: Data | None
    labels: Labels | None
    preprocess: PathLike | None
    tokenizer: PathLike | None
    task: Task | None
    metric: UserMetric | None
    max_size: str | int | None
    max_latency: str | None
    max_energy: str | None
    max_drop: float | None
    max_error: float | None
    minimize: Minimize
    effort: Effort
    time_budget: str | float | None
    bits: Collection[int] | None
    keep_float: Sequence[str]
    allocation: PathLike | None
    search: Search
    real_reward: bool
    calibrator: Calibrator
    delta: float
    shape: Shapes | None
    provider: str | None
    threads: int | None
    seed: int
    samples: int | None
    registry: PathLike | None
    name: str | None
    cluster: str | None
    cache: bool | PathLike
    cache_size: str | int | None


_DEFAULTS: Options = {
    "minimize": "latency",
    "effort": "default",
    "search": "ilp",
    "calibrator": "gradient",
    "delta": DEFAULT_DELTA,
    "seed": 0,
    "keep_float": (),
    "real_reward": False,
}
_NOT_REPEATED = "out", "metric", "registry", "name", "cluster", "cache", "cache_size"  # an address may hold a password


def request_for(model: object, data: object, targets: Sequence[TargetLike], options: Options) -> Request:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"quantize() got an unexpected keyword argument {min(unknown)!r}")
    given = _DEFAULTS | options
    check_choices(
        task=(given.get("task"), Task),
        minimize=(given["minimize"], Minimize),
        search=(given["search"], Search),
        effort=(given["effort"], Effort),
        calibrator=(given["calibrator"], Calibrator),
    )
    if not isinstance(metric := given.get("metric"), UserMetric | None):
        raise InputError("metric is not a UserMetric. Give onnxmpq.UserMetric(name, function).")
    asked = {
        "bytes": given.get("max_size"),
        "latency_ms": given.get("max_latency"),
        "energy_mj": given.get("max_energy"),
    }
    goals = Goals(
        {quantity: Budget.parse(value, quantity) for quantity, value in asked.items() if value is not None},
        given.get("max_drop"),
        given.get("max_error"),
        {x.word: name for name, x in QUANTITIES.items()}.get(given["minimize"], "error"),
        rewards_size=given["search"] == "quide",
        by_own_metric=metric is not None and given.get("max_drop") is not None,
    )
    keep_float = [given["keep_float"]] if isinstance(given["keep_float"], str) else list(given["keep_float"])
    replay = read_allocation(Path(path)) if (path := given.get("allocation")) else None
    if replay and (given.get("bits") or keep_float):
        raise InputError("--allocation sets every layer's format. Edit it, and leave out --bits and --keep-float.")
    recipe = replay and replay.recipe
    return Request(
        load_targets(targets, given.get("provider"), given.get("threads")),
        goals,
        Restrictions(checked_widths(given.get("bits")), keep_float),
        effort=given["effort"],
        calibrator=given["calibrator"],
        search=given["search"],
        real_reward=given["real_reward"],
        delta=given["delta"],
        replay=replay,
        task_given=given.get("task") is not None,
        seed=recipe.seed if recipe else given["seed"],
        samples=given.get("samples") or recipe.samples if recipe else given.get("samples"),
        time_budget=given.get("time_budget"),
        deadline=Deadline.after(given.get("time_budget")),
        command=command_line(_words(model, data, targets, given | {"keep_float": keep_float})),
    )


def _words(model: object, data: object, targets: Sequence[TargetLike], given: Options) -> Iterator[str]:
    """The command that asks for the same. What was passed in memory is named in capitals."""

    def text(key: str, value: Any) -> str:
        return str(value) if isinstance(value, str | int | float | os.PathLike) else key.upper()

    source = text("model", model)
    yield from ("onnxmpq", "quantize", "./" * source.startswith("-") + source, "--data", text("data", data))
    values: dict[str, Any] = {**given, "target": [str(x) for x in targets if list(targets) != ["cpu"]]}
    values["bits"] = values.get("bits") and ",".join(map(str, values["bits"]))
    values["shape"] = [f"{name}={'x'.join(map(str, shape))}" for name, shape in (given.get("shape") or {}).items()]
    for key, unit in ("max_size", "B"), ("time_budget", "s"):
        values[key] = f"{values[key]}{unit}" if isinstance(values.get(key), int | float) else values.get(key)
    for key in "target", *Options.__annotations__:
        value = values.get(key)
        if not (value is None or key in _NOT_REPEATED or (key in _DEFAULTS and value == _DEFAULTS.get(key))):
            for item in value if key in ("target", "shape", "keep_float") else [value]:
                yield from [f"--{key.replace('_', '-')}", text(key, item)][: 1 if item is True else 2]
