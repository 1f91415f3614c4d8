"""Samples from texts: token ids, with the masks, positions and key-value cache that the model takes beside them."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxmpq.data.feeds import Input, conformed
from onnxmpq.data.samples import Sample, remembered
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Array, Feed

TOKENIZER = "tokenizer.json"
MAX_TOKENS = 256  # where the model's length is free
MAX_CHARACTERS = 50  # per token; the rest of a text is never tokenized
CACHED_SHARE = 4  # every other text has its first quarter in the cache

# An input's role, by its name. The first that matches counts.
_ROLES = {
    "cache": r"past(?!_seq)",
    "use cache": r"use_cache",
    "mask": r"mask",
    "types": r"token_type|segment",
    "positions": r"position",
    "ids": r"",
}
_PADDING = {"direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
Run = Callable[[Feed], Feed]


def from_texts(
    texts: Sequence[str], inputs: Sequence[Input], tokenizer: str | os.PathLike[str] | None, run: Run
) -> list[Sample]:
    """`run` is the float model, which fills the cache."""
    if len(inputs) == 1 and inputs[0].dtype.hasobject:  # the model takes the text itself
        batch, shape = inputs[0].batch, (-1,) + (1,) * (len(inputs[0].dims or "n") - 1)
        rows = np.array(texts[: len(texts) // batch * batch], object).reshape(-1, batch)
        return remembered(lambda index: {inputs[0].name: rows[index].reshape(shape)}, len(rows))
    feeder = _Feeder(inputs, run)
    encoder = _tokenizer(tokenizer, feeder.length)

    def read(index: int) -> Feed:
        chosen = texts[index * feeder.batch : (index + 1) * feeder.batch]
        found = encoder.encode_batch([text[: MAX_CHARACTERS * max(feeder.length, MAX_TOKENS)] for text in chosen])
        ids, mask = (np.array([getattr(x, part) for x in found]) for part in ("ids", "attention_mask"))
        if not ids.size:
            raise InputError(f"Text {index * feeder.batch + 1} has no tokens. Remove it.")
        return feeder.feed(ids, mask, cached=bool(index % 2))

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

    def feed(self, ids: Array, mask: Array, cached: bool) -> Feed:
        count, cache = ids.shape[1], {spec.name: self._empty(spec) for spec in self.caches}
        if self.stepwise:
            ends = list(range(1, count))
        else:
            ends = (
                [count // CACHED_SHARE] if cached and self.caches and not self.length and count >= CACHED_SHARE else []
            )
        for start, end in zip([0, *ends], ends, strict=False):
            outputs = self.run(self._step(ids, mask, start, end, cache))
            cache = {name: _present(name, outputs) for name in cache}
        return self._step(ids, mask, ends[-1] if ends else 0, count, cache)

    def _step(self, ids: Array, mask: Array, start: int, end: int, cache: Feed) -> Feed:
        """The tokens from `start` to `end`, after those in `cache`."""
        ids, positions = ids[:, start:end], np.arange(start, end)
        values = {"ids": ids, "mask": mask[:, :end], "types": 0 * ids, "positions": positions + 0 * ids}
        feed = dict(cache)
        for spec, role in self.roles.items():
            if role == "use cache":
                feed[spec.name] = np.full([1] * len(spec.dims or ()), start > 0)
            elif role != "cache":
                feed[spec.name] = positions if role == "positions" and len(spec.dims or "nt") == 1 else values[role]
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


def _tokenizer(given: str | os.PathLike[str] | None, length: int) -> Any:
    """It pads to `length`, or else to the longest text of a batch."""
    path = Path(given or "") / TOKENIZER if given and Path(given).is_dir() else Path(given or "")
    if not path.is_file():
        problem = f"There is no tokenizer at {path}." if given else "Text needs the model's tokenizer."
        raise InputError(f"{problem} Give --tokenizer a {TOKENIZER}, or the folder that holds it.")
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError.missing_extra("Text", "text") from error
    try:  # the settings go into the file's text, which every version of the library reads alike
        settings = json.loads(path.read_bytes())
        longest = length or min((settings.get("truncation") or {}).get("max_length", MAX_TOKENS), MAX_TOKENS)
        settings["truncation"] = {"direction": "Right", "max_length": longest, "strategy": "LongestFirst", "stride": 0}
        settings["padding"] = (
            _PADDING | (settings.get("padding") or {}) | {"strategy": {"Fixed": length} if length else "BatchLongest"}
        )
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a {TOKENIZER}: {first_line(error)}. Save it again.") from error
