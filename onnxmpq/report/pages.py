"""Pages: one file each, which loads nothing and runs no script but its own."""

import base64
import hashlib
import html
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from onnxmpq.errors import first_line
from onnxmpq.metrics import ERROR_NAMES, MEASURE_NAMES
from onnxmpq.report import samples, text, verdict, wording

if TYPE_CHECKING:
    from jinja2 import Environment

TEMPLATES = Path(__file__).with_name("templates")

log = logging.getLogger(__name__)


def render(kind: str, found: object) -> str:
    return _environment().get_template(f"{kind}.html").render(found=found)


def drawn(what: str, draw: Callable[[], str]) -> bytes | None:
    """In UTF-8. If drawing fails, None and a warning: no fault in showing a result may cost the result."""
    try:
        return draw().encode(errors="backslashreplace")  # a file's name need not be Unicode
    except Exception as error:
        log.warning(
            "%s could not be drawn (%s: %s). The result is whole.", what, type(error).__name__, first_line(error)
        )
        return None


def framed(page: str) -> str:
    """For a notebook, whose own styles the page must leave alone."""
    return (
        f'<div><iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" width="100%" height="720"></iframe></div>'
    )


@cache
def _environment() -> "Environment":
    """Made on first use, since the plotting library is slow to import."""
    import jinja2

    from onnxmpq.report import charts

    loader = jinja2.FileSystemLoader(TEMPLATES)
    pages = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    script = (TEMPLATES / "table.js").read_text("utf-8")
    pages.filters["plain"] = wording.plain
    pages.globals |= {"charts": charts, "text": text, "verdict": verdict, "amount": wording.amount}
    pages.globals |= {"sources": wording.SOURCES, "speed_up": wording.speed_up, "script": script}
    pages.globals |= {"error_names": ERROR_NAMES, "measure_names": MEASURE_NAMES, "samples": samples}
    pages.globals["script_hash"] = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return pages
