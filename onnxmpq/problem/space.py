"""State the choice of formats as a `Problem`, and read its answers as allocations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxmpq.formats import FLOAT, FLOAT16, Array, Format, Levels
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.model import op
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.prepare.pricing import Pricing
from onnxmpq.problem.deployment import Deployment
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quantities import QUANTITIES, is_of_files
from onnxmpq.search.problem import Charge, Limits, Problem, overrun

# About what the nodes around a layer's weights, and a tensor's Q/DQ pair, take in the file.
INTEGER_LAYER_BYTES, FLOAT_LAYER_BYTES, PAIR_BYTES = 190, 130, 110


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """Its quantities are "error", those of the files and of the target's costs, and two that steer the search:

    "wide_bytes", the bytes spent beyond 8 bits a weight, and "own_kernels", the steps that leave the float kernels.
    """

    options: Sequence[tuple[Step, Format]]
    problem: Problem

    def allocation(self, choice: Array) -> Allocation:
        return {self.options[index][0].name: self.options[index][1] for index in choice}

    def choice(self, allocation: Allocation) -> Array:
        return np.flatnonzero([allocation[step.name] == format_ for step, format_ in self.options])

    def uniform(self, wanted: Format) -> Array:
        """Every step in one format, or in its nearest to it."""
        distance = np.array([_distance(format_, wanted, bool(step.layer)) for step, format_ in self.options])
        return self.problem.tied(np.lexsort((distance, self.problem.unit))[None, self.problem.first])[0]

    def uniform_choices(self) -> Array:
        formats = {format_ for step, format_ in self.options if step.layer and not (format_.dynamic or format_.block)}
        return np.stack([self.uniform(format_) for format_ in sorted(formats or {FLOAT})])

    def best_uniform(self, objective: str, limits: Limits) -> Array | None:
        choices = self.uniform_choices()
        totals = self.problem.totals(choices)
        ranked = np.lexsort((totals["error"], totals[objective]))
        return next((choices[index] for index in ranked if not overrun(totals, limits)[index]), None)


def _distance(format_: Format, wanted: Format, has_weights: bool) -> float:
    """The weights' width counts first, then how they are stored, and the activations last."""
    weights = abs(format_.weight_bits - wanted.weight_bits) + (format_.floating != wanted.floating)
    weights += (bool(format_.block) + (format_.coded != wanted.coded)) / 8
    return 1000 * weights * has_weights + abs(format_.activation_bits - wanted.activation_bits) + format_.dynamic


def search_space(pricing: Pricing, deployment: Deployment) -> SearchSpace:
    steps, allowed, target, prices = deployment.steps, deployment.allowed, deployment.backend.target, pricing.prices
    options = [(step, format_) for step in steps for format_ in allowed[step.name]]
    indices: dict[str, dict[Format, int]] = defaultdict(dict)
    for index, (step, format_) in enumerate(options):
        indices[step.name][format_] = index
    stores = by_store(step.layer for step in steps if step.layer)
    payers = {max(sharers, key=lambda layer: len(allowed[layer.name])) for sharers in stores.values()}

    of_files = list(filter(is_of_files, QUANTITIES))

    def added(step: Step, format_: Format) -> dict[str, float]:
        error = stored = wide = 0.0
        if format_.dynamic:
            error += prices.dynamic[step.inputs[0]] / len(pricing.base.model.readers[step.inputs[0]])
        if step.keeps_scale and format_.is_static:  # its output is already on the grid, so refund that charge
            error -= prices.static[step.output, target.levels(format_)]
        if (layer := step.layer) and layer in payers:
            if grid := target.grid(layer.kind, format_):
                error += prices.weights[layer.store][grid]
                stored = pricing.sizes[layer.store][grid] + (
                    INTEGER_LAYER_BYTES if format_.has_own_kernel else FLOAT_LAYER_BYTES
                )
            else:
                stored = layer.array.nbytes + 2 * layer.rows * bool(layer.bias)
            wide = max(format_.weight_bits / 8 - 1, 0) * layer.array.size
        own = float(format_.has_own_kernel and format_ != FLOAT16)
        return {
            "error": error,
            **dict.fromkeys(of_files, stored),
            "wide_bytes": wide,
            "own_kernels": own,
            **deployment.costs.steps[step.name][format_],
        }

    def storing(layer: Layer, storage: Format) -> list[int]:
        return [index for format_, index in indices[layer.name].items() if format_.storage == storage]

    rows = [added(*option) for option in options]
    columns = "error", *of_files, "wide_bytes", "own_kernels", *deployment.costs.fixed
    problem = Problem(
        unit=np.repeat(np.arange(len(steps)), np.array([len(allowed[step.name]) for step in steps], int)),
        costs={name: np.array([row[name] for row in rows], float) for name in columns},
        fixed=deployment.costs.fixed,
        charges=list(_charges(pricing, deployment, indices)),
        ties=[
            (storing(other, storage), storing(first, storage))
            for first, *others in stores.values()
            for other in others
            for storage in sorted({format_.storage for format_ in allowed[first.name]})
        ],
    )
    return SearchSpace(options, problem)


def _charges(pricing: Pricing, deployment: Deployment, indices: Mapping[str, Mapping[Format, int]]) -> Iterator[Charge]:
    """For each way that a tensor can be quantized: its error, and the conversions on either side of it."""
    model, steps, target, costs = pricing.base.model, deployment.steps, deployment.backend.target, deployment.costs
    writers = {step.output: step for step in steps}
    at_node = {step.node.name: step for step in steps if step.inputs}

    @cache
    def by_levels(step: Step) -> dict[Levels | None, list[int]]:
        found = defaultdict(list)
        for format_, index in indices[step.name].items():
            found[target.levels(format_) if format_.is_static else None].append(index)
        return dict(found)

    def using(step: Step, levels: Levels) -> list[int]:
        return by_levels(step).get(levels, [])

    def not_using(step: Step, levels: Levels) -> list[int]:
        return [index for other, options in by_levels(step).items() if other != levels for index in options]

    for tensor in integer_tensors(steps):
        nodes = [node for node in model.readers[tensor] if op(node) != "Shape"]
        readers = [at_node[node.name] for node in nodes if node.name in at_node and tensor in at_node[node.name].inputs]
        writer = [writers[tensor]] if tensor in writers else []
        for levels in sorted({levels for step in readers + writer for levels in by_levels(step) if levels}):
            error = pricing.prices.static[tensor, levels]
            yield Charge([[using(step, levels)] for step in readers + writer], {"error": error, "bytes": PAIR_BYTES})
            from_float = [not_using(step, levels) for step in writer]
            yield Charge([[using(step, levels), *from_float] for step in readers], costs.quantize[tensor])
            for step in writer:
                always = len(readers) < len(nodes) or tensor in model.outputs
                to_float = [[]] if always else [[not_using(reader, levels)] for reader in readers]
                yield Charge([[using(step, levels), *rest] for rest in to_float], costs.dequantize[tensor])
