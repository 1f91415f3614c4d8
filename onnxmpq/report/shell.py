"""Commands that can be pasted into a shell, whatever the names in them."""

import os
import shlex
import unicodedata
from collections.abc import Iterable


def command_line(words: Iterable[str]) -> str:
    """On one line, with nothing that a terminal or a page would act on."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if all(letter.isprintable() or unicodedata.category(letter) == "Zs" for letter in word):
        return shlex.quote(word)
    # No quotation mark is left inside, so to a shell without $'…' this is still one word of text.
    escaped = "".join(chr(x) if 32 <= x < 127 and x not in b"'\\" else f"\\{x:03o}" for x in os.fsencode(word))
    return f"$'{escaped}'"
