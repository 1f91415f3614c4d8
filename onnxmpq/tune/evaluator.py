"""Try allocations for real: write the file, then measure that file in stock onnxruntime."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxmpq.backends.former import emit, engine_for
from onnxmpq.errors import InputError
from onnxmpq.formats import Feed, Site
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.load import load
from onnxmpq.graph.save import save
from onnxmpq.hardware.rules import broken_rules
from onnxmpq.hardware.schema import Measured
from onnxmpq.hardware.target import Target
from onnxmpq.hashing import files_sha256
from onnxmpq.metrics import Quality
from onnxmpq.names import MODEL
from onnxmpq.prepare.calibration import Calibrated, steps_on
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.reference import measure_quality
from onnxmpq.quant.allocation import Allocation
from onnxmpq.quant.encoding import Encoding, Range
from onnxmpq.runtime.session import Session
from onnxmpq.runtime.timing import Runner, Timing, time_against

KEPT_FOR_TIMING = 300_000_000  # bytes; a larger float model is loaded anew for each timing
TIE = 0.03  # a file on the float kernels may be this much slower than the float model, beyond the timing's noise
TIE_MS, LOOK_UP_MS = 0.002, 0.005  # ...and besides: the clock's grain, and converting what each integer table gives
RETIMINGS = 2
_REFERENCE = Measured(source="measured")  # the settings that quality is measured with


class Bench:
    def __init__(
        self,
        given: ModelAndData,
        target: Target,
        feed: Feed,
        scratch: Path,
        compact: bool = False,
        closely: bool = True,
    ) -> None:
        """`feed` has the deployed shapes. Files are timed `closely` where more depends on it than which is faster."""
        self.given, self.target, self.feed, self.scratch = given, target, feed, scratch
        self.compact, self.closely = compact, closely
        self.tried: list[Trial] = []  # on the tuning samples, in order
        self._loaded: dict[Path, Session] = {}

    def write(
        self,
        base: Calibrated,
        allocation: Allocation,
        encodings: Mapping[str, Encoding],
        ranges: Mapping[Site, Range],
        step: str = "search",
    ) -> "Trial":
        self.unload()
        steps = steps_on(self.target, base.model, base.layers)
        model = emit(base.model, steps, self.target, allocation, encodings, ranges, self.compact)
        # What a source that was quantized already does wrong for this target is not for us to refuse.
        was_quantized = any(node.op_type == "QuantizeLinear" for node in base.model.nodes)
        inherited = broken_rules(base.model, self.target) if was_quantized else {}
        for rule, where in broken_rules(model, self.target).items():
            if rule not in inherited:
                raise InputError(
                    f"On {self.target.name}, {rule}; the model would break that at {where}. "
                    "Change the model or the allocation, or choose another target."
                )
        path = Path(tempfile.mkdtemp(dir=self.scratch)) / MODEL
        return Trial(self, step, allocation, encodings, path, save(model, path), model.opset)

    def session(self, path: Path) -> Session:
        """Only the latest file stays loaded."""
        if path not in self._loaded:
            self.unload()
            self._loaded[path] = self.given.reference.open(path, not self.target.needs_unfused_reference)
        return self._loaded[path]

    def unload(self) -> None:
        self._loaded.clear()
        self.given.reference.make_room(KEPT_FOR_TIMING)

    def time(self, path: Path) -> Timing:
        reusable = self.target.costs == _REFERENCE and not self.target.needs_unfused_reference
        candidate = self.session(path) if reusable else self._load(path)
        source = self.given.reference.session() if self.target.costs == _REFERENCE else self._source
        return time_against(source, candidate, self.feed, self.closely)

    def time_anew(self, path: Path) -> Timing:
        self.unload()
        return time_against(self._load(self.given.source.path), self._load(path), self.feed, closely=True)

    @cached_property
    def _source(self) -> Runner:
        return self._load(self.given.source.path)

    def _load(self, path: Path) -> Runner:
        assert isinstance(self.target.costs, Measured)
        if self.given.reference.chancy:
            save(steadied(load(path).model), path := Path(tempfile.mkdtemp(dir=self.scratch)) / MODEL)
        return engine_for(self.target.costs).load(path)


@dataclass(frozen=True, eq=False)
class Trial:
    """One written file. Each measurement is made when it is first asked for, unless the cache has it."""

    bench: Bench
    step: str  # of recovery
    allocation: Allocation
    encodings: Mapping[str, Encoding]
    path: Path
    bytes: int
    opset: int

    @cached_property
    def sha256(self) -> str:
        return files_sha256(self.path.parent.iterdir())

    @cached_property
    def tuning(self) -> Quality:
        bench, given = self.bench, self.bench.given
        bench.tried.append(self)
        return given.cache.under(self.sha256, bench.target.needs_unfused_reference).stage(
            "tuning",
            lambda: measure_quality(bench.session(self.path), given.metric, given.tuning, "Trying a candidate"),
        )

    @cached_property
    def validation(self) -> Quality:
        """Never from the cache: the file that ships is run here and now."""
        given, session = self.bench.given, self.bench.session(self.path)
        return measure_quality(session, given.metric, given.validation, "Verifying the file", given.own_metric)

    @cached_property
    def timing(self) -> Timing | None:
        if not isinstance(self.bench.target.costs, Measured):
            return None
        timing = self.bench.time(self.path)
        if timing.latency_ms <= self.tie_ms(timing) or any(f.has_own_kernel for f in self.allocation.values()):
            return timing
        # These are the float model's own kernels, so chance is the likelier cause.
        return Timing.pooled([timing, *(self.bench.time_anew(self.path) for _ in range(RETIMINGS))])

    def tie_ms(self, timing: Timing) -> float:
        layers = self.bench.given.layers
        tables = sum(layer.kind == "embedding" and not self.allocation[layer.name].is_float for layer in layers)
        return timing.float_ms * (1 + TIE + timing.noise) + TIE_MS + tables * LOOK_UP_MS
