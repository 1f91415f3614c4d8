"""Quality goals, their intervals, the most effort, the cache and the audit.

`intervals` needs a labels.npy for test.npz.
"""

import tempfile

import numpy as np
from zoo import BATCH, Entry, present, report, run_tables, session, usage

import onnxmpq

SEEDS, VALIDATION = 5, 96


def smallest(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    entries = present(zoo, "resnet18", "mobilenetv2", "distilgpt2")
    files = {name: entry.quantized(max_error=0.05, minimize="size") for name, entry in entries.items()}
    return [{"model": name, "MB": x.stat().st_size / 1e6, "error": zoo[name].error(x)} for name, x in files.items()]


def intervals(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Each seed validates on its own draw of the labelled inputs, and is then scored on all the others."""
    rows = []
    for name, entry in present(zoo, "distilbert", "resnet50").items():
        test, labels = dict(np.load(entry.folder / "test.npz")), np.load(entry.folder / "labels.npy")

        def correct(file: object, test: dict = test, labels: np.ndarray = labels) -> np.ndarray:
            run, starts = session(file, threads=0).run, range(0, len(labels), BATCH)
            scores = [run(None, {key: x[i : i + BATCH] for key, x in test.items()})[0] for i in starts]
            return np.concatenate(scores).argmax(1) == labels

        floats = correct(entry.model)
        for seed in range(SEEDS):
            seen, unseen = np.split(np.random.default_rng(seed).permutation(len(labels)), [VALIDATION])
            given = {"val_data": {key: x[seen] for key, x in test.items()}, "labels": labels[seen]}
            result = onnxmpq.quantize(entry.model, entry.data, **given, max_drop=1, seed=seed, samples=VALIDATION)
            drop = 100 * (floats[unseen].mean() - correct(result.path)[unseen].mean())
            interval = "{:.1f} to {:.1f}".format(*result.report.intervals["drop"])
            rows.append({"model": name, "seed": seed, "met": result.met, "interval": interval, "unseen drop": drop})
            print(rows[-1], flush=True)
    return rows


def most_effort(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    entry, rows = zoo["mobilenetv2"], []
    for effort in "default", "max":
        options = "--max-size", "11%", "--minimize", "error", "--effort", effort, "--time-budget", "15m"
        file = entry.command(f"effort-{effort}", *options, samples=256)
        steps = [f"{x['step']} {x['error_after']:.3f}" for x in report(file)["recovery"] if x["kept"]]
        rows.append({"effort": effort, "error": entry.error(file), "s": usage(file).seconds, "kept": ", ".join(steps)})
    return rows


def second_budget(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    rows = []
    for name, entry in present(zoo, "resnet18", "mobilenetv2", "minilm").items():
        with tempfile.TemporaryDirectory() as cache:
            first, second = (
                usage(entry.command(f"budget-{size}", "--max-size", f"{size}%", "--cache", cache, samples=256)).seconds
                for size in (20, 17)
            )
        rows.append({"model": name, "first s": first, "second s": second, "ratio": first / second})
    return rows


def audit(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Three fresh samples of the test inputs, and the same with twice the contrast, or with noise."""
    rows = []
    for name, entry in present(zoo, "resnet18", "mobilenetv2").items():
        (images,) = np.load(entry.folder / "test.npz").values()
        noise = np.random.default_rng(0).standard_normal(images.shape, np.float32)
        with tempfile.TemporaryDirectory() as registry:
            onnxmpq.quantize(entry.model, entry.data, registry=registry)
            for kind, data in {"fresh": images, "contrast": 2 * images, "noise": images + noise}.items():
                found = [onnxmpq.audit(registry, part)["status"] for part in np.array_split(data, 3)]
                rows.append({"model": name, "data": kind, "alerts": f"{found.count('alert')} of 3"})
    return rows


if __name__ == "__main__":
    run_tables(__doc__, {x.__name__: x for x in (smallest, intervals, most_effort, second_budget, audit)})
