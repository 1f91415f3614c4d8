"""An allocation is plain data: a format for each step."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxmpq.errors import InputError
from onnxmpq.formats import Format
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.schema import Conventions
from onnxmpq.metrics import Task
from onnxmpq.options import Calibrator

Allocation = Mapping[str, Format]  # by step; one without weights is in float, or in w8 with its activations' width
Rounding = Literal["plain", "nearest", "compensated"]  # the first leaves even the biases as they are


class Learning(BaseModel):
    """Of learned rounding."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    samples: Annotated[int, Field(ge=1, le=10**6)]
    iterations: Annotated[int, Field(ge=0, le=10**5)]
    layers: int | None = None  # that were finished


class Training(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    steps: Annotated[int, Field(ge=1, le=10**6)]
    kept_step: int


class Recipe(BaseModel):
    """All else that decides the bytes of the written model, given the same source and data."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    rescale_bits: int | None = None  # the weight width that rescaling aimed at; None if there was no rescaling
    compensated: bool = False  # error-compensated rounding, and not nearest
    compact: bool = False  # short names, scales and biases
    calibrator: Calibrator = "gradient"
    task: Task | None = None
    noise_weight: float = 0  # of the first output's noise/signal ratio in the prices
    seed: int = 0
    samples: int | None = None
    corrected: bool = False  # with nearest rounding, the biases make up for its mean effect
    glance: Annotated[int, Field(ge=1)] | None = None  # the samples of each kind that calibrate and price
    unscaled: tuple[str, ...] = ()  # the layers that rescaling had to leave as they are
    # The tensors that are watched decide which operators the runtime fuses, and so the last bits of their statistics.
    calibrated_for: tuple[Conventions, ...] = ()  # every target of a run with several
    learning: Learning | None = None
    training: Training | None = None

    @property
    def rounding(self) -> Rounding:
        return "compensated" if self.compensated else "nearest" if self.corrected else "plain"


class AllocationFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1]
    target: str | None = None
    recipe: Recipe | None = None
    layers: dict[str, str]
    integer_ops: dict[str, int] = {}  # operators without weights that run on integers, with their width


def dump_allocation(allocation: Allocation, steps: Sequence[Step], recipe: Recipe, target: str) -> str:
    layers = {step.name: str(allocation[step.name]) for step in steps if step.layer}
    ops = {name: f.activation_bits for name, f in allocation.items() if name not in layers and f.is_static}
    file = AllocationFile(format=1, target=target, recipe=recipe, layers=layers, integer_ops=ops)
    return json.dumps(file.model_dump(), indent=1) + "\n"


def read_allocation(path: Path) -> AllocationFile:
    try:
        return AllocationFile.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise InputError.invalid(path, error) from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}. Give an allocation.json from a run.") from error
