"""The runtimes in which a measured target's models are timed."""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Feed
from onnxmpq.graph.model import Model
from onnxmpq.graph.save import save
from onnxmpq.runtime.session import Session

STEADY = 0.25  # interruptions only ever add time, so this quantile is steadier than the mean


class Kernel(NamedTuple):
    name: str
    op: str
    ms: float


class Runner(Protocol):
    def run(self, feed: Feed) -> object: ...


class Profiler(Runner, Protocol):
    def kernels(self) -> list[Kernel]:
        """What ran, after the runtime's own optimisation, in order. Ends the profile."""


class Engine(Protocol):
    def load(self, path: Path) -> Runner: ...

    def profiler(self, model: Model) -> Profiler: ...


class OnnxRuntime(NamedTuple):
    provider: str
    threads: int

    def load(self, path: Path) -> Runner:
        return Session(path, provider=self.provider, threads=self.threads)

    def profiler(self, model: Model) -> Profiler:
        return _ProfiledSession(model, self)


class _ProfiledSession:
    def __init__(self, model: Model, engine: OnnxRuntime) -> None:
        self._folder = tempfile.TemporaryDirectory()
        prefix = Path(self._folder.name) / "profile"
        self._session = Session(
            model, provider=engine.provider, threads=engine.threads, profile_to=prefix, borrow=False
        )

    def run(self, feed: Feed) -> object:
        return self._session.run(feed)

    def kernels(self) -> list[Kernel]:
        with self._folder:
            events = json.loads(Path(self._session.native.end_profiling()).read_bytes(), strict=False)
        times = defaultdict(list)
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                times[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"] / 1e3)
        return [Kernel(name, op, float(np.quantile(durations, STEADY))) for (name, op), durations in times.items()]


class OpenVino(NamedTuple):
    threads: int

    def load(self, path: Path) -> Runner:
        return _CompiledModel(path, self.threads, profile=False)

    def profiler(self, model: Model) -> Profiler:
        with tempfile.TemporaryDirectory() as folder:
            save(model, path := Path(folder) / "model.onnx")
            return _CompiledModel(path, self.threads, profile=True)


class _CompiledModel:
    def __init__(self, path: Path, threads: int, profile: bool) -> None:
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERF_COUNT": profile}
        try:
            self._request = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            raise InputError(f"OpenVINO cannot load the model: {first_line(error)} Use --target cpu.") from error

    def run(self, feed: Feed) -> list[object]:
        return list(self._request.infer(feed).values())

    def kernels(self) -> list[Kernel]:
        """OpenVINO keeps each kernel's mean alone."""
        ran = self._request.profiling_info
        return [Kernel(k.node_name, k.node_type, k.real_time.total_seconds() * 1e3) for k in ran if k.real_time]


def import_openvino() -> ModuleType:
    """Without its model converter, which reports each import to its makers."""
    converter = "openvino.tools.ovc"
    withheld = converter not in sys.modules
    if withheld:
        sys.modules[converter] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise InputError.missing_extra("A target that is measured in OpenVINO", "openvino") from error
    finally:
        if withheld:
            del sys.modules[converter]
    return openvino
