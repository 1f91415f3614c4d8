"""Bring the many ways to export a layer into one. Every pass leaves the function unchanged."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from onnxmpq.formats import Array
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.model import SMALL_TENSOR, Model, attributes, op, optional_input, reads, rewired
from onnxmpq.graph.opset import at_least
from onnxmpq.graph.surgery import pruned
from onnxmpq.memory import spilled
from onnxmpq.ops import find_layers

PER_CHANNEL_OPSET = 13

# Deterministic operators that exporters leave between a weight and its layer. DequantizeLinear is not one of them:
# what is already quantized stays so.
_FOLDABLE = {
    *("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split"),
    *("Slice", "Gather", "Shape", "Expand", "ConstantOfShape", "Equal", "Where", "Neg", "Abs", "Add", "Sub", "Mul"),
    *("Div", "Pow", "Sqrt", "Exp", "Reciprocal", "ReduceL2", "ReduceSum", "ReduceMean", "MatMul", "Constant"),
}


def normalise(model: Model, spared: Mapping[str, Collection[str]] | None = None) -> Model:
    """`spared` holds, by the name of a pass, the nodes that it must leave as they are."""
    model = converted(model)
    for pass_ in PASSES:
        model = sparing(pass_, model, (spared or {}).get(pass_.__name__, ()))
    return model


def converted(model: Model) -> Model:
    """What the passes start from."""
    return at_least(pruned(model), PER_CHANNEL_OPSET)


def sparing(pass_: Callable[[Model], Model], model: Model, names: Collection[str]) -> Model:
    """The result of a pass that takes the nodes of these names for operators which it does not know."""
    if not (own := {node.name: node for node in model.nodes if node.name in names}):
        return pass_(model)
    disguised = {name: rewired(node) for name, node in own.items()}
    for node in disguised.values():
        node.domain = "spared"
    result = pass_(replace(model, nodes=[disguised.get(node.name, node) for node in model.nodes]))
    return replace(result, nodes=[own.get(node.name, node) for node in result.nodes])


def fold_constants(model: Model) -> Model:
    """Ensures that whatever is computed from weights alone is a weight, unless storing it would grow the file."""
    weights, nodes = dict(model.weights), []
    for node in model.nodes:
        inputs = reads(node)
        constant = op(node) in _FOLDABLE and all(name in weights for name in inputs)
        if constant and (results := _evaluate(node, {name: weights[name] for name in inputs}, model.opset)):
            room = max(sum(weights[name].size for name in inputs), SMALL_TENSOR)
            if op(node) in ("MatMul", "Constant") or sum(result.size for result in results) <= room:
                weights |= zip(node.output, map(spilled, results), strict=True)
                continue
        nodes.append(node)
    return model.rebuilt(nodes, weights)


def _evaluate(node: NodeProto, inputs: dict[str, Array], opset: int) -> list[Array]:
    """Nothing if onnx cannot compute it. The runtime then will."""
    if op(node) == "Identity":
        return list(inputs.values())
    from onnx.reference import ReferenceEvaluator  # slow to import, and many models never need it

    ends = [[ValueInfoProto(name=name) for name in names] for names in (inputs, node.output)]
    try:
        evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", ends[0], ends[1]), opsets={"": opset})
        return [np.asarray(result) for result in evaluator.run(None, inputs)]
    except (RuntimeError, TypeError, ValueError, IndexError):
        return []


def plain_gemms(model: Model) -> Model:
    """Ensures that a Gemm with a constant B is x·B + C, with no attributes and with C a vector or absent."""
    new = Builder(model)
    for node in model.nodes:
        if op(node) != "Gemm" or node.input[1] not in model.weights:
            new.nodes.append(node)
            continue
        new.scope, given = node.name, attributes(node)
        x = new.op("Transpose", node.input[0]) if given.get("transA") else node.input[0]
        weight = model.weights[node.input[1]].T if given.get("transB") else model.weights[node.input[1]]
        if (alpha := given.get("alpha", 1)) != 1:
            weight = weight * weight.dtype.type(alpha)
        operands, c = [x, new.constant(weight, "weight")], optional_input(node, 2)
        beta = weight.dtype.type(given.get("beta", 1))
        if c in model.weights and np.atleast_2d(model.weights[c]).shape[0] == 1:
            operands.append(new.constant(np.broadcast_to(model.weights[c].ravel(), weight.shape[1]) * beta, "bias"))
        elif c:
            new.op("Add", new.op("Gemm", *operands, name=node.name), new.op("Mul", c, beta), output=node.output[0])
            continue
        new.op("Gemm", *operands, name=node.name, output=node.output[0])
    return new.finish()


def fold_channel_affines(model: Model) -> Model:
    """Ensures that no BatchNormalization, nor a constant per-channel Mul or Add, follows a Conv or Gemm alone."""
    new, absorbed = Builder(model), set()
    for node in model.nodes:
        if node.name in absorbed:
            continue
        constant = all(name in model.weights for name in node.input[1:] if name)
        ungrouped_transpose = op(node) == "ConvTranspose" and attributes(node).get("group", 1) == 1
        if constant and (op(node) in ("Conv", "Gemm") or ungrouped_transpose):
            new.scope, weight, axis = node.name, model.weights[node.input[1]], int(op(node) != "Conv")
            gain, output = np.ones(weight.shape[axis]), node.output[0]
            bias = model.weights.get(optional_input(node, 2), 0 * gain)
            while (after := model.sole_reader(output)) and (affine := _affine(model, after, weight.ndim, len(gain))):
                gain, bias, output = gain * affine[0], bias * affine[0] + affine[1], after.output[0]
                absorbed.add(after.name)
            if output != node.output[0]:
                scaled = np.moveaxis(np.moveaxis(weight, axis, -1) * gain, -1, axis).astype(weight.dtype)
                folded = new.constant(scaled, "weight"), new.constant(bias.astype(weight.dtype), "bias")
                node = rewired(node, [node.input[0], *folded], [output])
        new.nodes.append(node)
    return new.finish()


def _affine(model: Model, node: NodeProto, rank: int, channels: int) -> tuple[Array, Array] | None:
    """(a, b) if `node` is a·x + b along axis 1."""
    constants = [model.weights[name] for name in node.input if name in model.weights]
    if op(node) == "BatchNormalization" and len(constants) == 4 and len(node.output) == 1:
        gamma, beta, mean, variance = (value.astype(np.float64) for value in constants)
        gain = gamma / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        return gain, beta - mean * gain
    if op(node) in ("Mul", "Add") and len(constants) == 1:
        shape = (1,) * (rank - constants[0].ndim) + constants[0].shape
        if shape in ((1,) * rank, (1, channels) + (1,) * (rank - 2)):
            value = constants[0].ravel()
            return (value, np.zeros(1)) if op(node) == "Mul" else (np.ones(1), value)
    return None


def spatial_means_as_pools(model: Model) -> Model:
    """Ensures that a mean over an image's height and width is a GlobalAveragePool, which has an integer kernel."""
    images, new = set(), Builder(model)
    for node in model.nodes:
        convolves = op(node) == "Conv" and node.input[1] in model.weights and model.weights[node.input[1]].ndim == 4
        keeps_rank = op(node) in ("Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "LeakyRelu", "Add", "Mul")
        on_images = keeps_rank and all(x in images or np.ndim(model.weights.get(x, [0])) == 0 for x in reads(node))
        if convolves or on_images:
            images.add(node.output[0])
        if op(node) == "ReduceMean" and node.input[0] in images:
            given = attributes(node)
            axes = given.get("axes", model.weights.get(optional_input(node, 1), []))
            if sorted(axis % 4 for axis in axes) == [2, 3]:
                new.scope = node.name
                if given.get("keepdims", 1):
                    new.op("GlobalAveragePool", node.input[0], name=node.name, output=node.output[0])
                else:
                    new.op("Flatten", new.op("GlobalAveragePool", node.input[0], name=node.name), output=node.output[0])
                continue
        new.nodes.append(node)
    return new.finish()


def isolate_dense_inputs(model: Model) -> Model:
    """Ensures that a tensor which dense layers read is read by nothing else.

    A residual branch keeps its float copy, so it must not be charged for the layers' rounding of theirs.
    """
    dense = defaultdict(set)
    for layer in find_layers(model):
        if layer.is_dense:
            dense[layer.input].add(layer.name)
    new, copies = Builder(model), {}
    for node in model.nodes:
        x = optional_input(node, 0)
        if node.name in dense.get(x, ()) and (len(model.readers[x]) > len(dense[x]) or x in model.outputs):
            if x not in copies:
                new.scope = node.name
                copies[x] = new.op("Identity", x)
            node = rewired(node, [copies[x], *node.input[1:]])
        new.nodes.append(node)
    return new.finish()


PASSES = fold_constants, plain_gemms, fold_channel_affines, spatial_means_as_pools, isolate_dense_inputs
