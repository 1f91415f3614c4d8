"""Model a device that is not at hand: a roofline, with overhead, utilisation and on-chip memory.

    latency = overhead + max(operations / (peak × utilisation), bytes / bandwidth, on the chip or off it)
    energy  = MACs × energy per MAC + bytes × energy per byte + latency × idle power

A device that does not `overlap` computing with moving data pays the sum of the two.

A matrix product is cut into tiles, and the tiles run in waves over the device's units. Part-filled tiles and waves
cost as much as full ones, which is why small layers come nowhere near the peak.
"""

import math
from collections.abc import Sequence

from onnxmpq.backends.base import Backend
from onnxmpq.costs.costs import AllowedFormats, Cost, Costs
from onnxmpq.formats import FLOAT, FLOAT_BITS, INT8, Feed, Format
from onnxmpq.graph.model import Model
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.hardware import schema
from onnxmpq.hardware.work import Work, Workload
from onnxmpq.report.records import Roofline


class Modelled(Backend):
    settings: schema.Modelled

    @property
    def may_know_energy(self) -> bool:
        return bool(self.settings.energy)

    def costs(self, model: Model, steps: Sequence[Step], allowed: AllowedFormats, work: Workload, feed: Feed) -> Costs:
        device = self.settings
        by_step = {x.name: {f: self._step(x, work.steps[x.name], f) for f in (*allowed[x.name], FLOAT)} for x in steps}
        rest = {name: self._operator(node, device.float_bits) for name, node in work.rest.items()}
        rest[""] = self._cost(device.call_overhead_us * 1e-6)
        sizes, bits = {name: work.tensors[name].size for name in integer_tensors(steps)}, (device.float_bits + 8) / 2
        border = {name: self._operator(Work("QuantizeLinear", size, size), bits) for name, size in sizes.items()}
        return Costs("model", by_step, rest, border, border)

    def roofline(self) -> Roofline:
        kernel = self.target.kernel("conv", INT8) or self.target.kernel("dense", INT8)
        tops = {"float": self.settings.float_tops} | ({str(INT8): kernel.tops} if kernel and kernel.tops else {})
        return Roofline({name: 500 * peak for name, peak in tops.items()}, self.settings.memory_gbps)  # a MAC is two

    def _step(self, step: Step, work: Work, format_: Format) -> Cost:
        device = self.settings
        bits = format_.activation_bits if format_.activation_bits < FLOAT_BITS else device.float_bits
        if not step.layer:
            return self._operator(work, bits)
        kernel = self.target.kernel(step.layer.kind, format_)
        stay_packed = format_.has_own_kernel or self.target.graph.weights == "native" or step.layer.looks_up
        weight_bits = min(format_.weight_bits, device.float_bits) if stay_packed else device.float_bits
        tops = (kernel and kernel.tops) or device.float_tops
        mac_pj = device.energy.float_mac_pj if device.energy else 0
        if format_.is_static or format_.dynamic:
            if device.scaling == "fixed" and self.target.graph.weights != "native":
                weight_bits = 8  # unpacked as the model loads
            operands = {
                "fixed": 8 * max(bits, 8),
                "bit-serial": weight_bits * bits,
                "bit-fusion": 2 ** (math.ceil(math.log2(weight_bits)) + math.ceil(math.log2(bits))),
            }[device.scaling]
            tops *= 1 if device.scaling == "fixed" else 64 / operands
            mac_pj = device.energy.mac_pj * operands / 64 if device.energy else 0
        return self._kernel(work, tops, mac_pj, bits, weight_bits)

    def _operator(self, work: Work, bits: float) -> Cost:
        """An operator without weights. One that the runtime fuses into its neighbour only adds its second operand."""
        if work.op in self.settings.fused_ops or not work.writes:
            return self._moved(0.0, 0.0, max(work.reads - work.writes, 0) * bits / 8, 0.0, 0.0)
        energy = self.settings.energy
        return self._kernel(work, self.settings.float_tops, energy.float_mac_pj if energy else 0, bits, 0)

    def _cost(self, seconds: float, picojoules: float = 0.0) -> Cost:
        energy = self.settings.energy
        spent = {"energy_mj": picojoules * 1e-9 + seconds * energy.idle_watts * 1e3} if energy else {}
        return {"latency_ms": seconds * 1e3} | spent

    def _kernel(self, work: Work, tops: float, mac_pj: float, bits: float, weight_bits: float) -> Cost:
        device = self.settings
        if work.op == "depthwise" and device.depthwise_utilisation:
            operations = 2 * work.macs / device.depthwise_utilisation
        else:
            shape = work.rows, work.columns, work.positions
            rows, columns, positions = (math.ceil(size / tile) for size, tile in zip(shape, device.tile, strict=True))
            waves = math.ceil(rows * positions / device.units)
            operations = 2 * waves * device.units * columns * math.prod(device.tile) / device.utilisation
        activations, weights = (work.reads + work.writes) * bits / 8, work.weights * weight_bits / 8
        seconds = operations / (tops * 1e12)
        return self._moved(seconds, work.macs * mac_pj, activations, weights, device.kernel_overhead_us)

    def _moved(self, seconds: float, picojoules: float, activations: float, weights: float, overhead_us: float) -> Cost:
        """Weights stream from memory. Activations stay on the chip as far as they fit."""
        device, energy = self.settings, self.settings.energy
        off_chip = weights + max(activations - device.on_chip_mb * 1e6, 0)
        moving = max(off_chip / device.memory_gbps, activations / (device.on_chip_gbps or math.inf)) / 1e9
        seconds = max(seconds, moving) if device.overlap else seconds + moving
        if energy:
            picojoules += off_chip * energy.memory_pj_per_byte + (weights + activations) * energy.on_chip_pj_per_byte
        return self._cost(seconds + overhead_us * 1e-6, picojoules)
