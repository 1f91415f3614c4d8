"""What a run decided and what each step of recovery gave, as it goes."""

from dataclasses import dataclass, field

from onnxmpq.report.records import Attempt, Decision, Recovery

BASELINE, MIXED, RESCALING, GPTQ, ADAROUND, TRAINING = STEPS = (
    "baseline",
    "mixed precision",
    "rescaling",
    "gptq",
    "adaround",
    "training",
)


@dataclass(frozen=True)
class Journal:
    decisions: list[Decision] = field(default_factory=list)
    recovery: list[Recovery] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)  # that were made before any search

    def tried(self, step: str, reason: str) -> None:
        self.decisions.append(Decision(step, True, reason))

    def skipped(self, step: str, reason: str) -> None:
        self.decisions.append(Decision(step, False, reason))

    def measured(self, step: str, before: float, after: float, seconds: float, kept: bool) -> None:
        self.recovery.append(Recovery(step, before, after, seconds, kept))
