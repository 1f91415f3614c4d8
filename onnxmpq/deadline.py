"""The time that a run may take."""

import math
import re
import time
from dataclasses import dataclass
from typing import Self

from onnxmpq.errors import InputError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+\.?\d*)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@dataclass(frozen=True)
class Deadline:
    end: float = math.inf  # on the monotonic clock

    @classmethod
    def after(cls, budget: str | float | None) -> Self:
        """From now. A number is seconds."""
        if budget is None:
            return cls()
        text = budget.strip().lower() if isinstance(budget, str) else f"{budget:f}s"
        seconds = sum(float(amount) * _UNITS[unit[0]] for amount, unit in re.findall(_PART, text))
        if not (re.fullmatch(f"(?:{_PART})+", text) and seconds):
            raise InputError(f"--time-budget {budget} is not a time. Give it with its unit, such as 90s, 30m or 2h.")
        return cls(time.monotonic() + seconds)

    @property
    def is_set(self) -> bool:
        return self.end < math.inf

    @property
    def left(self) -> float:
        """Seconds; negative once it has passed."""
        return self.end - time.monotonic()

    def part(self, share: float, reserve: float = 0) -> "Deadline":
        """An earlier one, after this share of what is left beyond `reserve` seconds."""
        return Deadline(time.monotonic() + share * (self.left - reserve))
