"""What a user ships: graphs by name, and the scenarios in which their cost counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnxmpq.graph.load import Source
from onnxmpq.names import MODEL

Shapes = Mapping[str, Sequence[int]]  # by input


@dataclass(frozen=True)
class Scenario:
    """One way of calling a graph."""

    graph: str
    shapes: Shapes  # an input that is left out has the shape of a middling sample


@dataclass(frozen=True)
class Package:
    graphs: Mapping[str, Source]  # by the name of the file that each is written to
    scenarios: Sequence[Scenario]

    @classmethod
    def of(cls, source: Source, shapes: Shapes | None = None) -> Self:
        return cls({MODEL: source}, [Scenario(MODEL, shapes or {})])

    @property
    def scenario(self) -> Scenario:
        """The only one. This, and `source`, mark the code that cannot yet take several."""
        (scenario,) = self.scenarios
        return scenario

    @property
    def source(self) -> Source:
        return self.graphs[self.scenario.graph]

    @property
    def files(self) -> frozenset[Path]:
        return frozenset(file for source in self.graphs.values() for file in source.files)

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)
