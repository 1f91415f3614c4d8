"""Pages: one file each, which loads nothing and runs no script but its own."""

import base64
import hashlib
import html
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from onnxmpq.metrics import ERROR_NAMES
from onnxmpq.report import text, verdict, wording

if TYPE_CHECKING:
    from jinja2 import Environment

TEMPLATES = Path(__file__).with_name("templates")


def render(kind: str, found: object) -> str:
    return _environment().get_template(f"{kind}.html").render(found=found)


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
    pages.globals |= {
        "charts": charts,
        "text": text,
        "verdict": verdict,
        "amount": wording.amount,
        "error_names": ERROR_NAMES,
    }
    pages.globals |= {"sources": wording.SOURCES, "speed_up": wording.speed_up, "script": script}
    pages.globals["script_hash"] = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return pages
