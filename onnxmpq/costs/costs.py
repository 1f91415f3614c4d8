"""Costs, whatever their source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxmpq.formats import FLOAT, Format

Cost = Mapping[str, float]  # by quantity: "latency_ms" and, where it is known, "energy_mj"
AllowedFormats = Mapping[str, Sequence[Format]]  # by step


@dataclass(frozen=True)
class Costs:
    source: str  # "measured", "table" or "model"
    steps: Mapping[str, Mapping[Format, Cost]]  # float is always among a step's formats
    rest: Mapping[str, Cost]  # by node, for those that are no step; under "", what belongs to no node
    quantize: Mapping[str, Cost]  # by tensor: from float to integers
    dequantize: Mapping[str, Cost]

    @property
    def fixed(self) -> Cost:
        return total(self.rest.values())

    @property
    def of_float_model(self) -> Cost:
        return total([self.fixed, *(by_format[FLOAT] for by_format in self.steps.values())])


def total(costs: Iterable[Cost]) -> Cost:
    sums: dict[str, float] = {}
    for cost in costs:
        for quantity, amount in cost.items():
            sums[quantity] = sums.get(quantity, 0.0) + amount
    return sums
