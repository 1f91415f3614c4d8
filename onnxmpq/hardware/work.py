"""How much an operator computes and moves, whatever the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from onnxmpq.graph.model import Model, Seen, op, reads
from onnxmpq.graph.steps import Step

_VIEWS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Dropout"}  # these move no data


@dataclass(frozen=True)
class Work:
    op: str  # a layer's kind, or else the operator
    reads: int  # activation values
    writes: int
    weights: int = 0
    rows: int = 0  # as a matrix product: [rows × columns] · [columns × positions]
    columns: int = 0
    positions: int = 0

    @property
    def macs(self) -> int:
        return self.rows * self.columns * self.positions


@dataclass(frozen=True)
class Workload:
    steps: Mapping[str, Work]
    rest: Mapping[str, Work]  # by node: all else that touches float activations
    tensors: Mapping[str, Seen]


def other_work(model: Model, steps: Sequence[Step], seen: Mapping[str, Seen]) -> dict[str, Work]:
    covered = {name for step in steps for name in step.tensors}
    rest = [node for node in model.nodes if node.output[0] not in covered and _is_float(seen, node.output[0])]
    return {node.name: node_work(model, node, seen) for node in rest if op(node) not in _VIEWS}


def live_bytes(model: Model, seen: Mapping[str, Seen]) -> int:
    """The most that activations take at once, if each is freed after its last reader."""
    last = {name: index for index, node in enumerate(model.nodes) for name in reads(node)}
    born = {name: index for index, node in enumerate(model.nodes) for name in node.output}
    born |= dict.fromkeys(model.inputs, 0)
    changes = np.zeros(len(model.nodes) + 2)
    for name in born.keys() & seen.keys():
        end = len(model.nodes) if name in model.outputs else last.get(name, born[name])
        changes[[born[name], end + 1]] += np.array([1, -1]) * seen[name].size * seen[name].dtype.itemsize
    return int(changes.cumsum().max())


def _is_float(seen: Mapping[str, Seen], name: str) -> bool:
    return name in seen and seen[name].dtype.kind == "f"


def node_work(model: Model, node: NodeProto, seen: Mapping[str, Seen]) -> Work:
    if op(node) in _VIEWS:
        return Work(op(node), 0, 0)
    read = sum(seen[name].size for name in reads(node) if _is_float(seen, name) and name not in model.weights)
    written = sum(seen[name].size for name in node.output if name in seen)
    if op(node) == "MatMul" and written:
        rows = math.prod(seen[node.output[0]].shape[-1:])
        return Work("MatMul", read, written, 0, rows, seen[node.input[0]].shape[-1], written // rows)
    return Work(op(node), min(read, written) if op(node) in ("Gather", "Slice") else read, written)
