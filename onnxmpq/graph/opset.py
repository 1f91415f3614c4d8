"""Move a model to a newer opset."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import NodeProto, helper, numpy_helper, version_converter

from onnxmpq.errors import InputError, first_line
from onnxmpq.graph.builder import Builder, ints
from onnxmpq.graph.model import Model, attributes, copied, op, rewired, subgraphs, walk

CONVERTED = "/converted"  # in the name of each node that the converter adds
RESIZE_MODES_OPSET, GROUP_NORM_OPSET = 11, 21


def at_least(model: Model, opset: int) -> Model:
    """The same function at `opset` or later. Node and tensor names that remain keep their meaning."""
    if model.opset < GROUP_NORM_OPSET:  # onnx has withdrawn the earlier operator, and no longer accepts it
        model = _rewritten(model, "GroupNormalization", _as_instance_norm)
    if model.opset >= opset:
        return model
    shell, nodes, weights = copied(model.shell), model.nodes, dict(model.weights)
    if model.opset:
        try:
            graph = version_converter.convert_version(model.skeleton(), opset).graph
        except (RuntimeError, version_converter.ConvertError) as error:
            raise InputError(
                f"The model cannot be converted from opset {model.opset} to {opset}: {first_line(error)}. "
                f"Export it again with opset {opset} or later."
            ) from error
        nodes, known = list(graph.node), {*weights, *model.optional_inputs}
        weights |= {t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name not in known}
        names = Builder(model)
        for node in walk(nodes):
            names.scope = node.output[0]
            node.name = node.name or names.fresh(CONVERTED.lstrip("/"))
    standard = next((entry for entry in shell.opset_import if not entry.domain), None) or shell.opset_import.add()
    standard.version = opset
    shell.ir_version = max(shell.ir_version, helper.find_min_ir_version_for([standard]))
    converted = _with_shared_constants(Model(shell, nodes, weights))
    if model.opset >= RESIZE_MODES_OPSET:
        return converted
    # Before opset 10 each Resize was an Upsample, which cannot shrink.
    return _rewritten(converted, "Resize", partial(_as_old_resize, may_shrink=model.opset == 10))


def _with_shared_constants(model: Model) -> Model:
    """The converter gives each node its own axes. In a subgraph, that keeps onnxruntime from merging equal nodes."""
    graph = Builder(model)
    for node in walk(model.nodes):
        for body in subgraphs(node):
            added = [x for x in body.node if op(x) == "Constant" and CONVERTED in x.name]
            shared = {x.output[0]: graph.constant(numpy_helper.to_array(attributes(x)["value"])) for x in added}
            for inner in added:
                body.node.remove(inner)
            for inner in body.node:
                inner.input[:] = [shared.get(name, name) for name in inner.input]
    return model.rebuilt(model.nodes, graph.weights) if graph.weights else model


def _rewritten(model: Model, kind: str, write: Callable[[Builder, NodeProto], None]) -> Model:
    """With what `write` adds in place of each node of this kind, in subgraphs too."""
    if not any(op(node) == kind for node in walk(model.nodes)):
        return model
    graph = Builder(model)

    def rewrite(node: NodeProto) -> list[NodeProto]:
        if op(node) == kind:
            graph.scope, graph.nodes = node.name, []
            write(graph, node)
            return graph.nodes
        for body in subgraphs(node := rewired(node)):
            inner = [new for old in body.node for new in rewrite(old)]
            del body.node[:]
            body.node.extend(inner)
        return [node]

    graph.nodes = [new for old in model.nodes for new in rewrite(old)]
    return graph.finish()


def _as_instance_norm(graph: Builder, node: NodeProto) -> None:
    """The first GroupNormalization has a scale and a bias for each group, and the later one for each channel."""
    given, (x, scale, bias) = attributes(node), node.input
    groups = graph.op("Reshape", x, ints(0, given["num_groups"], -1))
    normal = graph.op("InstanceNormalization", groups, scale, bias, name=node.name, epsilon=given.get("epsilon", 1e-5))
    graph.op("Reshape", normal, graph.op("Shape", x), output=node.output[0])


def _as_old_resize(graph: Builder, node: NodeProto, may_shrink: bool) -> None:
    """The first Resize takes the value before a position along an axis that grows, and the one after if it shrinks."""
    given = attributes(node) | {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x, roi, scales = node.input[:3]
    known = graph.model.weights.get(scales)
    if given.get("mode", "nearest") == "nearest" and may_shrink and (known is None or known.min() < 1):
        if known is None or known.max() > 1:
            x = graph.op("Resize", x, roi, graph.op("Max", scales, np.float32(1)), **given)
            scales = graph.op("Min", scales, np.float32(1))
        given["nearest_mode"] = "ceil"
    graph.op("Resize", x, roi, scales, name=node.name, output=node.output[0], **given)
