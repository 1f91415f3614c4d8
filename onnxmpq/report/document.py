"""A command's findings: its JSON as a dict, which also shows itself as text and as a page."""

import html
from collections.abc import Mapping
from typing import Any, Literal

from onnxmpq.report import pages, text
from onnxmpq.report.records import document, to_json

Kind = Literal["diagnosis", "sweep", "comparison", "inspection", "difference", "audit"]


class Document(dict[str, Any]):
    def __init__(self, kind: Kind, content: Mapping[str, Any]) -> None:
        super().__init__(document(dict(content)))
        self.kind = kind

    def files(self) -> dict[str, bytes | None]:
        """The page is None if it cannot be drawn."""
        page = f"{self.kind}.html"
        drawn = pages.drawn(page, lambda: pages.render(self.kind, self))
        return {f"{self.kind}.json": to_json(self).encode(), page: drawn}

    def __str__(self) -> str:
        return str(getattr(text, self.kind)(self))

    def _repr_html_(self) -> str:
        paged = self.kind in ("diagnosis", "sweep", "comparison")
        return pages.framed(pages.render(self.kind, self)) if paged else f"<pre>{html.escape(str(self))}</pre>"
