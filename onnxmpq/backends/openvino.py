"""OpenVINO on this machine's CPU."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnxmpq import scratch
from onnxmpq.backends.timed import Timed
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Feed
from onnxmpq.graph.model import Model
from onnxmpq.graph.save import save
from onnxmpq.runtime.profiles import KernelTime, Profiler, uninterrupted
from onnxmpq.runtime.timing import Runner


class OpenVino(Timed):
    def load(self, path: Path) -> Runner:
        return CompiledModel(path, self.settings.threads)

    def profiler(self, model: Model) -> Profiler:
        with scratch.Folder() as folder:
            save(model, path := folder / "model.onnx")
            return _ProfiledModel(path, self.settings.threads)


class CompiledModel:
    """At OpenVINO's default precision, which is bfloat16 on a CPU that has it: that is what the user would run."""

    on_cpu = True

    def __init__(self, path: Path, threads: int, profile: bool = False) -> None:
        settings = {"INFERENCE_NUM_THREADS": threads, "PERF_COUNT": profile}
        try:
            self.request = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            raise InputError(f"OpenVINO cannot load the model: {first_line(error)} Use --target cpu.") from error

    def run(self, feed: Feed) -> list[object]:
        return list(self.request.infer(feed).values())


class _ProfiledModel(CompiledModel):
    """OpenVINO keeps each kernel's running mean alone, so a run's duration is how far it moves the sum."""

    def __init__(self, path: Path, threads: int) -> None:
        super().__init__(path, threads, profile=True)
        self._readings: list[list[Any]] | None = []

    def run(self, feed: Feed) -> list[object]:
        outputs = super().run(feed)
        if self._readings is not None:
            self._readings.append(self.request.profiling_info)
        return outputs

    def kernels(self) -> list[KernelTime]:
        readings, self._readings = self._readings or [], None
        means = np.array([[x.real_time.total_seconds() * 1e3 for x in reading] for reading in readings]).T
        durations = np.diff(means * np.arange(1, len(readings) + 1), prepend=0)
        ran = ((x, np.mean(uninterrupted(own)).clip(0)) for x, own in zip(readings[-1], durations, strict=True))
        return [KernelTime(x.node_name, x.node_type, float(ms)) for x, ms in ran if x.real_time]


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
