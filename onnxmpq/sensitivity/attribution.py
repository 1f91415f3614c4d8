"""Find where the error of any quantized file enters.

Tools rename tensors, so they are matched by value: each layer's output in the float model with the nearest tensor of
its shape in the other. The float model is then run with the other's values put in at those places. What a layer still
gets differently is its own error δ, and the gradient prices that as it prices a format.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxmpq.autodiff.probing import probed_gradients
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed
from onnxmpq.graph.builder import Builder
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, rewired
from onnxmpq.graph.steps import find_steps
from onnxmpq.graph.surgery import cut, downstream
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap
from onnxmpq.runtime.session import Session

MAX_COMPARED = 8192  # values of a tensor
MIN_LIKENESS = 0.5  # the squared correlation
RESCALED = 0.01  # a noise/signal ratio above this, which a scale per channel explains, is no error


@dataclass(frozen=True)
class Entry:
    layers: list[str]  # the last is the one whose output was matched; the others' outputs were not
    price: float
    noise_ratio: float


@dataclass(frozen=True)
class _Match:
    tensor: str
    gain: float = 1  # integers stand for gain·x + offset
    offset: float = 0


def attribute(
    model: Model, layers: Sequence[Layer], other: Model, metric: Metric, samples: Sequence[Sample]
) -> list[Entry]:
    steps = find_steps(model, layers, "inputs", ())
    ends = {step.tensors[-1]: step.layer for step in steps if step.layer and step.layer.input}
    example = min((sample.load() for sample in samples), key=lambda feed: sum(not x.size for x in feed.values()))
    if not (matches := _matches(model, ends, other, example) if ends else {}):
        return []
    theirs = Session(cut(other, (match.tensor for match in matches.values())), fuse_qdq=False)
    graph, own = Builder(model), dict[str, str]()
    for node in model.nodes:
        own |= {name: graph.fresh("own") for name in node.output if name in matches}
        graph.nodes.append(rewired(node, outputs=[own.get(name, name) for name in node.output]))
    forced = Session(cut(graph.finish(), own.values(), dict.fromkeys(matches, np.float32)))
    gradients = probed_gradients(model, example, metric, matches, [])

    def measure(sample: Sample) -> Array:
        feed, found = sample.load(), np.zeros((len(matches), 3))
        values = theirs.run(feed)
        values = {name: (x.gain * values[x.tensor].astype(np.float32) + x.offset) for name, x in matches.items()}
        exact, rng = forced.run(feed | values), np.random.default_rng(sample.index)
        grads = gradients.run(feed, partial(metric.probe, rng=rng)).grads
        for row, name in zip(found, matches, strict=True):
            delta, g = values[name] - exact[own[name]], grads.get(name)
            row[1:] = np.square(delta).sum(), np.square(exact[own[name]]).sum()
            row[0] = row[1] / (row[2] + 1e-30) if g is None or g.shape != delta.shape else 0.5 * np.vdot(g, delta) ** 2
        return found

    totals = dict(zip(matches, np.nan_to_num(sum(pmap(measure, samples, "Locating the error"))), strict=True))
    entries, unmatched = [], []
    for name, layer in ends.items():
        unmatched.append(layer.name)
        if name in totals:
            price, noise, signal = totals[name].tolist()
            entries.append(Entry(unmatched, price / len(samples), noise / (signal + 1e-30)))
            unmatched = []
    return entries


def _matches(model: Model, ends: Mapping[str, Layer], other: Model, feed: Feed) -> dict[str, _Match]:
    varying = downstream(other, other.inputs)
    by_shape = defaultdict(list)
    for name, y in Session(cut(other, [x for x in other.producer if x in varying]), fuse_qdq=False).run(feed).items():
        if y.dtype.kind in "fiu" and y.size > 1:
            by_shape[y.shape].append((name, y))
    found = {}
    for name, x in Session(cut(model, ends)).run(feed).items():
        with np.errstate(all="ignore"):
            scored = [(*_distance(x, y, _Match(tensor)), y) for tensor, y in by_shape[x.shape]]
            distance, match, y = min(scored, key=lambda entry: entry[0], default=(np.inf, None, x))
            axis = ends[name].channel_axis
            if match and distance < np.inf and not _is_rescaled(x, match.gain * y + match.offset, axis):
                found[name] = match
    return found


def _distance(x: Array, y: Array, match: _Match) -> tuple[float, _Match]:
    """Infinite if the two are not alike at all."""
    picks = np.random.default_rng(0).integers(x.size, size=MAX_COMPARED) if x.size > MAX_COMPARED else slice(None)
    a, b = (values.ravel()[picks].astype(np.float64) for values in (x, y))
    (variance, shared), (_, spread) = np.cov(a, b)
    if not (shared > 0 and shared**2 > MIN_LIKENESS * variance * spread):
        return np.inf, match
    if y.dtype.kind != "f":
        match = replace(match, gain=float(variance / shared), offset=float(a.mean() - variance / shared * b.mean()))
    return float(np.mean(np.square(match.gain * b + match.offset - a)) / np.mean(np.square(a))), match


def _is_rescaled(x: Array, y: Array, axis: int) -> bool:
    """SmoothQuant and equalisation scale a tensor's channels, and undo that in the next layer."""
    a, b = (np.moveaxis(values, axis, 0).reshape(x.shape[axis], -1).astype(np.float64) for values in (x, y))
    noise, scales = np.square(b - a).sum(), np.vecdot(a, b) / (np.vecdot(a, a) + 1e-30)
    explained = a.shape[1] == 1 or np.square(b - scales[:, None] * a).sum() < 0.2 * noise
    return bool(explained and noise > RESCALED * np.square(a).sum() and x.ndim > 2)
