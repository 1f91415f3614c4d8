"""Move range between activations and weights: SmoothQuant (Xiao et al., 2022) and channel equalisation in one.

Channel c of a group becomes (x − m) / s, with s = reach(x)^α / reach(w)^(1 − α), and the layers that read it take s
and m into their weights and biases. Each group gets the α that makes the readers' expected rounding noise least.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, optional_input, rewired
from onnxmpq.memory import shed
from onnxmpq.quant.statistics import Statistics
from onnxmpq.recovery.channels import Group

ALPHAS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MIN_GAIN, MIN_GAIN_FOR_MULTIPLY = 1.05, 1.5
FAINTEST = 1 / 16  # of the median channel; so few samples say little about how far a fainter one can reach
ROWS = 256  # of a reader, to estimate its noise from

Transform = tuple[Array, Array]  # m and s


def choose_transform(group: Group, statistics: Mapping[str, Statistics], weight_bits: int) -> Transform | None:
    """None if rescaling this group would gain too little."""
    inputs = [statistics[reader.input] for reader in group.readers]
    if not all(seen.can_be_fitted for seen in inputs):
        return None
    low, high = np.min([seen.low for seen in inputs], axis=0), np.max([seen.high for seen in inputs], axis=0)
    shift = inputs[0].mean if group.shiftable else np.zeros(len(low))
    reach = np.maximum(high - shift, shift - low)
    weights = [_by_input_channel(reader) for reader in group.readers]
    shed(sum(w.nbytes for w in weights))
    weights = [np.abs(w[:, :: -(-w.shape[1] // ROWS)]) for w in weights]
    weight_reach = np.max([w.max(axis=(1, 3)).ravel() for w in weights], axis=0)
    if not (reach.any() and weight_reach.any()):
        return None
    reach, weight_reach = (np.maximum(x, FAINTEST * np.median(x[x > 0])) for x in (reach, weight_reach))

    def noise(transform: Transform) -> float:
        pairs = zip(inputs, weights, strict=True)
        return sum(_noise(x.transformed(*transform), w * _columns(transform[1], w), weight_bits) for x, w in pairs)

    candidates = []
    for alpha in ALPHAS:
        scale = reach**alpha / weight_reach ** (1 - alpha)
        scale *= (reach / scale).max() / reach.max()  # the widest channel keeps its size
        candidates.append((shift, scale))
    best = min(candidates, key=noise)
    gain = MIN_GAIN_FOR_MULTIPLY if group.needs_multiply else MIN_GAIN
    return best if gain * noise(best) < noise((np.zeros(len(low)), np.ones(len(low)))) else None


def _noise(x: Statistics, w: Array, weight_bits: int) -> float:
    """The variance that rounding both operands adds to a layer's output, relative to the layer's gain."""
    from_input = ((x.range.high - x.range.low) / 255) ** 2 * np.square(w).sum()
    if w.shape[2] == 1:  # depthwise: each channel has a scale of its own, which takes up s
        return float(from_input)
    ends = w.max(axis=(2, 3))
    if weight_bits < 7:  # these grids clip
        ends = np.minimum(ends, 3 * np.sqrt(np.square(w).mean(axis=(2, 3))))
    squared_scales = np.square(ends / 2 ** (min(weight_bits, 7) - 1)).sum(axis=1)
    return float(from_input + squared_scales @ (x.power - x.mean**2).reshape(len(w), -1).sum(axis=1) * w.shape[3])


def _by_input_channel(layer: Layer) -> Array:
    """The weights as [groups, rows, input channels, kernel]."""
    channels = layer.array.shape[0 if layer.is_dense else 1]
    return layer.matrix.reshape(layer.groups, layer.rows // layer.groups, channels, -1)


def _columns(values: Array, weights: Array) -> Array:
    return values.astype(np.float32).reshape(len(weights), 1, -1, 1)


def rescaled(model: Model, layers: Sequence[Layer], transforms: Mapping[Group, Transform]) -> Model:
    """The same function, with each group's tensors transformed. Layers keep their names."""
    new = Builder(model)
    reads = {layer.store: (group, *transforms[group]) for group in transforms for layer in group.readers}
    writes = {layer.name: transforms[group][1] for group in transforms for layer in group.writers}
    norms = {node.name: transforms[group] for group in transforms for node in group.norms}
    changed = {layer.output: layer for layer in layers if layer.store in reads or layer.name in writes}
    inside = {layer.node.output[0] for layer in changed.values()} - set(changed)
    multiplied: dict[Group, str] = {}

    def rewrite(layer: Layer) -> None:
        matrix, x = layer.matrix, layer.input
        bias = model.weights.get(layer.bias)
        if layer.store in reads:
            group, shift, scale = reads[layer.store]
            if layer.looks_up:
                rows = new.op("Gather", new.constant(matrix * scale.astype(np.float32), "table"), x, name=layer.name)
                new.op("Mul", rows, (1 / scale).astype(np.float32), output=layer.output)
                return
            if shift.any():
                bias = matrix @ shift.astype(np.float32) + (0 if bias is None else bias)
            weights = _by_input_channel(layer)
            matrix = (weights * _columns(scale, weights)).reshape(matrix.shape)
            if group.needs_multiply:
                if group not in multiplied:
                    multiplied[group] = new.op("Mul", x, (1 / scale).astype(np.float32))
                x = multiplied[group]
        if layer.name in writes:
            scale = writes[layer.name].astype(np.float32)
            matrix, bias = matrix / scale[:, None], None if bias is None else bias / scale
        weight = new.constant(layer.laid_out(matrix), "weight")
        new.layer(layer, x, weight, "" if bias is None else new.constant(bias, "bias"), layer.output)

    for node in model.nodes:
        new.scope = node.name
        if node.output[0] in changed:
            rewrite(changed[node.output[0]])
        elif node.name in norms:
            shift, scale = norms[node.name]
            affine = [model.weights[node.input[1]] / scale]
            if (beta := model.weights.get(optional_input(node, 2))) is not None or shift.any():
                affine.append(((0 if beta is None else beta) - shift) / scale)
            new.nodes.append(rewired(node, [node.input[0], *(new.constant(x.astype(np.float32)) for x in affine)]))
        elif node.output[0] not in inside:
            new.nodes.append(node)
    return new.finish()


def rescaled_statistics(
    statistics: Mapping[str, Statistics], transforms: Mapping[Group, Transform], layers: Sequence[Layer]
) -> dict[str, Statistics]:
    """What calibrating the rescaled model, whose layers these are, would find."""
    result, inputs = dict(statistics), {layer.name: layer.input for layer in layers}
    for group, transform in transforms.items():
        for name in group.axes.keys() & statistics.keys():
            new_name = inputs[group.readers[0].name] if group.needs_multiply else name
            result[new_name] = statistics[name].transformed(*transform)
    return result
