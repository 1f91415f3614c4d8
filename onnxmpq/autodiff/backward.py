"""Build the backward graph of a model from the table of rules."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from onnxmpq.autodiff import elementwise, linear, movement, reductions
from onnxmpq.autodiff.tape import Tape
from onnxmpq.errors import Declined
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.model import Model, Seen, copied, op, reads
from onnxmpq.graph.surgery import cut, downstream

RULES = {**elementwise.RULES, **movement.RULES, **reductions.RULES, **linear.RULES}
BACKWARD_OPSET = 16  # ScatterElements that adds
_FIRST_INPUT_ONLY = {"CastLike", "Resize", "Dropout"}  # their other inputs are settings, even when float


@dataclass(frozen=True, eq=False)
class Backward:
    """A graph that takes forward values, under their own names, and the outputs' gradients."""

    model: Model
    seeds: Mapping[str, str]  # model output → the input that takes its gradient
    grads: Mapping[str, str]  # tensor → the output that gives its gradient
    obstacles: Mapping[str, str]  # tensor → why it has no gradient
    sized: bool  # it serves only inputs of the traced sizes


def backward(
    model: Model, seen: Mapping[str, Seen], outputs: Collection[str], wanted: Collection[str], training: bool = False
) -> Backward:
    """The gradients of `wanted`. A tensor with any path to `outputs` through an operator with no rule gets none.

    `model` has `BACKWARD_OPSET` or later. In `training`, the gradient passes straight through Round.
    """
    rules = RULES | {"Round": RULES["Identity"]} if training else RULES

    def is_float32(name: str) -> bool:
        return name in seen and seen[name].dtype == np.float32

    graph = Builder(model)
    active = _varying(model, seen, wanted)
    seeds = {name: graph.fresh("seed") for name in outputs if name in active}
    terms: dict[str, list[str]] = defaultdict(list, {name: [seed] for name, seed in seeds.items()})
    obstacles = {name: f"the output {name!r} is not a float32 tensor" for name in seeds if not is_float32(name)}
    sized = False

    def gradient(name: str) -> str | None:
        if len(terms[name]) > 1:
            terms[name] = [graph.op("Sum", *terms[name])]
        return next(iter(terms[name]), None)

    for node in reversed(model.nodes):
        inputs = [x for x in (node.input[:1] if op(node) in _FIRST_INPUT_ONLY else reads(node)) if x in active]
        obstacle = next((obstacles[name] for name in node.output if name in obstacles), None)
        grads = [gradient(name) for name in node.output]
        if inputs and any(grads) and not obstacle:
            graph.scope, tape = node.name, Tape(graph, seen, node, grads)
            try:
                if op(node) not in rules:
                    raise Declined("the operator has no gradient rule")
                if not all(map(is_float32, inputs)):
                    raise Declined("it does not compute in float32")
                for index, name in enumerate(node.input):
                    if name in inputs:
                        terms[name].append(rules[op(node)](tape, index))
            except Declined as why:
                obstacle = f"{op(node)} {node.name!r}: {why}"
            sized |= tape.sized
        if obstacle:
            obstacles |= dict.fromkeys(inputs, obstacle)

    found = {name: g for name in wanted if name not in obstacles and (g := gradient(name))}
    obstacles = {name: obstacles.get(name, "no gradient reaches it") for name in wanted if name not in found}
    shell = copied(model.shell)
    del shell.graph.input[:]
    given = {name: seen[name].dtype for name in (*model.inputs, *model.producer) if name in seen}
    given |= dict.fromkeys(seeds.values(), np.dtype(np.float32))
    whole = cut(Model(shell, graph.nodes, {**model.weights, **graph.weights}), found.values(), given)
    return Backward(whole, seeds, found, obstacles, sized)


def _varying(model: Model, seen: Mapping[str, Seen], sources: Collection[str]) -> set[str]:
    """The tensors that change smoothly with `sources`: no integers, and nothing that only their shapes decide."""

    def is_smooth(name: str) -> bool:
        return name not in seen or seen[name].dtype.kind == "f"

    smooth = [node for node in model.nodes if any(map(is_smooth, node.output))]
    return set(filter(is_smooth, downstream(Model(model.shell, smooth, model.weights), sources)))
