"""Which formats the search may choose from."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from onnxmpq.costs.costs import AllowedFormats, Costs
from onnxmpq.errors import InputError
from onnxmpq.formats import FLOAT, FLOAT16, Format
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.hardware.target import Target
from onnxmpq.quant.statistics import Statistics

MAX_CODED_WEIGHTS = 150_000_000  # decoding takes onnxruntime some 30 bytes a weight while the model loads
MAX_HALF = 3e4  # leaves float16 room to spare
WORTHWHILE = 0.98  # a narrower format must cost at most this share of a wider one, unless size counts
BLOCKS_WORTHWHILE = 0.8  # ...and a blocked one, of those that err less at the same size


def everything(steps: Sequence[Step], target: Target) -> AllowedFormats:
    """All that the target can run."""
    static = {f.activation_bits for x in ("conv", "dense") for f in target.formats(x) if f.is_static and not f.floating}
    between = [FLOAT] * target.graph.float_layers + [Format(8, bits) for bits in sorted(static)]

    def formats(layer: Layer) -> list[Format]:
        return [format_ for format_ in target.formats(layer.kind) if not layer.columns % (format_.block or 1)]

    return {step.name: formats(step.layer) if step.layer else between or [FLOAT] for step in steps}


@dataclass(frozen=True)
class Restrictions:
    """What the user rules out, and what the run has no use for."""

    bits: Collection[int] | None = None
    keep_float: Sequence[str] = ()
    only_plain: bool = False  # neither blocks, nor widths below 8 bits
    keeps_narrow: bool = False  # such widths stay even where they gain no speed or energy
    coded: bool = False  # such widths are in a code, if the target allows: at any size, that errs less
    both_storages: bool = False  # fixed widths stay beside coded ones

    def pinned(self, layers: Sequence[Layer]) -> dict[str, str]:
        """The layers that must stay in float, each with the reason."""
        stores = {layer.store: "its weights are not finite" for layer in layers if not math.isfinite(layer.reach)}
        for pattern in self.keep_float:
            matches = [layer for layer in layers if pattern == layer.name or fnmatchcase(layer.name, pattern)]
            if not matches:
                raise InputError(f"--keep-float {pattern} matches no layer. `onnxmpq inspect` lists their names.")
            stores |= {layer.store: f"--keep-float {pattern}" for layer in matches}
        return {layer.name: stores[layer.store] for layer in layers if layer.store in stores}

    def apply(self, allowed: AllowedFormats, layers: Sequence[Layer]) -> AllowedFormats:
        result, pinned = dict(allowed), self.pinned(layers)
        coded = self.coded and sum(sharers[0].array.size for sharers in by_store(layers).values()) <= MAX_CODED_WEIGHTS
        widths = {f.weight_bits for layer in layers for f in allowed[layer.name] if not f.coded}
        if self.bits and widths and widths.isdisjoint(self.bits):
            raise InputError(
                f"The target has none of the widths in --bits. Choose from {','.join(map(str, sorted(widths)))}."
            )
        for layer in layers:
            formats = allowed[layer.name]
            if layer.name in pinned:
                if FLOAT not in formats:
                    raise InputError(
                        f"{layer.name!r} must stay in float ({pinned[layer.name]}), but the target has none."
                    )
                result[layer.name] = [FLOAT]
            elif self.bits is not None:
                fixed = [f for f in formats if not f.coded]
                result[layer.name] = [f for f in fixed if f.weight_bits in self.bits]
                if not result[layer.name]:  # as near as the target lets this layer come
                    result[layer.name] = _nearest(fixed, max(self.bits))
            else:
                in_code = coded and any(f.coded for f in formats)
                narrowest = min(f.weight_bits for f in formats)  # a code cannot get as small as that width
                narrow = [f for f in formats if f.weight_bits < 8 and (in_code or not f.coded)]
                if in_code and not self.both_storages:
                    narrow = [f for f in narrow if f.coded or f.block or f.weight_bits == narrowest]
                wide = [f for f in formats if f.weight_bits >= 8 and not (self.only_plain and f.block)]
                result[layer.name] = [*narrow * (not self.only_plain), *wide] or formats
        return result


def _nearest(formats: Sequence[Format], bits: int) -> list[Format]:
    width = min((f.weight_bits for f in formats), key=lambda width: (width < bits, abs(width - bits)))
    return [f for f in formats if f.weight_bits == width]


def worthwhile(allowed: AllowedFormats, costs: Costs, keep_narrow: bool) -> AllowedFormats:
    """Without the formats that have no known cost, or that give up accuracy and gain nothing for it."""

    def gains(cost: dict[Format, dict[str, float]], format_: Format, over: Sequence[Format], share: float) -> bool:
        return not over or any(x < share * min(cost[f][name] for f in over) for name, x in cost[format_].items())

    result = {}
    for name, formats in allowed.items():
        cost = {f: dict(costs.steps[name][f]) for f in formats if f in costs.steps[name]}
        plain = [f for f in cost if not f.block]
        result[name] = [
            f
            for f in cost
            if (keep_narrow or f.weight_bits >= 8 or gains(cost, f, [w for w in plain if _is_wider(w, f)], WORTHWHILE))
            and (not f.block or gains(cost, f, [p for p in plain if _is_rival(p, f)], BLOCKS_WORTHWHILE))
        ] or [FLOAT]
    return result


def _is_wider(format_: Format, than: Format) -> bool:
    return format_ == replace(than, weight_bits=8, block=0, coded=False)


def _is_rival(format_: Format, blocked: Format) -> bool:
    return format_.weight_bits <= blocked.weight_bits and not format_.is_static


def feasible(
    allowed: AllowedFormats, steps: Sequence[Step], statistics: Mapping[str, Statistics], careful: bool = True
) -> AllowedFormats:
    """Without the formats that a step's tensors rule out, or that a layer with the same weights lacks.

    If `careful`, a step that few rows reach gets no fitted range and no narrow weights, where it has any other choice.
    """

    def suits(step: Step, format_: Format) -> bool:
        peak = max((statistics[name].reach for name in integer_tensors([step])), default=0.0)
        if format_ == FLOAT16 and step.layer:
            return max(peak, step.layer.reach) < MAX_HALF
        return peak < math.inf or not format_.has_own_kernel

    result = {step.name: [f for f in allowed[step.name] if suits(step, f)] or [FLOAT] for step in steps}
    for step in steps:
        if careful and any(statistics[name].is_rare for name in integer_tensors([step])):
            formats = [f for f in result[step.name] if not f.is_static] or result[step.name]
            result[step.name] = [f for f in formats if f.weight_bits >= 8] or formats
    for sharers in by_store(step.layer for step in steps if step.layer).values():
        common = set.intersection(*({f.storage for f in result[layer.name]} for layer in sharers))
        result |= {layer.name: [f for f in result[layer.name] if f.storage in common] or [FLOAT] for layer in sharers}
    return result
