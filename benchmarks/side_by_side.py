"""onnxmpq and its peers on the same cores, with 128 samples: error, size, latency, and each tool's time and memory.

It needs nncf, and aimet-onnx with onnxsim in the Python that $AIMET_PYTHON names. It draws WORK/error-by-size.svg.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from zoo import Entry, run_tables, timed, usage

import onnxmpq
from onnxmpq.parallel import pmap

SMALL_CNNS = "resnet18", "mobilenetv2"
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
        for (tool, file), speed_up in zip(found.items(), entry.speed_ups(*found.values()), strict=True):
            seconds, peak_mb = usage(file)
            quality = {"size": entry.share(file), "error": entry.error(file), "speed-up": speed_up}
            rows.append({"model": name, "tool": tool, **quality, "tool s": round(seconds), "peak MB": round(peak_mb)})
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
        row: dict[str, object] = {"model": name}
        for batch, threads in (1, 2), (32, 1), (32, 2):
            found = entry.speed_ups(*both, batch=batch, threads=threads)
            row[f"batch {batch}, {threads} thread(s)"] = "{:.2f} / {:.2f}".format(*found)
        rows.append(row)
    return rows


def sensitivity(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Milliseconds for each layer and format, on the same number of samples."""
    rows = []
    for name in (name for name in SMALL_CNNS if name in zoo):
        found = onnxmpq.diagnose(zoo[name].model, zoo[name].data, samples=SENSITIVITY_SAMPLES)
        ours = found["seconds"] / sum(len(layer["sensitivity"]) for layer in found["layers"])
        theirs = float(zoo[name].peer("aimet-sensitivity").read_text())
        rows.append({"model": name, "ours": 1e3 * ours, "AIMET's": 1e3 * theirs, "ratio": theirs / ours})
    return rows


def cores(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """The gain from a second core, beside that of matrix products."""
    everyone, matrix = os.sched_getaffinity(0), np.ones((1024, 1024), np.float32)
    entries, seconds = {name: zoo[name] for name in SMALL_CNNS if name in zoo}, {}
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
    """Seconds of each other command."""
    rows = []
    for name, entry in zoo.items():
        data, row = ["--data", entry.data, "--samples", 128], {"model": name}
        lines = {
            "inspect": [entry.model],
            "diagnose": [entry.model, *data, "--out", entry.work / "diagnose"],
            "compare": [entry.model, entry.command("no-options"), *data],
            "sweep": [entry.model, *data, "--no-cache", "--out", entry.work / "sweep"],
        }
        for command, words in lines.items():
            row[command] = timed([sys.executable, "-m", "onnxmpq", command, *words], entry.work / command).seconds
        rows.append(row)
    return rows


if __name__ == "__main__":
    run_tables(__doc__, {table.__name__: table for table in (peers, serving, sensitivity, cores, commands)})
