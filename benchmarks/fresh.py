"""How often "met" holds on inputs that the run never saw.

    python benchmarks/fresh.py FOLDER --max-drop 0.5 --samples 48 128 512

FOLDER has model.onnx, calib.npz and test.npz, and the model gives class scores. Each seed draws other samples.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from zoo import BATCH, session

import onnxmpq

TOLERANCE = 1.1


def scores(model: Path, test: dict[str, np.ndarray]) -> np.ndarray:
    run, count = session(model).run, len(next(iter(test.values())))
    batch = max(BATCH, count // 64)
    feeds = ({name: x[start : start + batch] for name, x in test.items()} for start in range(0, count, batch))
    return log_softmax(np.concatenate([run(None, feed)[0] for feed in feeds]), axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-drop", type=float)
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--samples", type=int, nargs="+", default=[48, 128, 512], help="taken in turn")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--target", default="cpu")
    given = vars(parser.parse_args())
    folder, counts, seeds = given.pop("folder"), given.pop("samples"), given.pop("seeds")
    model, test = folder / "model.onnx", dict(np.load(folder / "test.npz"))
    want, rows, start = scores(model, test), [], time.perf_counter()
    for seed in range(seeds):
        options = given | {"seed": seed, "samples": counts[seed % len(counts)], "minimize": "size", "cache": False}
        result = onnxmpq.quantize(model, folder / "calib.npz", **options)
        got = scores(result.path, test)
        drop, error = 100 * np.mean(got.argmax(-1) != want.argmax(-1)), np.vecdot(np.exp(want), want - got).mean()
        share = error / given["max_error"] if given["max_drop"] is None else drop / given["max_drop"]
        rows.append((result.met, share, result.report.quantized.bytes / result.report.float_model.bytes))
    met, shares, sizes = np.array(rows).T
    print("Fresh value over the limit, by seed:", " ".join(f"{share:.2f}" for share in shares))
    print(
        f"{met.sum():.0f} of {seeds} met, of which {np.sum((shares > TOLERANCE) * met):.0f} are over {TOLERANCE}× the "
        f"limit; median size {np.median(sizes):.1%}; {(time.perf_counter() - start) / seeds:.0f} s a run"
    )


if __name__ == "__main__":
    main()
