"""The model's tokenizer, set up as the files around it say."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxmpq.data.files import beside, read_settings
from onnxmpq.data.texts import Text
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Array

TOKENIZER = "tokenizer.json"
MAX_TOKENS = 256  # where the model's length is free
MAX_CHARACTERS = 50  # per token; the rest of a text is never tokenized
USUAL_PADS = "[PAD]", "<pad>", "<|pad|>", "<|padding|>"
USUAL_ENDS = "<|endoftext|>", "</s>"
# The values of model_type whose positions start after the pad id.
LIKE_ROBERTA = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text"),
    *("esm", "ibert", "longformer", "luke", "markuplm", "mpnet", "xmod"),
)


class Tokens(NamedTuple):
    """Each is [texts, tokens]."""

    ids: Array
    mask: Array
    types: Array
    positions: Array


@dataclass(frozen=True)
class Tokenizer:
    encoder: Any
    characters: int  # the most that are read of a text
    pad_position: int | None  # for a model that counts its positions on from there

    def encode(self, texts: Sequence[Text]) -> Tokens:
        most = self.characters
        found = self.encoder.encode_batch(
            [x[:most] if isinstance(x, str) else (x[0][:most], x[1][:most]) for x in texts]
        )
        ids, mask, types = (
            np.array([getattr(x, part) for x in found], np.int64) for part in ("ids", "attention_mask", "type_ids")
        )
        counts = mask.cumsum(axis=1)
        positions = np.maximum(counts - 1, 0) if self.pad_position is None else counts * mask + self.pad_position
        return Tokens(ids, mask, types, positions)


def read_tokenizer(given: str | os.PathLike[str] | None, model: Path | None, length: int) -> Tokenizer:
    """It pads to `length`, or else to the longest text of a batch."""
    given = given or beside(model, TOKENIZER)
    path = Path(given or "") / TOKENIZER if given and Path(given).is_dir() else Path(given or "")
    if not path.is_file():
        problem = f"There is no tokenizer at {path}." if given else "Text needs the model's tokenizer."
        raise InputError(f"{problem} Give --tokenizer a {TOKENIZER}, or the folder that holds it.")
    try:
        import tokenizers
    except ImportError as error:
        raise InputError.missing_extra("Text", "text") from error
    special_tokens = read_settings(beside(path, "special_tokens_map.json"))
    config = special_tokens | {k: v for k, v in read_settings(beside(path, "tokenizer_config.json")).items() if v}
    model_config = read_settings(beside(model, "config.json") or beside(path, "config.json"))
    try:  # the settings go into the file's text, which every version of the library reads alike
        settings = json.loads(path.read_bytes())
        longest = length or min((settings.get("truncation") or {}).get("max_length", MAX_TOKENS), MAX_TOKENS)
        settings["truncation"] = {"direction": "Right", "max_length": longest, "strategy": "LongestFirst", "stride": 0}
        settings["padding"] = _padding(settings, config) | {"strategy": {"Fixed": length} if length else "BatchLongest"}
        encoder: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        encoder = encoder.compile() if hasattr(encoder, "compile") else encoder
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a {TOKENIZER}: {first_line(error)}. Save it again.") from error
    pad_position = None
    if model_config.get("model_type") in LIKE_ROBERTA:
        pad_position = model_config.get("pad_token_id") or settings["padding"]["pad_id"]
    return Tokenizer(encoder, MAX_CHARACTERS * max(length, MAX_TOKENS), pad_position)


def _padding(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, `config` goes before the file's own `settings`. With no pad token, the end token pads."""

    def token(key: str) -> str | None:
        return config[key].get("content") if isinstance(config.get(key), dict) else config.get(key)

    own, vocabulary = settings.get("padding") or {}, settings["model"].get("vocab", {})
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: i for i, (piece, _) in enumerate(vocabulary)}
    ids = ids | {added["content"]: added["id"] for added in settings.get("added_tokens") or ()}
    if own:
        ids = {own["pad_token"]: own["pad_id"]} | ids
    choices = token("pad_token"), own.get("pad_token"), *USUAL_PADS, token("eos_token"), *USUAL_ENDS
    pad = next((choice for choice in choices if choice in ids), USUAL_PADS[0])
    return {
        "direction": (config.get("padding_side") or own.get("direction", "right")).capitalize(),
        "pad_id": own["pad_id"] if pad == own.get("pad_token") else ids.get(pad, 0),
        "pad_token": pad,
        "pad_type_id": own.get("pad_type_id", 0),
        "pad_to_multiple_of": own.get("pad_to_multiple_of"),
    }
