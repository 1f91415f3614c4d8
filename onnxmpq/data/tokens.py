"""Samples from texts: token ids, with the masks, positions and key-value cache that the model takes beside them."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onnxmpq.data.feeds import Input, conformed
from onnxmpq.data.samples import Sample, remembered
from onnxmpq.data.texts import Text
from onnxmpq.data.tokenizer import Tokens, read_tokenizer
from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed

CACHED_SHARE = 4  # every other text has its first quarter in the cache

# An input's role, by its name. The first that matches counts.
_ROLES = {
    "cache": r"past(?!_seq)",
    "use cache": r"use_cache",
    "mask": r"mask",
    "types": r"token_type|segment",
    "places": r"cache_position",  # in the cache, which holds the padding too
    "positions": r"position",
    "ids": r"",
}
Run = Callable[[Feed], Feed]


def from_texts(
    texts: Sequence[Text],
    inputs: Sequence[Input],
    tokenizer: str | os.PathLike[str] | None,
    model: Path | None,
    run: Run,
) -> list[Sample]:
    """`run` is the float model, whose file is `model`. It fills the cache."""
    if len(inputs) == 1 and inputs[0].dtype.hasobject:  # the model takes the text itself
        if not all(isinstance(text, str) for text in texts):
            raise InputError("The data has pairs of texts, but the model takes one string. Keep one of each pair.")
        batch, shape = inputs[0].batch, (-1,) + (1,) * (len(inputs[0].dims or "n") - 1)
        rows = np.array(texts[: len(texts) // batch * batch], object).reshape(-1, batch)
        return remembered(lambda index: {inputs[0].name: rows[index].reshape(shape)}, len(rows))
    feeder = _Feeder(inputs, run)
    encoder = read_tokenizer(tokenizer, model, feeder.length)

    def read(index: int) -> Feed:
        tokens = encoder.encode(texts[index * feeder.batch : (index + 1) * feeder.batch])
        if not tokens.ids.size:
            raise InputError(f"Text {index * feeder.batch + 1} has no tokens. Remove it.")
        return feeder.feed(tokens, cached=bool(index % 2))

    return remembered(read, len(texts) // feeder.batch)


class _Feeder:
    def __init__(self, inputs: Sequence[Input], run: Run) -> None:
        self.inputs, self.run = inputs, run
        self.roles = {x: next(role for role, hint in _ROLES.items() if re.search(hint, x.name, re.I)) for x in inputs}
        ids = [spec for spec, role in self.roles.items() if role == "ids"]
        if len(ids) != 1 or ids[0].dtype.kind not in "iu" or len(ids[0].dims or "nt") != 2:
            listed = ", ".join(f"{spec.name!r} {spec.describe()}" for spec in ids or inputs)
            raise InputError(f"Text gives one input of token ids, but the model takes {listed}. Give arrays.")
        self.caches = [spec for spec, role in self.roles.items() if role == "cache"]
        self.batch, self.length = ids[0].batch, (ids[0].dims or (None, None))[1] or 0
        self.stepwise = bool(self.caches) and self.length == 1  # it takes a token at a time
        self.length *= not self.stepwise

    def feed(self, tokens: Tokens, cached: bool) -> Feed:
        count, cache = tokens.ids.shape[1], {spec.name: self._empty(spec) for spec in self.caches}
        if self.stepwise:
            ends = list(range(1, count))
        else:
            ends = (
                [count // CACHED_SHARE] if cached and self.caches and not self.length and count >= CACHED_SHARE else []
            )
        for start, end in zip([0, *ends], ends, strict=False):
            outputs = self.run(self._step(tokens, start, end, cache))
            cache = {name: _present(name, outputs) for name in cache}
        return self._step(tokens, ends[-1] if ends else 0, count, cache)

    def _step(self, tokens: Tokens, start: int, end: int, cache: Feed) -> Feed:
        """The tokens from `start` to `end`, after those in `cache`."""
        values = {role: part[:, start:end] for role, part in tokens._asdict().items()}
        values |= {"mask": tokens.mask[:, :end], "places": np.arange(start, end) + 0 * values["ids"]}
        feed = dict(cache)
        for spec, role in self.roles.items():
            if role == "use cache":
                feed[spec.name] = np.full([1] * len(spec.dims or ()), start > 0)
            elif role in ("places", "positions") and len(spec.dims or "nt") == 1:  # the longest text's serve all
                feed[spec.name] = values[role][tokens.mask.sum(axis=1).argmax()]
            elif role != "cache":
                feed[spec.name] = values[role]
        return conformed(feed, self.inputs, "The tokenized text")

    def _empty(self, spec: Input) -> Array:
        """Of its free axes, the last is the length; any other is the batch."""
        free = [axis for axis, size in enumerate(spec.dims or ()) if not size]
        if free in ([], [0]) or len(free) > 2:
            raise InputError(
                f"The cache {spec.name!r} has the shape {spec.describe()}, which does not show where its length is. "
                "Export it with that axis free and its heads fixed, or give a folder of complete feeds."
            )
        return np.zeros([size or self.batch * (axis != free[-1]) for axis, size in enumerate(spec.dims or ())])


def _present(past: str, outputs: Feed) -> Array:
    """The output that is named like this input, as present.0.key is like past_key_values.0.key."""

    def key(name: str) -> list[str]:
        return re.findall(r"\d+|key|value", re.sub("key_values?", "", name.lower()))

    if (
        len(found := [y for name, y in outputs.items() if key(name) == key(past) and y.ndim > 2 and name != "logits"])
        != 1
    ):
        raise InputError(f"No output is named like the cache input {past!r}. Give a folder of complete feeds.")
    return found[0]
