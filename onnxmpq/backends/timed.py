"""Measure each step's latency in each format with the runtime's profiler.

The whole model is profiled in float and on integers, so that fusions and cold caches count as they will when it is
deployed. The forms that only dense layers take, and the borders between float and integers, are profiled alone.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto, helper

from onnxmpq.backends.base import Backend
from onnxmpq.costs.costs import AllowedFormats, Costs
from onnxmpq.formats import FLOAT, INT8, Feed, Format, Grid
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen, op
from onnxmpq.graph.steps import MOVERS, Step, find_steps, integer_tensors
from onnxmpq.hardware.schema import Measured
from onnxmpq.hardware.work import Workload
from onnxmpq.ops import RULES, find_layers
from onnxmpq.progress import track
from onnxmpq.quant.encoding import Encoding, Range
from onnxmpq.runtime.profiles import STEADY, KernelTime, Profiler, profile
from onnxmpq.runtime.timing import take_turns

Times = dict[str, float]  # milliseconds, by step or node
Borders = list[list[list[KernelTime]]]  # on a small image and a large one: the kernels into integers, and out
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_BORDER_SIDES = (4, 48)  # of the images on which a border's overhead and rate are measured
_BORDER_CHANNELS = 64
_BRIEF_SECONDS, _WHOLE_SECONDS = 0.03, 0.35
MAX_TIMED_ROWS = 4096  # a wider layer's speed-up is the same


class Timed(Backend):
    """A runtime that is at hand. A subclass gives `load` and `profiler`."""

    settings: Measured
    is_timed = True
    shows_conversions = False  # as kernels of their own in a profile

    @property
    def timed_with(self) -> str:
        how = self.settings.provider if "provider" in self.target.timing_options else self.settings.engine
        return f"{how} on {self.settings.threads} thread(s)"

    def profiler(self, model: Model) -> Profiler:
        raise NotImplementedError

    def costs(self, model: Model, steps: Sequence[Step], allowed: AllowedFormats, work: Workload, feed: Feed) -> Costs:
        runs_as = self.target.runs_as
        kernels = {runs_as(f) for formats in allowed.values() for f in formats} - {FLOAT}
        able = {k: [step for step in steps if k in map(runs_as, allowed[step.name])] for k in sorted(kernels)}
        alone = [kernel for kernel in able if kernel.dynamic or kernel.block]
        whole = [kernel for kernel in able if kernel not in alone]
        variants = [model, *(self._variant(model, steps, able[kernel], kernel) for kernel in whole)]
        floats, *profiles = self._profile_on_the_clock(variants, feed)

        times = {FLOAT: _with_unnamed_shared_out(_by_owner(floats, model, steps), work)}
        borders = self._borders() if INT8 in kernels and self.shows_conversions else []
        for kernel, found in zip(whole, profiles, strict=True):
            own = _by_owner([k for k in found if not (borders and k.op in _CONVERSIONS)], model, steps)
            # Other kernels fuse differently with their neighbours; share out what that changes, by size.
            sizes = {step.name: work.steps[step.name].writes + 1 for step in able[kernel]}
            change = sum(own[name] - times[FLOAT][name] for name in own if name not in sizes) / sum(sizes.values())
            times[kernel] = {name: max(own[name] + change * size, 0) for name, size in sizes.items()}
        for kernel in alone:
            ratios = self._dense_ratios([step.layer for step in able[kernel] if step.layer], kernel, work.tensors)
            times[kernel] = {name: ratio * times[FLOAT][name] for name, ratio in ratios.items()}

        tensors = {name: work.tensors[name] for name in integer_tensors(steps)}
        ways = ({x: {"latency_ms": _border_ms(borders, way, seen)} for x, seen in tensors.items()} for way in (0, 1))
        by_step = {x: {f: {"latency_ms": times[runs_as(f)][x]} for f in (*allowed[x], FLOAT)} for x in allowed}
        rest = {name: {"latency_ms": ms} for name, ms in times[FLOAT].items() if name not in allowed}
        return Costs("measured", by_step, rest, *ways)

    def _variant(self, model: Model, steps: Sequence[Step], chosen: Sequence[Step], format_: Format) -> Model:
        """`model` with the chosen steps in `format_`. Time does not depend on the values, so any will do."""
        allocation = {step.name: FLOAT for step in steps} | {step.name: format_ for step in chosen}
        grid = Grid(format_.weight_bits, format_.block, floating=format_.floating)
        encodings = {step.layer.store: _ones(step.layer, grid) for step in chosen if step.layer}
        levels = self.target.levels(format_)
        ranges = {(x, levels): Range(0.0 if _is_rectified(model, x) else -0.5, 0.5) for x in integer_tensors(chosen)}
        return self.emitter(model, steps, self.target, allocation, encodings, ranges).run(RULES)

    def _profile_on_the_clock(self, models: Sequence[Model], feed: Feed) -> list[list[KernelTime]]:
        """Profiling slows small kernels, so they are scaled to add up to their model's time without it."""
        profilers = [self.profiler(model) for model in track(models, "Timing kernels", len(models))]
        profiles = profile(profilers, feed, _WHOLE_SECONDS)
        turns = take_turns(profilers, feed, _WHOLE_SECONDS)
        clock = np.median(turns / turns[:, :1], axis=0) * np.quantile(turns[:, 0], STEADY)
        paces = (clock / [max(sum(k.ms for k in kernels), 1e-9) for kernels in profiles]).tolist()
        return [[k._replace(ms=k.ms * pace) for k in kernels] for kernels, pace in zip(profiles, paces, strict=True)]

    def _dense_ratios(self, layers: Sequence[Layer], format_: Format, seen: Mapping[str, Seen]) -> dict[str, float]:
        """Each layer's time in `format_` over its time in float, from one layer of each shape."""
        names = {layer.name: "x".join(map(str, (*seen[layer.input].shape, layer.rows))) for layer in layers}
        examples = {names[layer.name]: layer for layer in layers}
        feed = {f"in{name}": np.ones(seen[layer.input].shape, np.float32) for name, layer in examples.items()}
        graph, outputs = _blank(feed), []
        for name, layer in examples.items():
            graph.scope, weight = name, layer.array[:, :MAX_TIMED_ROWS]
            product = graph.op("MatMul", f"in{name}", weight, name=name)
            outputs.append(graph.op("Add", product, np.ones(weight.shape[1], np.float32)))
        model, steps = self._finished(graph, outputs)
        profilers = [self.profiler(x) for x in (model, self._variant(model, steps, steps, format_))]
        floats, own = (_by_owner(kernels, model, steps) for kernels in profile(profilers, feed, _BRIEF_SECONDS))
        return {layer: (own[name] + 1e-3) / (floats[name] + 1e-3) for layer, name in names.items()}

    def _borders(self) -> Borders:
        """What runs between a float, an integer and a float convolution."""
        found = []
        for side in _BORDER_SIDES:
            feed = {"x": np.ones((1, _BORDER_CHANNELS, side, side), np.float32)}
            graph, x = _blank(feed), "x"
            for gain in 1, 2, 3:
                x = graph.op("Conv", x, np.full((_BORDER_CHANNELS, _BORDER_CHANNELS, 1, 1), gain, np.float32))
            model, steps = self._finished(graph, [x])
            (kernels,) = profile([self.profiler(self._variant(model, steps, steps[1:2], INT8))], feed, _BRIEF_SECONDS)
            convs = [index for index, kernel in enumerate(kernels) if "Conv" in kernel.op]
            if len(convs) != 3:  # this provider does not show its conversions
                return []
            found.append([kernels[convs[0] + 1 : convs[1]], kernels[convs[1] + 1 : convs[2]]])
        return found

    def _finished(self, graph: Builder, outputs: Sequence[str]) -> tuple[Model, list[Step]]:
        declared = (helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in outputs)
        graph.model.shell.graph.output.extend(declared)
        model = graph.finish()
        return model, find_steps(model, find_layers(model), self.target.graph.quantize, ())


