"""The sensitivity table: what each change costs by itself, in the units of `Quality.guide`."""

from dataclasses import dataclass, field

from onnxmpq.formats import Grid, Site
from onnxmpq.quant.encoding import Range


@dataclass(frozen=True)
class Prices:
    weights: dict[str, dict[Grid, float]] = field(default_factory=dict)  # by store
    ranges: dict[Site, Range] = field(default_factory=dict)  # the range that `static` is the price of
    static: dict[Site, float] = field(default_factory=dict)
    dynamic: dict[str, float] = field(default_factory=dict)  # by tensor

    def __or__(self, other: "Prices") -> "Prices":
        return Prices(**{name: own | vars(other)[name] for name, own in vars(self).items()})
