"""Everything that a run is asked to do, checked before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxmpq.backends import backend_for
from onnxmpq.deadline import Deadline
from onnxmpq.errors import InputError
from onnxmpq.goals import Goals
from onnxmpq.hardware.target import Target
from onnxmpq.options import Calibrator, Effort, Search
from onnxmpq.problem.allowed import Restrictions
from onnxmpq.quant.allocation import AllocationFile
from onnxmpq.search.index import DEFAULT_DELTA


@dataclass(frozen=True)
class Request:
    targets: Sequence[Target]
    goals: Goals = field(default_factory=Goals)
    restrictions: Restrictions = field(default_factory=Restrictions)
    effort: Effort = "default"
    calibrator: Calibrator = "gradient"
    search: Search = "ilp"
    real_reward: bool = False
    delta: float = DEFAULT_DELTA
    replay: AllocationFile | None = None
    task_given: bool = False
    seed: int = 0
    samples: int | None = None
    time_budget: str | float | None = None
    deadline: Deadline = field(default_factory=Deadline)
    command: str = ""  # that repeats the run

    def __post_init__(self) -> None:
        names = [target.name for target in self.targets]
        if not names or len(set(names)) < len(names):
            raise InputError(f"The targets are {names}. Give one or more, with a different name each.")
        if self.replay and len(names) > 1:
            raise InputError("An allocation belongs to one target. Give --target once.")
        if self.real_reward and self.search != "haq":
            raise InputError("--real-reward is for HAQ's agent. Add --search haq, or leave it out.")
        if not 0 <= self.delta <= 1:
            raise InputError(
                f"--delta {self.delta} is not a share of accuracy. Give a number from 0 to 1, such as 0.1."
            )
        for target in self.targets:
            if self.goals.needs_energy and not backend_for(target).may_know_energy:
                raise no_energy(target)


def no_energy(target: Target) -> InputError:
    return InputError(
        f"The target {target.name} has no energy figures. Choose one that has (`onnxmpq targets list`), "
        "or give them in a target file."
    )
