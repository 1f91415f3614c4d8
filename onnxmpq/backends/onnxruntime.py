"""onnxruntime, and the places where its optimiser would run a step on another kernel than its format means."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import NodeProto

from onnxmpq import scratch
from onnxmpq.backends.timed import Timed
from onnxmpq.formats import Format
from onnxmpq.graph.builder import ints, is_built
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, op, rewired
from onnxmpq.quant.emit import SEEN_THROUGH, Emitter, LayerWriter
from onnxmpq.runtime.profiles import STEADY, KernelTime, Profiler, uninterrupted
from onnxmpq.runtime.session import Session
from onnxmpq.runtime.timing import Runner


class _Emitter(Emitter):
    bias_adder = "Sum"  # with an Add, it would make a float Gemm of the two

    @staticmethod
    def notes(formats: Mapping[Layer, Format]) -> Iterator[str]:
        if any(f.weight_bits < 8 and not f.block for f in formats.values()):
            yield "Weights below 8 bits are unpacked as the model loads: the file is smaller, but memory is int8's."
        if any(f.coded for f in formats.values()):
            yield "Coded weights (w~) take longer and more memory to load; --bits 2,3,4,5,6,7,8 gives fixed widths."
        if any(not (f.has_own_kernel or f.is_float or layer.looks_up) for layer, f in formats.items()):
            yield "Layers with 32-bit activations, other than embeddings, hold their weights as float in memory."

    def layer(self, rule: LayerWriter, layer: Layer, output: str) -> None:
        if self._spoilt_by_readers(layer, self.allocation[layer.name]):
            rule.emit(self, layer, product := self.graph.fresh("product"))
            self.copy(product, output)
        else:
            rule.emit(self, layer, output)

    def operator(self, node: NodeProto, outputs: list[str]) -> None:
        if self._slows(node):
            x = self.copy(node.input[0]) if self.follows_pair(node.input[0]) else node.input[0]
            self.graph.nodes.append(rewired(node, [x], [pooled := self.graph.fresh("pooled"), *outputs[1:]]))
            self.copy(pooled, outputs[0])
        elif op(node) == "Shape":  # or all the values would be converted, just to be counted
            super().operator(rewired(node, [self.integers.get(x, x) for x in node.input]), outputs)
        else:
            super().operator(node, outputs)

    def input_for_blocks(self, layer: Layer) -> str:
        """Fenced off where what comes before would cost the weights their kernel, and convert them at every call."""
        node = self.model.producer.get(layer.input)
        while node and op(node) == "Identity":
            node = self.model.producer.get(node.input[0])
        spoilt = self.follows_pair(layer.input) or (node and (op(node) == "Transpose" or self._scales(node)))
        return self.copy(layer.input) if spoilt else layer.input

    def float_operands(self, layer: Layer, x: str, weight: str) -> tuple[str, str]:
        """The weights take in the vector that rescaling multiplies x by. A Mul of the model's own may broadcast x."""
        node = self.model.producer.get(x)
        rescaled = layer.is_dense and node and op(node) == "Mul" and is_built(node)
        if node and rescaled and np.shape(self.model.weights.get(node.input[1], 0)) == layer.array.shape[:1]:
            x, gain = node.input
            weight = self.graph.op("Mul", weight, self.graph.op("Reshape", gain, ints(-1, 1)))
        return super().float_operands(layer, x, weight)

    def _slows(self, node: NodeProto) -> bool:
        """Whether it would get the channels-first integer kernel, which is ten times slower than the float one.

        Rounding keeps the order of values, so a pool gives the same on either side of a pair.
        """
        if op(node) != "MaxPool":
            return False
        x = node.input[0]
        return (self.follows_pair(x) or self.precedes_pair(node.output[0])) and x not in self._channels_last

    @cached_property
    def _channels_last(self) -> set[str]:
        """What integer convolutions write, and what is computed on integers from that alone."""
        found: set[str] = set()
        for node in self.model.nodes:
            inputs = node.input[:1] if op(node) in SEEN_THROUGH else node.input
            keeps = op(node) in SEEN_THROUGH or node.output[0] in self.integer_steps
            if keeps and (op(node) == "Conv" or found.issuperset(inputs)):
                found.add(node.output[0])
        return found

    def _spoilt_by_readers(self, layer: Layer, format_: Format) -> bool:
        """Whether a dense layer would miss its kernel for what comes after.

        A float fusion may take a MatMul first. And a clamp or a pair either joins the kernel, or rules it out.
        """
        is_matmul = layer.op == "MatMul" or bool(format_.block)
        if not layer.is_dense or not (format_.is_static or format_.block):
            return False
        if layer.output in self.written or (is_matmul and layer.bias):  # a pair or a Sum stands between already
            return False
        readers = self._readers(layer.output)
        if len(readers) == 1 and isinstance(after := readers[0], NodeProto):
            if op(after) == "Relu":
                return bool(format_.block) or self._readers(after.output[0]) != ["pair"]
            if op(after) == "Clip" or (is_matmul and (op(after) == "Add" or self._scales(after))):
                return True
        if format_.block:
            return "pair" in readers or self.precedes_pair(layer.output)
        return "pair" in readers and len(readers) > 1

    def _readers(self, tensor: str) -> list[NodeProto | str]:
        """Once Identity nodes are dropped: each a node, a "pair" or the graph's "output"."""
        found: list[NodeProto | str] = ["output"] if tensor in self.model.outputs else []
        found += ["pair"] * (tensor in self.paired)
        for node in self.model.readers[tensor]:
            if node.output[0] not in self.integer_steps:
                found += self._readers(node.output[0]) if op(node) == "Identity" else [node]
        return found

    def _scales(self, node: NodeProto) -> bool:
        return op(node) in ("Mul", "Div") and any(np.size(self.model.weights.get(x, ())) == 1 for x in node.input)


class OnnxRuntime(Timed):
    dialect = _Emitter
    shows_conversions = True

    def load(self, path: Path) -> Runner:
        return Session(path, provider=self.settings.provider, threads=self.settings.threads)

    def profiler(self, model: Model) -> Profiler:
        return _ProfiledSession(model, self.settings.provider, self.settings.threads)


class _ProfiledSession(Session):
    def __init__(self, model: Model, provider: str, threads: int) -> None:
        self._profiles = scratch.Folder()
        prefix = self._profiles.path / "profile"
        super().__init__(model, provider=provider, threads=threads, profile_to=prefix, borrow=False)

    def kernels(self) -> list[KernelTime]:
        with self._profiles:
            events = json.loads(Path(self.native.end_profiling()).read_bytes(), strict=False)
        times = defaultdict(list)
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                times[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"] / 1e3)
        return [KernelTime(name, op, float(np.quantile(uninterrupted(x), STEADY))) for (name, op), x in times.items()]
