"""Normalise a model, and check on real inputs that it still computes what the user's file does."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from onnxmpq.cache import Cache
from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.load import Source
from onnxmpq.graph.model import Model, op
from onnxmpq.graph.surgery import cut
from onnxmpq.ops.normalise import PASSES, converted, normalise, sparing
from onnxmpq.prepare.reference import Case
from onnxmpq.runtime.session import RuntimeRefusal, Session

# Of noise to signal. Arithmetic in another order stays far below these, and int8 far above the first.
TOLERANCE, HALF_TOLERANCE = 1e-7, 1e-4
MAX_SPARED = 16  # nodes, found one at a time; after that the whole pass is left out


def faithfully_normalised(source: Source, cases: Sequence[Case], cache: Cache) -> tuple[Model, list[str]]:
    """The model, and a note for each pass that had to leave some of the source's nodes as they are."""
    model = normalise(source.model)

    def find_spared() -> dict[str, list[str]]:
        check = _Check([case.sample.load() for case in cases], [case.expected.load() for case in cases], source.model)
        return {} if check.agrees(model) else _spared(source, check.feeds)

    if not (spared := cache.stage("spared", find_spared)):
        return model, []
    notes = [
        f"Simplifying the graph ({name.replace('_', ' ')}) changed its outputs, so the source's own nodes were kept"
        + (f": {', '.join(map(repr, nodes))}." if len(nodes) <= MAX_SPARED else ".")
        for name, nodes in spared.items()
    ]
    return normalise(source.model, spared), notes


def _spared(source: Source, feeds: Sequence[Feed]) -> dict[str, list[str]]:
    """Goes through the passes one by one. Nothing is optimised, so that only what a pass did can differ."""
    twin = steadied(source.model)
    session = Session(source.path if twin is source.model else twin, optimise=False)
    check = _Check(feeds, [session.run(feed) for feed in feeds], source.model)
    check.keep_repeatable([session.run(feed) for feed in feeds])
    del session

    model = converted(source.model)
    if not check.agrees(model):
        node = source.model.producer.get(check.first_change(source.model, model) or "")
        where = f", first at {op(node)} {node.name!r}" if node else ""
        raise InputError(
            f"The model's outputs change when its graph is read and written at opset {model.opset}{where}. "
            "Export it again, with opset 17 or later."
        )
    spared = {}
    for step in PASSES:
        nodes: list[str] = []
        while not check.agrees(result := sparing(step, model, nodes)):
            node = model.producer.get(check.first_change(model, result) or "")
            if node is None or node.name in nodes or len(nodes) == MAX_SPARED:
                nodes, result = [each.name for each in model.nodes], model
                break
            nodes.append(node.name)
        model = result
        if nodes:
            spared[step.__name__] = nodes
    return spared


class _Check:
    def __init__(self, feeds: Sequence[Feed], expected: Sequence[Feed], source: Model) -> None:
        self.feeds, self._expected = feeds, expected
        in_half = any(array.dtype == np.float16 for array in source.weights.values())
        self._tolerance = HALF_TOLERANCE if in_half else TOLERANCE

    def keep_repeatable(self, again: Sequence[Feed]) -> None:
        """An output that the source itself does not repeat, as after a Multinomial, cannot be compared."""
        pairs = list(zip(self._expected, again, strict=True))
        chancy = {name for first, second in pairs for name in self._changed(first, second)}
        self._expected = [{name: y for name, y in first.items() if name not in chancy} for first, _ in pairs]

    def agrees(self, model: Model) -> bool:
        with suppress(RuntimeRefusal):
            session = _session(model)
            return not any(self._changed(y, session.run(x)) for x, y in zip(self.feeds, self._expected, strict=True))
        return False

    def first_change(self, before: Model, after: Model) -> str | None:
        """The first tensor that both have, with other values. None if `after` does not run."""
        shared = [name for name in before.producer if name in after.producer or name in after.weights]
        with suppress(RuntimeRefusal):
            old, new = (_session(model, shared) for model in (before, after))
            for feed in self.feeds:
                if changed := self._changed(old.run(feed), new.run(feed)):
                    return changed[0]
        return None

    def _changed(self, expected: Mapping[str, Array], found: Mapping[str, Array]) -> list[str]:
        return [name for name, y in expected.items() if not _alike(y, found[name], self._tolerance)]


def _session(model: Model, outputs: Iterable[str] | None = None) -> Session:
    """Unoptimised, it reads the weights where they lie."""
    twin = steadied(model)
    return Session(twin if outputs is None else cut(twin, outputs), optimise=False)


def _alike(a: Array, b: Array, tolerance: float) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    plain = np.abs(a) < min(1e30, float(np.finfo(a.dtype).max))  # a mask would drown out the other values
    if not np.allclose(a[~plain], b[~plain], equal_nan=True):
        return False
    signal, noise = (np.einsum("i,i->", x, x, dtype=np.float64) for x in (a[plain], b[plain] - a[plain]))
    return bool(noise <= tolerance * signal)
