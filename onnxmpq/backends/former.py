"""The calls of the pipeline's files that do not yet hold a `Backend`."""

from typing import Any

from onnxmpq.backends import backend_for
from onnxmpq.hardware.target import Target, load_target
from onnxmpq.ops import RULES


def emit(model: Any, steps: Any, target: Target, *rest: Any) -> Any:
    return backend_for(target).emitter(model, steps, target, *rest).run(RULES)


def costs_on(target: Target, *rest: Any) -> Any:
    return backend_for(target).costs(*rest)


def engine_for(costs: Any) -> Any:
    return backend_for(load_target("cpu").model_copy(update={"costs": costs}))
