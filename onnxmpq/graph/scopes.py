"""Put constants back into the subgraphs that use them.

A `Model` holds all its weights at the top. But onnxruntime hands a subgraph each outer tensor anew on every call, and
folds less with them, which makes a small model some 7% slower.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from onnx import GraphProto

from onnxmpq.formats import Array
from onnxmpq.graph.model import is_small, op, reads, subgraphs

_TOP = -1


def sink_constants(graph: GraphProto, weights: Mapping[str, Array]) -> dict[str, list[GraphProto]]:
    """Move the nodes that only unpack a subgraph's weights into it. Returns the graphs that should hold each weight."""
    bodies = [(node, body) for node in graph.node for body in subgraphs(node)]
    homes = {name: [graph] for name in weights}
    if not bodies:
        return homes
    users: dict[str, set[int]] = defaultdict(set, {value.name: {_TOP} for value in (*graph.input, *graph.output)})
    for place, (_, body) in enumerate(bodies):
        for name in {*(name for node in body.node for name in reads(node)), *(value.name for value in body.output)}:
            users[name].add(place)

    constant, moved = _constant_nodes(graph, weights.keys() - {value.name for value in graph.input}), []
    for index, node in reversed(list(enumerate(graph.node))):
        place, *others = set().union(*(users[name] for name in node.output)) or {_TOP}
        repeats = op(node) == "DequantizeLinear" and op(bodies[place][0]) != "If"  # it is not folded at load
        is_inlined = op(bodies[place][0]) == "If" and bodies[place][0].input[0] in weights  # where some versions fail
        if index in constant and not others and place != _TOP and not (repeats or is_inlined):
            bodies[place][1].node.insert(0, node)
            bodies[place][1].value_info.extend(value for value in graph.value_info if value.name in node.output)
            moved.append(index)
        else:
            place = _TOP
        for name in node.input:
            users[name].add(place)

    sunk = {
        name: x for name, x in weights.items() if _TOP not in users[name] and (len(users[name]) == 1 or is_small(x))
    }
    homes |= {name: [] for name in sunk}
    for place, (_, body) in enumerate(bodies):
        for name, graphs in sink_constants(body, {k: x for k, x in sunk.items() if place in users[k]}).items():
            homes[name] += graphs
    for index in moved:
        del graph.node[index]
    return homes


def _constant_nodes(graph: GraphProto, weights: Collection[str]) -> set[int]:
    known, found = {"", *weights}, set()
    for index, node in enumerate(graph.node):
        if node.input and known.issuperset(node.input) and not (subgraphs(node) or node.op_type.startswith("Random")):
            known.update(node.output)
            found.add(index)
    return found