def _border_ms(borders: Borders, way: int, tensor: Seen) -> float:
    """An overhead and a rate. An image also changes layout, as each kernel has its own."""
    if not borders:
        return 0
    image, sizes = len(tensor.shape) == 4, [_BORDER_CHANNELS * side**2 for side in _BORDER_SIDES]
    small, large = (sum(k.ms for k in both[way] if image or k.op in _CONVERSIONS) for both in borders)
    return small + max(large - small, 0) / (sizes[1] - sizes[0]) * tensor.size


def _by_owner(kernels: Sequence[KernelTime], model: Model, steps: Sequence[Step]) -> Times:
    """By step, by other node, and under "" the rest. A fused kernel's name starts with that of a node or tensor."""
    owners = {name: node.name for node in model.nodes for name in (node.name, *node.output)}
    for step in steps:
        for tensor in filter(model.producer.__contains__, step.tensors):
            owners[tensor] = owners[model.producer[tensor].name] = step.name
    layers = {step.name for step in steps if step.layer}
    times = dict.fromkeys(["", *owners.values(), *(step.name for step in steps)], 0.0)
    for kernel in kernels:
        name = kernel.name.removeprefix("fused ")
        stems = [name[: end.start()] for end in re.finditer("[_/]|$", name)]
        stem = next((stem for stem in reversed(stems) if stem and stem in owners), "")
        node = model.producer.get(stem)
        if "Conv" in kernel.op and node and owners[stem] not in layers:  # named after the activation that it took in
            stem = next((x for x in node.input if owners.get(x) in layers), stem)
        times[owners.get(stem, "")] += kernel.ms
    return times


def _with_unnamed_shared_out(times: Times, work: Workload) -> Times:
    """A provider that compiles the whole graph reports one kernel. Its time then goes to the layers by their MACs."""
    macs = sum(step.macs for step in work.steps.values())
    if times[""] < 0.8 * sum(times.values()) or not macs:
        return times
    return times | {"": 0.0} | {name: times[name] + times[""] * step.macs / macs for name, step in work.steps.items()}


def _is_rectified(model: Model, tensor: str) -> bool:
    node = model.producer.get(tensor)
    return op(node) in ("Relu", "Clip") or bool(node and op(node) in MOVERS and _is_rectified(model, node.input[0]))


def _ones(layer: Layer, grid: Grid) -> Encoding:
    rows, columns = layer.rows, layer.columns
    codes = np.broadcast_to(grid.snap(np.ones(1, np.float32)), (rows, columns))
    return Encoding(grid, codes, np.full((rows, columns // (grid.block or columns)), 1 / columns, np.float32))


def _blank(feed: Feed) -> Builder:
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feed.items()]
    shell = helper.make_model(helper.make_graph([], "bench", inputs, []), opset_imports=[helper.make_opsetid("", 17)])
    shell.ir_version = 8
    return Builder(Model(shell, [], {}))
