"""Draws: backward passes from random probes, after which a change δ in any tensor costs ½·mean (g·δ)²."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from onnxmpq.autodiff.gradients import Gradients, Pass
from onnxmpq.data.samples import Sample
from onnxmpq.formats import Feed
from onnxmpq.graph.model import Model
from onnxmpq.metrics import Metric
from onnxmpq.parallel import pmap
from onnxmpq.runtime.session import RuntimeRefusal

BUNDLE_BYTES = 120_000_000


def probed_gradients(
    model: Model, example: Feed, metric: Metric, wanted: Collection[str], keep: Collection[str]
) -> Gradients:
    """If the backward graph does not run, or overflows, this gives the forward values alone."""
    with suppress(RuntimeRefusal):
        gradients = Gradients(model, example, metric.probed if wanted else [], wanted, keep)
        trial = gradients.run(example, partial(metric.probe, rng=np.random.default_rng(0)))
        if all(np.isfinite(g).all() for g in trial.grads.values()):
            return gradients
    return Gradients(model, example, [], wanted, keep)


def draws(
    gradients: Gradients, metric: Metric, samples: Sequence[Sample], label: str = "", turn: int = 0
) -> Iterator[list[Pass]]:
    """One draw per sample, in bundles that fit in memory. Work on weights is shared by the draws of a bundle.

    Each `turn` probes the same samples afresh.
    """

    def draw(sample: Sample) -> Pass:
        rng = np.random.default_rng([turn, sample.index])
        found = gradients.run(sample.load(), lambda values: metric.probe(values, rng))
        if all(np.isfinite(g.sum()) for g in found.grads.values()):
            return found
        return replace(found, grads={name: np.zeros_like(g) for name, g in found.grads.items()})  # it says nothing

    bundle: list[Pass] = []
    for found in pmap(draw, samples, label, ahead=1):
        bundle.append(found)
        size = sum(x.nbytes for arrays in (found.values, found.grads) for x in arrays.values())
        del found  # or it would outlive its bundle
        if len(bundle) * size > BUNDLE_BYTES:
            yield bundle
            bundle.clear()
    if bundle:
        yield bundle
