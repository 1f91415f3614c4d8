"""Learn the rounding of a model from front to back, each layer on the inputs that the quantized ones before it give."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from onnxmpq.autodiff.factors import count_positions, input_rows
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen
from onnxmpq.graph.surgery import cut, downstream
from onnxmpq.parallel import pmap
from onnxmpq.quant.encoding import Encoding, storable
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.recovery.adaround import Moments, learn_rounding
from onnxmpq.recovery.curvature import moment_bytes
from onnxmpq.runtime.session import Session

STAGES = 16  # the layers of one stage do not see each other's errors
STAGE_BYTES = 200_000_000
VECTORS_PER_COLUMN, MIN_VECTORS = 32, 8192
MIN_SAMPLES = 128
BUNDLE = 16  # samples per matrix product
SPARE = 0.003  # of the bytes, left for the code's lengths to vary

Student = Callable[[Mapping[str, Encoding]], Model]  # the model with these weights, under the float model's names


def stages(layers: Sequence[Layer]) -> list[list[Layer]]:
    found: list[list[Layer]] = [[]]
    for layer in layers:
        if len(found[-1]) >= len(layers) / STAGES or sum(map(moment_bytes, found[-1])) > STAGE_BYTES:
            found.append([])
        found[-1].append(layer)
    return found


def samples_wanted(layers: Sequence[Layer], seen: Mapping[str, Seen]) -> int:
    """A layer with many positions per sample needs few samples."""
    return max(MIN_SAMPLES, *(_vectors(layer) * layer.rows // max(seen[layer.output].size, 1) for layer in layers))


def learn_stages(
    teacher: Model,
    student: Student,
    layers: Sequence[Layer],
    seen: Mapping[str, Seen],
    encodings: Mapping[str, Encoding],
    samples: Sequence[Sample],
    iterations: int,
) -> Iterator[dict[str, Encoding]]:
    """All the encodings, after each stage. Coded weights' steps are nudged so that the file does not grow."""
    result, coded = dict(encodings), [layer for layer in layers if encodings[layer.store].grid.coded]

    def size(layer: Layer) -> int:
        return stored_bytes(layer, result[layer.store].grid, result[layer.store].codes)

    excess, left = SPARE * sum(map(size, coded)), sum(layer.array.size for layer in coded)
    for stage in stages(layers):
        names = [layer.input for layer in stage]
        sessions = [Session(cut(model, names)) for model in (teacher, student(result))]
        stale = downstream(teacher, (layer.output for layer in stage))
        for layer, moments in _moments(stage, stale, sessions, samples[: samples_wanted(stage, seen)]).items():
            grid, scales, before = result[layer.store].grid, result[layer.store].scales, size(layer)
            if grid.coded:
                scales = storable(scales * 2 ** np.clip(8 * excess / left, -0.1, 0.1) / (1 + 2**-8))
            if moments.count and np.isfinite(moments.crossed).all():
                result[layer.store] = learn_rounding(moments, grid, scales, bool(layer.bias), iterations)
            excess, left = excess + size(layer) - before, left - layer.array.size * grid.coded
        yield result


def _vectors(layer: Layer) -> int:
    return max(VECTORS_PER_COLUMN * layer.columns, min(MIN_VECTORS, 256 * layer.columns))


def _moments(
    layers: Sequence[Layer], stale: Collection[str], sessions: Sequence[Session], samples: Sequence[Sample]
) -> dict[Layer, Moments]:
    moments = {layer: Moments(layer) for layer in layers}

    def rows(index: int) -> dict[Layer, list[Array]]:
        feed, rng, found = samples[index].feed, np.random.default_rng(index), {}
        both = [session.run(feed) for session in sessions]
        for layer in layers:
            exact, noisy = (values[layer.input] for values in both)
            noisy = (
                exact if layer.input in stale else noisy
            )  # its errors are about to change, so none can be made up for
            if exact.size and exact.shape == noisy.shape:
                count = count_positions(layer, exact)
                positions = np.sort(rng.permutation(count)[: math.ceil(_vectors(layer) / len(samples))])
                found[layer] = [input_rows(layer, x, positions) for x in (exact, noisy)]
        return found

    def add(layer: Layer, bundle: list[dict[Layer, list[Array]]]) -> None:
        if pairs := [found[layer] for found in bundle if layer in found]:
            moments[layer].add(*(np.concatenate(side, axis=1) for side in zip(*pairs, strict=True)))

    for start in range(0, len(samples), BUNDLE):
        bundle = list(pmap(rows, range(start, min(start + BUNDLE, len(samples)))))
        list(pmap(partial(add, bundle=bundle), layers))
    return moments
