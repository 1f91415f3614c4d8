"""What a run asks of any back end."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxmpq.costs.costs import AllowedFormats, Costs
from onnxmpq.errors import InputError
from onnxmpq.formats import Feed, Format, Site
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model
from onnxmpq.graph.steps import Step
from onnxmpq.hardware.rules import broken_rules
from onnxmpq.hardware.schema import Measured
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import Workload
from onnxmpq.ops import RULES
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.emit import Emitter
from onnxmpq.quant.encoding import Encoding, Range
from onnxmpq.report.records import Roofline
from onnxmpq.runtime.timing import Runner


class Backend:
    dialect = Emitter  # for the targets that name this runtime, wherever their costs come from
    is_timed = False  # files run here, so `load` works and costs take time to find

    def __init__(self, target: Target, emitter: type[Emitter]) -> None:
        self.target, self.emitter = target, emitter
        self.settings: Any = target.costs
        self.fuses = not target.needs_unfused_reference  # quality is measured with onnxruntime's Q/DQ fusion on
        self.times_in_reference = target.costs == Measured(source="measured")  # in the sessions that measure quality

    @property
    def may_know_energy(self) -> bool:
        return False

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
        emitted = self.emitter(model, steps, self.target, allocation, encodings, ranges, compact).run(RULES)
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
        """`work` is that of a run on `feed`, which has the deployed shapes."""
        raise NotImplementedError

    def load(self, path: Path) -> Runner:
        raise NotImplementedError

    def roofline(self) -> Roofline | None:
        return None

    def notes(self, formats: Mapping[Layer, Format]) -> Iterator[str]:
        """What the user should know about running a file with these formats."""
        yield from self.target.needs
        yield from self.emitter.notes(formats)
        if not self.fuses:
            yield "Quality was measured with Q/DQ fusion off, as onnxruntime's x86 kernels saturate on these weights."
