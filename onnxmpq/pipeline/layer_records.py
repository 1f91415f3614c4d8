"""What the report says of each layer, and of the memory that they take."""

from collections.abc import Iterator, Mapping, Sequence

from onnxmpq.formats import FLOAT, FLOAT_BITS, Format
from onnxmpq.graph.layers import Layer, by_store
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import live_bytes
from onnxmpq.prepare.pricing import Pricing
from onnxmpq.problem.deployment import Deployment
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.recovery.findings import classify
from onnxmpq.report.records import LayerRecord, Memory
from onnxmpq.tune.evaluator import Built

RESOLVED_MS = 0.005  # profilers count whole microseconds, and their own work takes a few


def layer_records(
    pricing: Pricing, deployment: Deployment, built: Built, reasons: Mapping[str, str], pace: float, goal: float
) -> Iterator[LayerRecord]:
    """`pace` turns the costs' milliseconds into those of the final timing; `goal` is the default goal's error."""
    target, prices = deployment.backend.target, pricing.prices
    for layer in pricing.base.layers:
        format_, encoding = built.allocation[layer.name], built.encodings.get(layer.store)
        costs, work = deployment.costs.steps[layer.name], deployment.work.steps[layer.name]
        priced = sorted(prices.weights.get(layer.store, {}).items())
        by_grid = {grid: x for grid, x in priced if not (grid.floating or grid.is_wide)}
        widths = {f"w{'~' * grid.coded}{grid.bits:g}": x for grid, x in by_grid.items() if not grid.block}
        at_8_bits = prices.static.get((layer.input, target.levels(Format(8, 8))))
        price = prices.weights[layer.store][encoding.grid] if encoding else 0.0
        if format_.is_static:
            price += prices.static[layer.input, target.levels(format_)]
        elif format_.dynamic:
            price += prices.dynamic[layer.input]
        size = pricing.sizes[layer.store][encoding.grid] if encoding else layer.array.nbytes
        if encoding and encoding is not pricing.encodings.get(layer.store, {}).get(encoding.grid):
            size = stored_bytes(layer, encoding.grid, encoding.codes)
        moved_bits = work.weights * _bits_in_memory(layer, format_, target)
        moved_bits += (work.reads + work.writes) * format_.activation_bits
        yield LayerRecord(
            name=layer.name,
            op=layer.op,
            format=str(format_),
            weight_bits=format_.weight_bits,
            activation_bits=format_.activation_bits,
            params=layer.array.size,
            bytes=size if layer.store == layer.name else 0,
            latency_ms=costs[format_]["latency_ms"] * pace,
            float_latency_ms=costs[FLOAT]["latency_ms"] * pace,
            energy_mj=costs[format_].get("energy_mj"),
            sensitivity=price,
            reason=reasons.get(layer.name) or _reason(layer, format_, pricing, deployment),
            kind=layer.kind,
            class_=classify({grid.bits: x for grid, x in by_grid.items()}, at_8_bits or 0, goal),
            prices=widths | ({} if at_8_bits is None else {"a8": at_8_bits}),
            float_bytes=layer.array.nbytes,
            macs=work.macs,
            moved_bytes=int(moved_bits) // 8,
            float_moved_bytes=(work.weights + work.reads + work.writes) * FLOAT_BITS // 8,
        )


def memory_estimate(pricing: Pricing, deployment: Deployment, built: Built) -> Memory:
    stores, target = by_store(pricing.base.layers).values(), deployment.backend.target
    held = sum(max(x.array.size * _bits_in_memory(x, built.allocation[x.name], target) for x in xs) for xs in stores)
    floats = sum(first.array.nbytes for first, *_ in stores)
    return Memory(floats, int(held / 8), live_bytes(pricing.base.steady, deployment.work.tensors))


def _bits_in_memory(layer: Layer, format_: Format, target: Target) -> float:
    if format_.is_float or (target.runs_as(format_).is_float and not layer.looks_up):
        return 8 * layer.array.itemsize
    return format_.weight_bits if target.runs_as(format_) == format_ else 8


def _reason(layer: Layer, format_: Format, pricing: Pricing, deployment: Deployment) -> str:
    """Why a layer has its format."""
    offered, costs = deployment.allowed[layer.name], deployment.costs.steps[layer.name]
    if layer.store != layer.name:
        return f"shares the weights of {layer.store}"
    reasons = [_width_reason(layer, format_, offered, pricing)]
    kernels = [costs[f]["latency_ms"] for f in offered if f.has_own_kernel]
    if format_.dynamic:
        reasons.append("its input's range varies too much for one scale")
    elif format_.block:
        reasons.append("packed weights are the faster here")
    elif format_.has_own_kernel:
        before, after = (costs[f]["latency_ms"] for f in (FLOAT, format_))
        is_resolved = min(before, after) > RESOLVED_MS * (deployment.costs.source != "model")
        gain = f"{before / after:.1f}× the float kernel's speed" if is_resolved else "its time is too short to resolve"
        reasons.append(gain)
    elif layer.looks_up:
        reasons.append("a look-up computes nothing")
    elif layer.is_stored:
        reasons.append("no integer kernel suits this use of its weights")
    elif (seen := pricing.base.statistics.get(layer.input)) and not seen.is_bounded:
        reasons.append("its input holds a mask, or is always empty")
    elif pricing.base.is_rare(layer):
        reasons.append("too few samples reach it to fit a range")
    elif not kernels:
        reasons.append("no integer kernel is on offer for it")
    elif min(kernels) >= costs[format_]["latency_ms"]:
        reasons.append("the float kernel is the faster")
    else:
        reasons.append("integer arithmetic would cost more, in error or in conversions, than it saves")
    return "; ".join(filter(None, reasons))


def _width_reason(layer: Layer, format_: Format, offered: Sequence[Format], pricing: Pricing) -> str:
    prices = {grid.bits: price for grid, price in pricing.prices.weights.get(layer.store, {}).items()}
    widths = {f.weight_bits for f in offered} & prices.keys()
    if narrower := [bits for bits in widths if bits < format_.weight_bits]:
        added = prices[max(narrower)] - prices.get(format_.weight_bits, 0)
        return f"{max(narrower):g} bits would add {added:.1g} of error" if added > 0 else ""
    return "it tolerates the narrowest width" if len(widths) > 1 and format_.weight_bits < 8 else ""
