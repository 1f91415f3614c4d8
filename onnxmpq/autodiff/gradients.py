"""Run a model forward, and then backward from any gradient at its outputs."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxmpq.autodiff.backward import BACKWARD_OPSET, Backward, backward
from onnxmpq.formats import Feed
from onnxmpq.graph.model import Model
from onnxmpq.graph.opset import at_least
from onnxmpq.graph.surgery import cut
from onnxmpq.runtime.session import CPU, RuntimeRefusal, Session, accelerator, trace

MAX_GRAPHS = 3  # each holds the weights twice


@dataclass(frozen=True, eq=False)
class Pass:
    values: Feed
    grads: Feed


class Gradients:
    """Gives, for one feed, the gradient of each tensor in `wanted` and the value of each in `keep`."""

    def __init__(
        self,
        model: Model,
        example: Feed,
        outputs: Collection[str],
        wanted: Collection[str],
        keep: Collection[str],
        training: bool = False,
    ) -> None:
        """`training` runs on a GPU if there is one, and passes the gradient straight through any rounding."""
        self._arguments, self._training = (model, example, outputs, wanted, keep, training), training
        self._provider = accelerator() if training else CPU
        self._model, self._outputs, self._wanted, self._keep = at_least(model, BACKWARD_OPSET), outputs, wanted, keep
        self._lock = threading.Lock()
        self._built: dict[Hashable, tuple[Backward, Session | None, Session | None]] = {}
        self._sized = False
        first = self._graphs(example)[0]
        self.reached: Collection[str] = first.grads.keys()
        self.obstacles: Mapping[str, str] = first.obstacles

    def run(self, feed: Feed, seed: Callable[[Feed], Feed]) -> Pass:
        """`seed` maps the forward values to the gradients of the outputs."""
        graph, forward, back = self._graphs(feed)
        values = {**self._model.weights, **feed, **(forward.run(feed) if forward else {})}
        seeds = seed(values) if back else {}
        kept = {name: values[name] for name in self._keep}
        try:
            grads = back.run(values | {given: seeds[name] for name, given in graph.seeds.items()}) if back else {}
        except RuntimeRefusal:
            seen = trace(self._model, feed)
            if all(tensor.size for tensor in seen.values()):
                raise
            # Not every kernel takes an empty tensor. Such a feed then says nothing.
            return Pass(kept, {name: np.zeros(seen[name].shape, np.float32) for name in graph.grads})
        return Pass(kept, {name: grads[output] for name, output in graph.grads.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, self._arguments

    def _key(self, feed: Feed) -> Hashable:
        """Feeds of different sizes share their graphs, as long as the same axes can broadcast."""
        return tuple(x.shape if self._sized else tuple(size == 1 for size in x.shape) for x in feed.values())

    def _graphs(self, feed: Feed) -> tuple[Backward, Session | None, Session | None]:
        with self._lock:
            if self._key(feed) not in self._built:
                seen = trace(self._model, feed) if self._wanted else {}
                graph = backward(self._model, seen, self._outputs, self._wanted, self._training)
                needed = [*self._outputs, *graph.model.inputs, *self._keep]
                forward = cut(self._model, (name for name in needed if name in self._model.producer))
                self._sized |= graph.sized
                if len(self._built) >= MAX_GRAPHS:
                    del self._built[next(iter(self._built))]
                opened = [Session(x, provider=self._provider) if x.outputs else None for x in (forward, graph.model)]
                self._built[self._key(feed)] = graph, opened[0], opened[1]
            return self._built[self._key(feed)]
