"""Tell from a graph's structure what its outputs mean."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import NodeProto

from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen, attributes, op

_RESHAPES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "GlobalAveragePool", "ai.onnx.ml.ZipMap"}
_POOLS = {"Div", "LpNormalization", "ReduceMean", "ReduceSum", "Gather", "LayerNormalization"}
_MOVES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize", "Slice", "Not"}
_ROUNDINGS = {"Round", "Floor", "Ceil", "QuantizeLinear"}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_LOOKUPS = {"Gather", "ai.onnx.ml.ArrayFeatureExtractor"}


class Making(NamedTuple):
    """How whole numbers are made from a float tensor."""

    source: str
    is_rounded: bool  # and not chosen or compared
    class_axis: int | None = None  # along which an ArgMax chooses


def origin(model: Model, tensor: str) -> str:
    """The tensor that `tensor` is a reshaped or pooled form of."""
    while op(node := model.producer.get(tensor)) in _RESHAPES and node:
        tensor = node.input[0]
    return tensor


def graph_clues(model: Model, layers: list[Layer], output: str, shape: tuple[int, ...]) -> set[str]:
    """To the task that a float output of this shape serves."""
    source = origin(model, output)
    maker = op(model.producer.get(source))
    tables = [layer.rows for layer in layers if layer.looks_up and layer.rows > layer.array.shape[1]]
    clues = {
        "rows": len(shape) == 2 and shape[-1] >= 2,
        "one value": shape[1:] in ((), (1,)),
        "tokens": len(shape) == 3 and shape[-1] in tables,
        "pooled": "embed" in output.lower() or (maker in _POOLS and shape[-1:] >= (64,)),
        "layer": any(layer.output == source for layer in layers),
        "convolved": any(op(x) in ("Conv", "ConvTranspose") for x in _makers(model, output, {"Resize", "Identity"})),
        "sigmoid": maker == "Sigmoid",
        "sorted": any(op(node) in ("TopK", "NonMaxSuppression") for node in model.nodes),
        "named boxes": any("box" in name.lower() for name in model.outputs) and len(model.outputs) > 1,
    }
    return {clue for clue, holds in clues.items() if holds}


def making_of(model: Model, seen: Mapping[str, Seen], output: str) -> Making | None:
    """None for an output that is not rounded, compared or chosen from a float tensor."""

    def is_float(name: str) -> bool:
        return name in seen and seen[name].dtype.kind == "f"

    found = None
    for node in _makers(model, output, _MOVES | _ROUNDINGS | _LOOKUPS | {"Clip"}):
        source = next((name for name in node.input if name not in model.weights), "")
        if not is_float(source):
            continue
        if op(node) == "ArgMax":
            return Making(source, False, attributes(node).get("axis", 0))
        if op(node) in {*_COMPARISONS, "ArgMin"} or (op(node) == "TopK" and not found and not is_float(output)):
            return Making(source, False)
        if not is_float(output) and (op(node) in _ROUNDINGS or not is_float(node.output[0])):
            found = Making(source, True)
    return found


def _makers(model: Model, tensor: str, through: set[str]) -> Iterator[NodeProto]:
    """The node that makes `tensor`, then the one ahead of that, and so on while they are of these kinds."""
    while node := model.producer.get(tensor):
        yield node
        if op(node) not in through:
            return
        tensor = next((name for name in node.input if name not in model.weights), "")
