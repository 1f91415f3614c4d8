"""The request that the options of `quantize` make."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from onnxmpq.deadline import Deadline
from onnxmpq.errors import InputError
from onnxmpq.goals import Budget, Goals
from onnxmpq.hardware.target import TargetLike, load_targets
from onnxmpq.options import DATA, MINIMIZED, TARGETS, QuantizeOptions, declared, word, words
from onnxmpq.problem.allowed import Restrictions
from onnxmpq.problem.request import Request
from onnxmpq.quant.allocation import read_allocation
from onnxmpq.quantities import QUANTITIES
from onnxmpq.report.shell import command_line


def request_for(
    model: object, data: object, targets: Sequence[TargetLike], asked: SimpleNamespace, own_metric: bool
) -> Request:
    budgets = {name: getattr(asked, f"max_{quantity.word}") for name, quantity in QUANTITIES.items()}
    goals = Goals(
        {name: Budget.parse(value, name) for name, value in budgets.items() if value is not None},
        asked.max_drop,
        asked.max_error,
        MINIMIZED[asked.minimize],
        rewards_size=asked.search == "quide",
        by_own_metric=own_metric and asked.max_drop is not None,
    )
    replay = read_allocation(Path(asked.allocation)) if asked.allocation else None
    if replay and (asked.bits or asked.keep_float):
        raise InputError("--allocation sets every layer's format. Edit it, and leave out --bits and --keep-float.")
    recipe, source = replay and replay.recipe, word("model", model)
    options = {"data": DATA, "targets": TARGETS} | declared(QuantizeOptions)
    typed = words(options, vars(asked) | {"data": data, "targets": list(targets)})
    return Request(
        load_targets(targets, asked.provider, asked.threads),
        goals,
        Restrictions(asked.bits, asked.keep_float),
        effort=asked.effort,
        calibrator=asked.calibrator,
        search=asked.search,
        real_reward=asked.real_reward,
        delta=asked.delta,
        replay=replay,
        task_given=asked.task is not None,
        seed=recipe.seed if recipe else asked.seed,
        samples=asked.samples or recipe.samples if recipe else asked.samples,
        time_budget=asked.time_budget,
        deadline=Deadline.after(asked.time_budget),
        command=command_line(["onnxmpq", "quantize", "./" * source.startswith("-") + source, *typed]),
    )
