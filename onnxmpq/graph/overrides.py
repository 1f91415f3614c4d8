"""Initializers that are listed as inputs too, so that a caller may override them.

They stay inputs, and nothing is built on their values. But some exporters list every weight, and such a model could
not be quantized at all. So where most of the parameters are listed, those become constants, and only the others stay.
"""

from collections.abc import Collection

from onnx import NodeProto, numpy_helper

from onnxmpq.graph.builder import Builder
from onnxmpq.graph.model import Model, copied, op, reads, rewired, walk

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "RNN"}
_TAKE_SETTINGS = {"Clip", "Expand", "Pad", "PRelu", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Unsqueeze"}


def with_overrides(model: Model) -> tuple[Model, list[str]]:
    """For a model whose inputs still name some of its weights. Also returns those that stop being inputs."""
    if not (listed := [name for name in model.inputs if name in model.weights]):
        return model, []
    parameters = _parameters(model)
    lists_all = 2 * _size(model, parameters.intersection(listed)) > _size(model, parameters)
    frozen = parameters.intersection(listed) if lists_all else set()
    kept = [name for name in listed if name not in frozen]

    shell = copied(model.shell)
    del shell.graph.input[:]
    shell.graph.input.extend(value for value in model.shell.graph.input if value.name not in frozen)
    shell.graph.initializer.extend(numpy_helper.from_array(model.weights[name], name) for name in kept)
    # Nodes read each through an Identity, whose output is a tensor like any other: computed, traced and calibrated.
    graph = Builder(model)
    copies = {name: graph.op("Identity", name) for name in kept if model.readers[name]}
    nodes = [*graph.nodes, *(_reading(copies, node) for node in model.nodes)]
    weights = {name: array for name, array in model.weights.items() if name not in kept}
    return Model(shell, nodes, weights), [name for name in listed if name in frozen]


def _parameters(model: Model) -> set[str]:
    """The weights behind the layers, their biases and normalisations, and the shapes and bounds between them."""
    behind = {name: {name} for name in model.weights}  # each constant, and the weights that it is computed from
    from_layers: set[str] = set()
    found: set[str] = set()
    for node in walk(model.nodes):
        constants = [behind[name] for name in reads(node) if name in behind]
        sources = set[str]().union(*constants)
        if len(constants) == len(reads(node)):
            behind |= dict.fromkeys(node.output, sources)
            continue
        is_layer = op(node) in _LAYERS or node.op_type.endswith("Normalization")
        adjusts = op(node) in ("Add", "Mul") and not from_layers.isdisjoint(node.input)
        by_channel = adjusts and any(model.weights[name].size > 1 for name in sources)
        if is_layer or by_channel:
            from_layers.update(node.output)
        if is_layer or by_channel or op(node) in _TAKE_SETTINGS or op(node).startswith("Reduce"):
            found |= sources
    return found


def _size(model: Model, names: Collection[str]) -> int:
    return sum(model.weights[name].size for name in names)


def _reading(copies: dict[str, str], node: NodeProto) -> NodeProto:
    if copies.keys().isdisjoint(reads(node)):
        return node
    node = rewired(node)
    for inner in walk([node]):
        inner.input[:] = [copies.get(name, name) for name in inner.input]
    return node
