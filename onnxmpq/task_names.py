"""What a model's outputs may mean. The command line reads this without loading numpy; `metrics.tasks` has the rules."""

from typing import Literal

Task = Literal["classify", "multi-label", "next-token", "regress", "detect", "rank", "embed", "tensor"]
