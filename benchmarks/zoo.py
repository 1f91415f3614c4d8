"""A folder of benchmark models, and a scorer that shares no code with onnxmpq.

Each model has a folder with model.onnx, calib.npz, test.npz and task.txt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from scipy.special import log_softmax
from tabulate import tabulate

import onnxmpq
from onnxmpq.data.dataset import Dataset
from onnxmpq.pipeline.run import Run
from onnxmpq.prepare.given import open_model, prepare
from onnxmpq.problem.request import Request
from onnxmpq.runtime.session import RuntimeRefusal, Session

BATCH = 8
SMALL_CNNS = "resnet18", "mobilenetv2"


@dataclass(frozen=True)
class Entry:
    folder: Path
    work: Path  # finished runs are kept here, and are not repeated

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def data(self) -> Path:
        return self.folder / "calib.npz"

    @property
    def task(self) -> str:
        return (self.folder / "task.txt").read_text().strip()

    def example(self) -> dict[str, np.ndarray]:
        return {name: values[:1].copy() for name, values in np.load(self.folder / "test.npz").items()}

    def quantized(self, **options: object) -> Path:
        """The file that onnxmpq writes with these options; the closest attempt, if it misses."""
        out = self.work / ("_".join(f"{key}={value}" for key, value in options.items()).replace("/", "") or "default")
        if not (out / "report.json").exists():
            onnxmpq.quantize(self.model, self.data, out=out, **options)
        return next(out.glob("*.onnx"))

    def peer(self, recipe: str, data: Path | None = None) -> Path:
        """The file that a recipe of peers.py writes. AIMET runs in $AIMET_PYTHON, since it brings PyTorch."""
        python = os.environ.get("AIMET_PYTHON", sys.executable) if recipe.startswith("aimet") else sys.executable
        out = self.work / recipe / "model.onnx"
        timed([python, Path(__file__).with_name("peers.py"), recipe, self.model, data or self.data, out], out.parent)
        return out

    def command(self, name: str, *options: object, samples: int = 128) -> Path:
        """As `quantized`, but in a process of its own, with an empty cache."""
        out = self.work / name
        with tempfile.TemporaryDirectory() as cache:
            words = ["quantize", self.model, "--data", self.data, "--samples", samples, "--cache", cache, *options]
            timed([sys.executable, "-m", "onnxmpq", *words, "--out", out], out)
        return next(out.glob("*.onnx"))

    @contextmanager
    def run(self, request: Request, samples: int | None = None) -> Iterator[Run]:
        """For several searches that share what it prepares."""
        with tempfile.TemporaryDirectory() as scratch:
            given = prepare(open_model(self.model, Path(scratch)), Dataset(self.data), samples=samples)
            yield Run(given, request, Path(scratch))

    @property
    def is_text(self) -> bool:
        return any(values.dtype.kind == "i" for values in self.example().values())

    def runs(self, file: Path) -> bool:
        """Some peers write files that onnxruntime refuses."""
        try:
            Session(file).run(self.example())
        except RuntimeRefusal:
            return False
        return True

    def share(self, file: Path) -> str:
        return f"{file.stat().st_size / self.model.stat().st_size:.1%}"

    def error(self, file: Path) -> float:
        """On the test inputs: mean KL from the float model, or 1 − cosine for embeddings."""
        kept = file.with_suffix(".error.txt")
        if not kept.exists():
            kept.write_text(str(self.error_of(session(file, threads=0).run)))
        return float(kept.read_text())

    def error_of(self, run: Callable) -> float:
        test = dict(np.load(self.folder / "test.npz"))
        starts = range(0, len(next(iter(test.values()))), BATCH)
        feeds = [{name: values[start : start + BATCH] for name, values in test.items()} for start in starts]
        if not (references := self.work / "float.npy").exists():
            source = session(self.model, threads=0)
            np.save(references, np.concatenate([source.run(None, feed)[0] for feed in feeds]))
        errors = []
        for start, feed in zip(starts, feeds, strict=True):
            want, got = np.load(references, "r")[start : start + BATCH], run(None, feed)[0]
            if self.task == "embed":
                errors.append(1 - np.vecdot(want, got) / np.sqrt(np.vecdot(want, want) * np.vecdot(got, got)))
            else:
                log_p = log_softmax(want, axis=-1)
                errors.append(np.vecdot(np.exp(log_p), log_p - log_softmax(got, axis=-1)).ravel())
        return float(np.concatenate(errors).mean())

    def speed_ups(self, *files: Path, batch: int = 1, threads: int = 1) -> list[float]:
        """Over the float model."""
        feed = {name: values[:batch].copy() for name, values in np.load(self.folder / "test.npz").items()}
        calls = [partial(session(file, threads).run, None, feed) for file in (self.model, *files)]
        return ratios(calls) if batch == 1 else ratios(calls, rounds=3, runs=1)


def present(zoo: dict[str, Entry], *names: str) -> dict[str, Entry]:
    return {name: zoo[name] for name in names if name in zoo}


class Usage(NamedTuple):
    seconds: float
    peak_mb: float


def timed(command: Sequence[object], folder: Path) -> Usage:
    """Run a command, unless `folder` shows that it has been. A miss counts as a result."""
    if not (kept := folder / "usage.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # A child starts with its parent's peak memory as its own, so a small process stands between.
        code = "import resource, subprocess, sys, time; start = time.time(); "
        code += "status = subprocess.call(sys.argv[1:], stdout=sys.stderr); "
        code += "print([time.time() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 976.6]); "
        code += "sys.exit(status not in (0, 3))"
        with (folder / "log.txt").open("w") as log:
            kept.write_bytes(subprocess.check_output([sys.executable, "-c", code, *map(str, command)], stderr=log))
    return usage(kept)


def usage(file: Path) -> Usage:
    """Of the run that wrote `file`."""
    return Usage(*json.loads(file.with_name("usage.json").read_text()))


def report(file: Path) -> dict:
    return json.loads(file.with_name("report.json").read_text())


def session(path: Path, threads: int = 1) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def ratios(calls: Sequence[Callable[[], object]], rounds: int = 11, runs: int = 3) -> list[float]:
    """The first call's time over each other's: the median over rounds in which they take turns."""

    def turn(call: Callable[[], object]) -> float:
        marks = [time.perf_counter()]
        for _ in range(runs):
            call()
            marks.append(time.perf_counter())
        return min(np.diff(marks))

    times = np.array([[turn(call) for call in calls] for _ in range(rounds)])
    return np.median(times[:, :1] / times[:, 1:], axis=0).tolist()


def run_tables(description: str, tables: dict[str, Callable[[dict[str, Entry]], list[dict[str, object]]]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("zoo", type=Path, help="the folder of models")
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; default: all")
    parser.add_argument("--models", nargs="+", help="only these models")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    given = parser.parse_args()
    folders = [model.parent for model in sorted(given.zoo.glob("*/model.onnx"))]
    zoo = {f.name: Entry(f, given.work / f.name) for f in folders if f.name in (given.models or [f.name])}
    for entry in zoo.values():
        entry.work.mkdir(parents=True, exist_ok=True)
    for name in given.tables or tables:
        print(f"\n{name}\n\n{tabulate(tables[name](zoo), 'keys', 'github', floatfmt='.3g')}", flush=True)
