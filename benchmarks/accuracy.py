"""Error, size and speed on the cpu target, and what each step of recovery adds."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from scipy.stats import spearmanr
from zoo import SMALL_CNNS, Entry, present, ratios, run_tables, session

import onnxmpq
from onnxmpq.problem import plan

SIZES = {
    "resnet18": ["13%", "10%"],
    "resnet50": ["13%"],
    "mobilenetv2": ["14%", "11%"],
    "efficientnet_b0": ["18%"],
    "distilbert": ["17%", "13%"],
    "minilm": ["16%", "12.5%"],
    "distilgpt2": ["9%"],
}
OTHER_SIZES = ["14%"]
ABLATED = {"mobilenetv2": "11%", "minilm": "12.5%"}
LOADED = ("resnet18", "mobilenetv2", "minilm", "distilgpt2")


def _row(entry: Entry, file: Path) -> dict[str, object]:
    return {
        "model": entry.folder.name,
        "size": entry.share(file),
        "error": entry.error(file),
        "speed-up": entry.speed_ups(file)[0],
    }


def least_error(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    runs = [(entry, size) for name, entry in zoo.items() for size in SIZES.get(name, OTHER_SIZES)]
    return [_row(entry, entry.quantized(task=entry.task, max_size=size, minimize="error")) for entry, size in runs]


def fast(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    entries = present(zoo, *SMALL_CNNS).values()
    return [_row(entry, entry.quantized(max_size="14%", effort="fast")) for entry in entries]


def ablation(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """Each column adds one step to the one before it."""
    rows = []
    for name in present(zoo, *ABLATED):
        entry, fixed = zoo[name], {"bits": (2, 3, 4, 5, 6, 7, 8)}
        common = {"task": entry.task, "max_size": ABLATED[name], "minimize": "error"}
        files = {
            "uniform, nearest": entry.quantized(**common, effort="fast", search="uniform"),
            "mixed": entry.quantized(**common, effort="fast"),
        }
        with patch.object(plan, "RESCALE_BITS_FOR_SIZE", None):
            files["compensated"] = entry.quantized(**common, **fixed, effort="default")
        files |= {"rescaled": entry.quantized(**common, **fixed), "coded": entry.quantized(**common)}
        rows.append({"model": name, "size": ABLATED[name], **{step: entry.error(file) for step, file in files.items()}})
    return rows


def loading(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    """The time to create a session over the float model's, in turns; and the peak of a process that creates one."""
    code = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]); "
    code += "print(int([line for line in open('/proc/self/status') if 'VmHWM' in line][0].split()[1]) // 1000)"
    rows = []
    for name, entry in present(zoo, *LOADED).items():
        files = {
            "float": entry.model,
            "no options": entry.command("no-options"),
            "fixed widths": entry.quantized(max_size="14%", effort="fast"),
            "coded": entry.quantized(task=entry.task, max_size=SIZES[name][-1], minimize="error"),
        }
        gains = [1, *ratios([partial(session, file) for file in files.values()], rounds=5, runs=1)]
        peaks = [int(subprocess.check_output([sys.executable, "-c", code, file])) for file in files.values()]
        cells = (f"{1 / gain:.2f}×, {peak} MB" for gain, peak in zip(gains, peaks, strict=True))
        rows.append({"model": name, **dict(zip(files, cells, strict=True))})
    return rows


def diagnosis(zoo: dict[str, Entry]) -> list[dict[str, object]]:
    rows = []
    for name in present(zoo, *SMALL_CNNS):
        both = [
            onnxmpq.diagnose(zoo[name].model, zoo[name].data, method=m, samples=32) for m in ("gradient", "measured")
        ]

        def agreement(*columns: str, both: list = both) -> float:
            return spearmanr(*([x["sensitivity"][c] for x in found["layers"] for c in columns] for found in both))[0]

        correlations = {
            "Spearman, all": agreement(*both[0]["layers"][0]["sensitivity"]),
            "w4": agreement("w4"),
            "a8": agreement("a8"),
        }
        rows.append({"model": name, **correlations, "gradient s": both[0]["seconds"], "measured s": both[1]["seconds"]})
    return rows


if __name__ == "__main__":
    run_tables(__doc__, {table.__name__: table for table in (least_error, fast, ablation, loading, diagnosis)})
