"""Try allocations for real: write the file, then measure that file. Nothing is built or measured twice."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxmpq.backends import Backend
from onnxmpq.formats import Feed, Grid
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.load import load
from onnxmpq.graph.save import save
from onnxmpq.hashing import files_sha256
from onnxmpq.metrics import Quality
from onnxmpq.prepare.calibration import steps_on
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.pricing import Pricing
from onnxmpq.prepare.reference import measure_quality
from onnxmpq.prepare.rounding import Encodings, grids_of, nearest_on
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.encoding import Encoding
from onnxmpq.quantities import QUANTITIES
from onnxmpq.runtime.session import Session
from onnxmpq.runtime.timing import Runner, Timing, time_against

KEPT_FOR_TIMING = 300_000_000  # bytes; a larger float model is loaded anew for each timing
TIE = 0.03  # a file on the float kernels may be this much slower than the float model, beyond the timing's noise
TIE_MS, LOOK_UP_MS = 0.002, 0.005  # ...and besides: the clock's grain, and converting what each integer table gives
RETIMINGS = 2


@dataclass(frozen=True, eq=False)
class Built:
    """One written file."""

    technique: str  # that made it
    allocation: Allocation
    encodings: Encodings
    path: Path
    amounts: Mapping[str, int]  # of the quantities that are read off the files
    opset: int
    sha256: str


@dataclass(eq=False)
class Evaluator:
    given: ModelAndData
    pricing: Pricing
    backend: Backend
    feed: Feed  # of the deployed shapes
    scratch: Path
    compact: bool = False
    times_closely: bool = False  # more depends on a timing than which file is the faster

    def __post_init__(self) -> None:
        self.steps = steps_on(self.backend.target, self.pricing.base.model, self.pricing.base.layers)
        self.tuned: dict[Built, Quality] = {}  # in the order in which they were run
        self.timed: dict[Built, Timing] = {}
        self._validated: dict[Built, Quality] = {}
        self._built: dict[object, Built] = {}
        self._wide: dict[tuple[str, Grid], Encoding] = {}
        self._loaded: dict[Built, Session] = {}  # the latest alone
        self._float_runner: Runner | None = None

    def encodings(self, allocation: Allocation) -> Encodings:
        """Those that were priced. A wide grid is rounded only now."""
        grids, priced = grids_of(allocation, self.steps, self.backend.target), self.pricing.encodings
        new = {
            store: x for store, x in grids.items() if x not in priced.get(store, ()) and (store, x) not in self._wide
        }
        self._wide |= {(store, x.grid): x for store, x in nearest_on(self.pricing.base, new).items()}
        return {store: self._wide.get((store, grid)) or priced[store][grid] for store, grid in grids.items()}

    def build(self, allocation: Allocation, encodings: Encodings | None = None, technique: str = "search") -> Built:
        encodings = self.encodings(allocation) if encodings is None else encodings
        if (key := (*allocation.values(), *encodings.values())) not in self._built:
            self.unload()
            base, ranges = self.pricing.base.model, self.pricing.prices.ranges
            model = self.backend.emit(base, self.steps, allocation, encodings, ranges, self.compact)
            save(model, path := self._new_path())
            files = list(path.parent.iterdir())
            amounts = {name: x.of_files(files) for name, x in QUANTITIES.items() if x.of_files}
            self._built[key] = Built(technique, allocation, encodings, path, amounts, model.opset, files_sha256(files))
        return self._built[key]

    def tuning_quality(self, built: Built) -> Quality:
        if built not in self.tuned:
            metric, cases = self.given.metric, self.given.tuning
            self.tuned[built] = self.given.cache.under(built.sha256, self.backend.fuses).stage(
                "tuning", lambda: measure_quality(self._session(built), metric, cases, "Trying a candidate")
            )
        return self.tuned[built]

    def validation_quality(self, built: Built) -> Quality:
        """Never from the cache: the file that ships is run here and now."""
        if built not in self._validated:
            given, label = self.given, "Verifying the file"
            quality = measure_quality(self._session(built), given.metric, given.validation, label, given.own_metric)
            self._validated[built] = quality
        return self._validated[built]

    def timing(self, built: Built) -> Timing | None:
        """None if the target is not at hand."""
        if self.backend.is_timed and built not in self.timed:
            timing = time_against(*self._runners(built), self.feed, self.times_closely)
            on_float_kernels = not any(format_.has_own_kernel for format_ in built.allocation.values())
            if on_float_kernels and timing.latency_ms > self.tie_ms(built, timing):  # chance is the likelier cause
                timing = Timing.pooled([timing, *(self._time_anew(built) for _ in range(RETIMINGS))])
            self.timed[built] = timing
        return self.timed.get(built)

    def tie_ms(self, built: Built, timing: Timing) -> float:
        """The most that a file on the float kernels may take, to count as no slower than the float model."""
        tables = sum(x.looks_up and not built.allocation[x.name].is_float for x in self.given.layers)
        return timing.float_ms * (1 + TIE + timing.noise) + TIE_MS + tables * LOOK_UP_MS

    def unload(self) -> None:
        self._loaded.clear()
        self.given.reference.make_room(KEPT_FOR_TIMING)

    def _session(self, built: Built) -> Session:
        if built not in self._loaded:
            self.unload()
            self._loaded[built] = self.given.reference.open(built.path, self.backend.fuses)
        return self._loaded[built]

    def _runners(self, built: Built) -> tuple[Runner, Runner]:
        """Of the float model and of the file; the sessions that measure quality, where they are the same."""
        if not self.backend.times_in_reference:
            self._float_runner = self._float_runner or self._load(self.given.package.source.path)
            return self._float_runner, self._load(built.path)
        own = self._session(built) if self.backend.fuses else self._load(built.path)
        return self.given.reference.session(), own

    def _time_anew(self, built: Built) -> Timing:
        self.unload()
        return time_against(self._load(self.given.package.source.path), self._load(built.path), self.feed, True)

    def _load(self, path: Path) -> Runner:
        if self.given.reference.chancy:
            save(steadied(load(path).model), path := self._new_path())
        return self.backend.load(path)

    def _new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch)) / self.given.package.scenario.graph
