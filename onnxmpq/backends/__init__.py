"""What differs between runtimes: the graph that suits one, and what that graph costs there."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from onnxmpq.costs.costs import AllowedFormats, Costs
from onnxmpq.costs.measured import engine_for
from onnxmpq.costs.sources import costs_on
from onnxmpq.errors import InputError
from onnxmpq.formats import INT8, Feed, Format, Site
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.rules import broken_rules
from onnxmpq.hardware.schema import Measured, Modelled, Tabled
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import Workload
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.emit import emit
from onnxmpq.quant.encoding import Encoding, Range
from onnxmpq.report.records import Roofline
from onnxmpq.runtime.timing import Runner


class Backend:
    def __init__(self, target: Target) -> None:
        self.target, costs = target, target.costs
        self.is_timed = isinstance(costs, Measured)  # files run here, so `load` works and costs take time to find
        self.times_in_reference = costs == Measured(source="measured")  # in the sessions that measure quality
        self.fuses = not target.needs_unfused_reference  # quality is measured with onnxruntime's Q/DQ fusion on
        self.may_know_energy = bool(
            (isinstance(costs, Modelled) and costs.energy) or (isinstance(costs, Tabled) and costs.csv)
        )

    def emit(
        self,
        model: Model,
        steps: Sequence[Step],
        allocation: Allocation,
        encodings: Mapping[str, Encoding],
        ranges: Mapping[Site, Range],
        compact: bool = False,
    ) -> Model:
        """The quantized graph as this runtime wants it, checked against the target's rules."""
        emitted = emit(model, steps, self.target, allocation, encodings, ranges, compact)
        # What a source that was quantized already does wrong for this target is not for us to refuse.
        was_quantized = any(node.op_type == "QuantizeLinear" for node in model.nodes)
        inherited = broken_rules(model, self.target) if was_quantized else {}
        for rule, where in broken_rules(emitted, self.target).items():
            if rule not in inherited:
                raise InputError(
                    f"On {self.target.name}, {rule}; the model would break that at {where}. "
                    "Change the model or the allocation, or choose another target."
                )
        return emitted

    def costs(self, model: Model, steps: Sequence[Step], allowed: AllowedFormats, work: Workload, feed: Feed) -> Costs:
        return costs_on(self.target, model, steps, allowed, work, feed)

    def load(self, path: Path) -> Runner:
        assert isinstance(self.target.costs, Measured)
        return engine_for(self.target.costs).load(path)

    def roofline(self) -> Roofline | None:
        if not isinstance(device := self.target.costs, Modelled):
            return None
        kernel = self.target.kernel("conv", INT8) or self.target.kernel("dense", INT8)
        tops = {"float": device.float_tops} | ({str(INT8): kernel.tops} if kernel and kernel.tops else {})
        return Roofline({name: 500 * peak for name, peak in tops.items()}, device.memory_gbps)  # a MAC is two

    def notes(self, formats: Mapping[Layer, Format]) -> Iterator[str]:
        """What the user should know about running a file with these formats."""
        yield from self.target.needs
        if self.target.graph.runtime == "onnxruntime":
            if any(f.weight_bits < 8 and not f.block for f in formats.values()):
                yield "Weights below 8 bits are unpacked as the model loads: the file is smaller, but memory is int8's."
            if any(f.coded for f in formats.values()):
                yield "Coded weights (w~) take longer and more memory to load; --bits 2,3,4,5,6,7,8 gives fixed widths."
            if any(not (f.has_own_kernel or f.is_float or layer.kind == "embedding") for layer, f in formats.items()):
                yield "Layers with 32-bit activations, other than embeddings, hold their weights as float in memory."
        if not self.fuses:
            yield "Quality was measured with Q/DQ fusion off, as onnxruntime's x86 kernels saturate on these weights."


def backend_for(target: Target) -> Backend:
    return Backend(target)
