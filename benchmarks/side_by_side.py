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

import numpy as np
from matplotlib.figure import Figure
from zoo import SMALL_CNNS, Entry, present, report, run_tables, timed, usage

import onnxmpq
from onnxmpq.parallel import pmap

SENSITIVITY_SAMPLES = 16  # as in peers.py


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
    _draw(zoo)
    return rows


def _draw(zoo: dict[str, Entry]) -> None:
    """Our points are all the files that these benchmarks have scored."""
    figure = Figure((14, 3.2 * -(-len(zoo) // 4)), layout="constrained")
    for index, (name, entry) in enumerate(zoo.items()):
        axes = figure.add_subplot(
            -(-len(zoo) // 4), 4, index + 1, title=name, yscale="log", xlabel="MB", ylabel="error"
        )
        for kept in sorted(entry.work.glob("*/model.error.txt")):
            point = kept.with_name("model.onnx").stat().st_size / 1e6, float(kept.read_text())
            is_ours = kept.with_name("report.json").exists()
            axes.plot(*point, "o" if is_ours else "x", color="#1769c4" if is_ours else "#57626e")
            axes.annotate(
                "" if is_ours else kept.parent.name, point, (-4, 3), textcoords="offset points", ha="right", size=8
            )
        axes.set_xlim(left=0)
    figure.suptitle("Error against size. Dots are onnxmpq's files; lower and further left is better.")
    figure.savefig(entry.work.parent / "error-by-size.svg", metadata={"Date": None})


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
    run_tables(__doc__, {table.__name__: table for table in (peers, serving, sensitivity, cores, commands)})
