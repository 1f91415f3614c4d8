"""Model a device that is not at hand: a roofline, with overhead, utilisation and on-chip memory.

    latency = overhead + max(operations / (peak × utilisation), bytes / bandwidth, on the chip or off it)
    energy  = MACs × energy per MAC + bytes × energy per byte + latency × idle power

A device that does not `overlap` computing with moving data pays the sum of the two.

A matrix product is cut into tiles, and the tiles run in waves over the device's units. Part-filled tiles and waves
cost as much as full ones, which is why small layers come nowhere near the peak.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxmpq.costs.costs import AllowedFormats, Cost, Costs
from onnxmpq.formats import FLOAT, FLOAT_BITS, Format
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.hardware.schema import Modelled
from onnxmpq.hardware.target import Target
from onnxmpq.hardware.work import Work, Workload


def model_costs(
    steps: Sequence[Step], allowed: AllowedFormats, work: Workload, target: Target, device: Modelled
) -> Costs:
    roofline = _Roofline(target, device)
    by_step = {
        step.name: {f: roofline.step(step, work.steps[step.name], f) for f in (*allowed[step.name], FLOAT)}
        for step in steps
    }
    rest = {name: roofline.operator(node, device.float_bits) for name, node in work.rest.items()}
    rest[""] = roofline.cost(device.call_overhead_us * 1e-6)
    sizes = {name: work.tensors[name].size for name in integer_tensors(steps)}
    border = {
        name: roofline.operator(Work("QuantizeLinear", size, size), (device.float_bits + 8) / 2)
        for name, size in sizes.items()
    }
    return Costs("model", by_step, rest, border, border)


@dataclass(frozen=True)
class _Roofline:
    target: Target
    device: Modelled

    def step(self, step: Step, work: Work, format_: Format) -> Cost:
        device = self.device
        bits = format_.activation_bits if format_.activation_bits < FLOAT_BITS else device.float_bits
        if not step.layer:
            return self.operator(work, bits)
        kernel = self.target.kernel(step.layer.kind, format_)
        stay_packed = format_.has_own_kernel or self.target.graph.weights == "native" or work.op == "embedding"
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

    def operator(self, work: Work, bits: float) -> Cost:
        """An operator without weights. One that the runtime fuses into its neighbour only adds its second operand."""
        if work.op in self.device.fused_ops or not work.writes:
            return self._moved(0.0, 0.0, max(work.reads - work.writes, 0) * bits / 8, 0.0)
        return self._kernel(
            work, self.device.float_tops, self.device.energy.float_mac_pj if self.device.energy else 0, bits, 0
        )

    def cost(self, seconds: float, picojoules: float = 0.0) -> Cost:
        energy = self.device.energy
        return {"latency_ms": seconds * 1e3} | (
            {"energy_mj": picojoules * 1e-9 + seconds * energy.idle_watts * 1e3} if energy else {}
        )

    def _kernel(self, work: Work, tops: float, mac_pj: float, bits: float, weight_bits: float) -> Cost:
        device = self.device
        if work.op == "depthwise" and device.depthwise_utilisation:
            operations = 2 * work.macs / device.depthwise_utilisation
        else:
            shape = work.rows, work.columns, work.positions
            rows, columns, positions = (math.ceil(size / tile) for size, tile in zip(shape, device.tile, strict=True))
            waves = math.ceil(rows * positions / device.units)
            operations = 2 * waves * device.units * columns * math.prod(device.tile) / device.utilisation
        activations, weights = (work.reads + work.writes) * bits / 8, work.weights * weight_bits / 8
        return self._moved(
            operations / (tops * 1e12), work.macs * mac_pj, activations, weights, device.kernel_overhead_us
        )

    def _moved(
        self, seconds: float, picojoules: float, activations: float, weights: float, overhead_us: float = 0
    ) -> Cost:
        """Weights stream from memory. Activations stay on the chip as far as they fit."""
        device, energy = self.device, self.device.energy
        off_chip = weights + max(activations - device.on_chip_mb * 1e6, 0)
        moving = max(off_chip / device.memory_gbps, activations / (device.on_chip_gbps or math.inf)) / 1e9
        seconds = max(seconds, moving) if device.overlap else seconds + moving
        if energy:
            picojoules += off_chip * energy.memory_pj_per_byte + (weights + activations) * energy.on_chip_pj_per_byte
        return self.cost(seconds + overhead_us * 1e-6, picojoules)
