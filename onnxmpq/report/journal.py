"""What a run decided and what each technique of recovery gave, as it goes. Only the report reads it."""

from dataclasses import dataclass, field

from onnxmpq.report.records import Attempt, Decision, Recovery

TECHNIQUES = "baseline", "mixed precision", "rescaling", "gptq", "adaround", "training"
BASELINE, MIXED, RESCALING, GPTQ, ADAROUND, TRAINING = TECHNIQUES


@dataclass(frozen=True)
class Journal:
    decisions: list[Decision] = field(default_factory=list)
    recovery: list[Recovery] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)  # that were made before any search

    def tried(self, technique: str, reason: str) -> None:
        self.decisions.append(Decision(technique, True, reason))

    def skipped(self, technique: str, reason: str) -> None:
        self.decisions.append(Decision(technique, False, reason))

    def measured(self, technique: str, without: float, with_: float, seconds: float, kept: bool) -> None:
        self.recovery.append(Recovery(technique, without, with_, seconds, kept))
