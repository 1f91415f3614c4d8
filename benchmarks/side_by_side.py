"""onnxmpq and its peers on the same cores, with 128 samples: error, size, latency, and each tool's time and memory.

It needs nncf, and aimet-onnx with onnxsim in the Python that $AIMET_PYTHON names. It draws WORK/error-by-size.svg.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import timeit

import matplotlib
import numpy as np
from accuracy import least_error
from matplotlib.figure import Figure
from zoo import SMALL_CNNS, Entry, present, report, run_tables, timed, usage

import onnxmpq
from onnxmpq.parallel import pmap

SENSITIVITY_SAMPLES = 16  # as in peers.py
STYLES = {
    "onnxmpq": "C0o",
    "ort-static": "C1s",
    "ort-dynamic": "C1D",
    "ort-int4": "C1v",
    "nncf-int8": "C2P",
    "nncf-int4": "C2X",
    "aimet-w4": "C3^",
}


def files(entry: Entry) -> dict[str, Path]:
    name = entry.folder.name
    recipes = ["ort-static", "nncf-int8", *["ort-dynamic", "ort-int4", "nncf-int4"] * entry.is_text]
    found = {recipe: entry.peer(recipe) for recipe in recipes + ["aimet-w4"] * (name in SMALL_CNNS)}
    return found | {"onnxmpq fast": entry.command("fast", "--effort", "fast"), "onnxmpq": entry.command("no-options")}


def peers(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    rows = []
    for name, entry in zoo.items():
        found = files(entry)
        running = [file for file in found.values() if entry.runs(file)]
        speed_ups = dict(zip(running, entry.speed_ups(*running), strict=True))
        for tool, file in found.items():
            seconds, peak_mb = usage(file)
            row = {"model": name, "tool": tool, "size": entry.share(file)}
            row |= {"error": entry.error(file), "speed-up": speed_ups[file]} if file in running else {}
            rows.append(row | {"tool s": round(seconds, 1), "peak MB": round(peak_mb)})
    return rows


def error_by_size(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Our least error at each size, drawn beside every other file that has been scored."""
    rows, shape = least_error(zoo), (-(-len(zoo) // 4), 4)
    figure = Figure((14, 3.3 * shape[0]), layout="constrained")
    for index, (name, entry) in enumerate(zoo.items()):
        axes = figure.add_subplot(*shape, index + 1, title=name, yscale="log", xlabel="MB", ylabel="error")
        for kept in sorted(entry.work.glob("*/model.error.txt")):
            tool = "onnxmpq" if kept.with_name("report.json").exists() else kept.parent.name
            point = kept.with_name("model.onnx").stat().st_size / 1e6, float(kept.read_text())
            axes.plot(*point, STYLES[tool], label=tool)
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=[lines[tool] for tool in STYLES if tool in lines], loc="outside upper center", ncols=7)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(entry.work.parent / "error-by-size.svg", metadata={"Date": None})
    return rows


def serving(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Speed-up over float, ours beside that of onnxruntime's own int8 file."""
    rows = []
    for name, entry in zoo.items():
        both = entry.command("no-options"), entry.peer("ort-dynamic" if entry.is_text else "ort-static")
        found = report(both[0])
        row = {"model": name, "predicted": found["float"]["latency_ms"] / found["predicted"]["latency_ms"]}
        for batch, threads in (1, 2), (32, 1), (32, 2):
            speed_ups = entry.speed_ups(*both, batch=batch, threads=threads)
            row[f"batch {batch}, {threads} thread(s)"] = "{:.2f} / {:.2f}".format(*speed_ups)
        rows.append(row)
    return rows


def sensitivity(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Milliseconds for each layer and format, on the same number of samples."""
    rows = []
    for name in present(zoo, *SMALL_CNNS):
        found = onnxmpq.diagnose(zoo[name].model, zoo[name].data, samples=SENSITIVITY_SAMPLES)
        ours = found["seconds"] / sum(len(layer["sensitivity"]) for layer in found["layers"])
        theirs = float(zoo[name].peer("aimet-sensitivity").read_text())
        rows.append({"model": name, "ours": 1e3 * ours, "AIMET's": 1e3 * theirs, "ratio": theirs / ours})
    return rows


def cores(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """The gain from a second core, beside that of matrix products."""
    everyone, matrix = os.sched_getaffinity(0), np.ones((1024, 1024), np.float32)
    entries, seconds = present(zoo, "resnet18", "resnet50", "minilm"), {}
    for count in 1, 2:
        os.sched_setaffinity(0, sorted(everyone)[:count])
        start = time.perf_counter()
        list(pmap(lambda _: (matrix @ matrix).sum(), range(100)))
        seconds["matrix products", count] = time.perf_counter() - start
        seconds |= {(name, count): usage(entry.command(f"cores-{count}")).seconds for name, entry in entries.items()}
    os.sched_setaffinity(0, everyone)
    jobs = ["matrix products", *entries]
    return [
        {"job": x, "1 core s": seconds[x, 1], "2 cores s": seconds[x, 2], "gain": seconds[x, 1] / seconds[x, 2]}
        for x in jobs
    ]


def commands(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Seconds of each command in a process of its own, and of its function in this one, which has its imports."""
    rows = []
    for name, entry in zoo.items():
        with tempfile.TemporaryDirectory() as folder:
            model, data, scratch = entry.model, entry.data, Path(folder)
            given, registry, fast = ["--data", data, "--samples", 128], scratch / "registry", ["--effort", "fast"]
            ours, shape = scratch / "quantize" / "model.onnx", {key: x.shape for key, x in entry.example().items()}
            shapes = [f"--shape={key}={'x'.join(map(str, sides))}" for key, sides in shape.items()]
            pairs = {
                "quantize": (
                    [model, *given, "--no-cache", "--registry", registry, "--name", "model", "--out", ours.parent],
                    partial(onnxmpq.quantize, model, data, samples=128, cache=False),
                ),
                "inspect": ([model, *shapes], partial(onnxmpq.inspect, model, shape=shape)),
                "diagnose": ([model, *given, "--out", scratch], partial(onnxmpq.diagnose, model, data, samples=128)),
                "compare": ([model, ours, *given], partial(onnxmpq.compare, model, ours, data, samples=128)),
                "sweep": (
                    [model, *given, *fast, "--no-cache", "--out", scratch],
                    partial(onnxmpq.sweep, model, data, samples=128, effort="fast", cache=False),
                ),
                "targets profile": (
                    [model, *shapes, "--out", scratch / "a.toml"],
                    partial(onnxmpq.profile, [model], scratch / "b.toml", shape=shape),
                ),
                "registry get": (
                    ["model", "--registry", registry, "--out", scratch / "a"],
                    partial(onnxmpq.get_release, registry, "model", scratch / "b"),
                ),
                "audit": (["--registry", registry, *given], partial(onnxmpq.audit, registry, data, samples=128)),
            }
            row: dict[str, object] = {"model": name}
            for command, (words, function) in pairs.items():
                line = [sys.executable, "-m", "onnxmpq", *command.split(), *words]
                seconds = timed(line, scratch / "usage" / command).seconds
                row[command] = f"{seconds:.1f} / {timeit(function, number=1):.1f}"
        rows.append(row)
    return rows


if __name__ == "__main__":
    run_tables(
        __doc__, {table.__name__: table for table in (peers, error_by_size, serving, sensitivity, cores, commands)}
    )
