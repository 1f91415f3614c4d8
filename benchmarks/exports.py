"""Real exports, as models/export_real.py writes them: the default goal on each, and a decoder at about 4.5 bits."""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from zoo import Entry, report, run_tables, session, timed, usage

import onnxmpq

DECODER, SAMPLES = "smollm2", 48


def quantized(entry: Entry, name: str, *options: object) -> Path:
    given = json.loads((entry.folder / "options.json").read_text())
    words = [word for key, value in given.items() for word in (f"--{key}", value)]
    out = entry.work / name
    words += ["--samples", SAMPLES, *options, "--out", out]
    timed([sys.executable, "-m", "onnxmpq", "quantize", entry.model, *words], out)
    return next(out.glob("*.onnx"))


def scored(entry: Entry, file: Path) -> dict[str, float]:
    """On the test feeds: the worst float output's SQNR, and the first one's KL."""
    sessions, sums, divergences = [session(path, threads=0) for path in (entry.model, file)], 0, []
    for feed in (dict(np.load(path)) for path in sorted(entry.folder.glob("test/*.npz"))):
        want, got = ([_floats(y) for y in x.run(None, feed) if _floats(y).dtype.kind == "f"] for x in sessions)
        sums += np.array([(np.square(a).sum(), np.square(a - b).sum()) for a, b in zip(want, got, strict=True)])
        log_p, log_q = (log_softmax(y[0], axis=-1) for y in (want, got))
        divergences += np.vecdot(np.exp(log_p), log_p - log_q).ravel().tolist()
    return {"SQNR dB": float(10 * np.log10(np.divide(*np.transpose(sums)).min())), "KL": float(np.mean(divergences))}


def _floats(output: object) -> np.ndarray:
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


def default_goal(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """A model that draws random numbers can only be scored under a fixed draw, by `onnxmpq compare`."""
    rows = []
    for name, entry in zoo.items():
        found = report(file := quantized(entry, "default"))
        if any("random numbers" in note for note in found["notes"]):
            quality = {
                "SQNR dB": onnxmpq.compare(entry.model, file, entry.folder / "test", samples=16)["quantized"]["sqnr_db"]
            }
        else:
            quality = scored(entry, file)
        before, after = found["float"], found["quantized"]
        rows.append(
            {
                "model": name,
                "status": found["status"],
                "size": f"{after['bytes'] / before['bytes']:.1%}",
                "SQNR dB": quality["SQNR dB"],
                "KL": quality["KL"] if found["task"] in ("classify", "next-token") else None,
                "speed-up": before["latency_ms"] / after["latency_ms"],
                "peak MB": round(usage(file).peak_mb),
            }
        )
    return rows


def four_bits(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Ours is no larger than 4.5 bits for each distinct weight."""
    entry = zoo[DECODER]
    files = {recipe: entry.peer(recipe, entry.folder / "test") for recipe in ("ort-int4", "nncf-int4")}
    weights = sum(layer["params"] for layer in report(quantized(entry, "default"))["layers"] if layer["bytes"])
    files["onnxmpq"] = quantized(entry, "four-bits", "--max-size", f"{weights * 4.5 / 8:.0f}B", "--minimize", "error")
    return [{"tool": tool, "MB": x.stat().st_size / 1e6, "KL": scored(entry, x)["KL"]} for tool, x in files.items()]


if __name__ == "__main__":
    run_tables(__doc__, {table.__name__: table for table in (default_goal, four_bits)})
