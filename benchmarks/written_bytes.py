"""Record the bytes that a spread of models, budgets and modelled targets give, to show that a change alters none.

    python benchmarks/written_bytes.py before.json              # records
    python benchmarks/written_bytes.py before.json              # later: compares, and exits with 1 on a difference
    python benchmarks/written_bytes.py before.json MODEL DATA   # for a model of your own

The last bits of a result depend on the CPU and the libraries, so a record holds only where it was made.
"""

import json
import sys
import tempfile
import tomllib
from pathlib import Path

import tomli_w

import onnxmpq

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import graphs  # noqa: E402

MODELLED_CPU = "modelled-cpu"  # every format and workaround of `cpu`, with costs that no clock moves
USUAL = [
    (MODELLED_CPU, {}),
    (MODELLED_CPU, {"max_size": "14%", "minimize": "error"}),
    ("ethos-u", {"effort": "fast"}),
]
UNUSUAL = [
    (MODELLED_CPU, {"max_error": 0.02, "minimize": "size"}),
    (MODELLED_CPU, {"max_size": "45%"}),
    (MODELLED_CPU, {"max_size": "1%", "effort": "fast"}),
    (MODELLED_CPU, {"max_error": 1e-5}),
    (MODELLED_CPU, {"max_size": "16%", "search": "uniform", "calibrator": "kl"}),
    ("raspberry-pi-5", {"bits": [3, 5], "max_drop": 10}),
    ("nvidia-h100", {"max_error": 0.05}),
    ("qualcomm-htp", {"max_latency": "90%", "minimize": "energy"}),
    ("bismo-edge", {"max_latency": "12%", "max_size": "30%", "minimize": "error"}),
]


def modelled_cpu(folder):
    cpu, board = (tomllib.loads((ROOT / "hw_targets" / f"{x}.toml").read_text()) for x in ("cpu", "raspberry-pi-5"))
    for kernel in cpu["kernels"]:
        kernel["tops"] = board["costs"]["float_tops"] * (1 if kernel["activations"] == "float" else 3)
    (path := folder / f"{MODELLED_CPU}.toml").write_text(tomli_w.dumps(cpu | {"costs": board["costs"]}))
    return path


def cases(arguments):
    if arguments:
        yield from ((arguments[0], *arguments, target, options | {"samples": 32}) for target, options in USUAL)
        return
    for make in graphs.cnn, graphs.transformer, graphs.mlp:
        given = make.__name__, make(), graphs.inputs_for(make(), 64)
        yield from ((*given, *case) for case in USUAL + UNUSUAL)
    for search in "evoq", "haq", "quide":
        yield *given, "raspberry-pi-5", {"search": search, "max_size": "18%", "effort": "fast"}
    yield *given, "raspberry-pi-5", {"bits": [3], "effort": "max", "samples": 16, "max_error": 1}
    demo = "demo", ROOT / "models/demo/model.onnx", ROOT / "models/demo/digits.npz"
    yield from ((*demo, target, options | {"samples": 96}) for target, options in USUAL)


def main(record, *arguments):
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        targets = {MODELLED_CPU: modelled_cpu(Path(folder))}
        for name, model, data, target, options in cases(arguments):
            report = onnxmpq.quantize(model, data, target=targets.get(target, target), cache=False, **options).report
            found[f"{name} {target} {options}"] = [report.provenance.model_sha256, report.status, report.would_do]
    if not Path(record).exists():
        Path(record).write_text(json.dumps(found, indent=1))
    changed = [case for case, recorded in json.loads(Path(record).read_text()).items() if found.get(case) != recorded]
    print(*changed, f"{len(found) - len(changed)} of {len(found)} are as recorded", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
