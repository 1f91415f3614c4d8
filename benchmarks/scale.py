"""How time and memory grow, on generated stacks of residual MLP blocks.

python benchmarks/scale.py WORK [samples] [nodes] [gigabytes]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from tabulate import tabulate
from zoo import report, timed

TOKENS = 16
RUNS = {  # blocks, width and samples
    "samples": [(8, 512, 100), (8, 512, 1000)],
    "nodes": [(40, 64, 128), (400, 64, 128)],
    "gigabytes": [(9, 2048, 32), (90, 2048, 32)],
}


def generate(folder: Path, blocks: int, width: int, samples: int) -> None:
    """The weights go straight to an external file, so that any size can be made."""
    rng, nodes, weights, make = np.random.default_rng(0), [], [], onnx.helper.make_node
    with (folder / "weights.bin").open("wb") as file:
        for i in range(blocks):
            for name, gain in (f"up{i}", 1), (f"down{i}", blocks**-0.5):
                values = rng.standard_normal((width, width), np.float32) * np.float32(gain * width**-0.5)
                tensor = onnx.numpy_helper.from_array(values, name)
                onnx.external_data_helper.set_external_data(tensor, "weights.bin", file.tell(), values.nbytes)
                file.write(tensor.raw_data)
                tensor.ClearField("raw_data")
                weights.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
            nodes += [make("MatMul", [f"x{i}", f"up{i}"], [f"a{i}"]), make("Tanh", [f"a{i}"], [f"b{i}"])]
            nodes += [make("MatMul", [f"b{i}", f"down{i}"], [f"c{i}"]), make("Add", [f"c{i}", f"x{i}"], [f"x{i + 1}"])]
    first, last = (onnx.helper.make_tensor_value_info(f"x{i}", 1, ["n", TOKENS, width]) for i in (0, blocks))
    graph = onnx.helper.make_graph(nodes, "stack", [first], [last], weights)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 17)])
    (folder / "float.onnx").write_bytes(model.SerializeToString())
    np.save(folder / "data.npy", rng.standard_normal((samples, TOKENS, width), np.float32))


def measured(work: Path, blocks: int, width: int, samples: int) -> dict[str, object]:
    (folder := work / f"{blocks}x{width}x{samples}").mkdir(parents=True, exist_ok=True)
    if not (folder / "data.npy").exists():
        generate(folder, blocks, width, samples)
    words = ["quantize", folder / "float.onnx", "--data", folder / "data.npy", "--no-cache", "--out", folder / "out"]
    seconds, peak_mb = timed([sys.executable, "-m", "onnxmpq", *words], folder / "out")
    found = report(folder / "out" / "model.onnx")
    sizes = {"nodes": 4 * blocks, "samples": samples, "model MB": round(found["float"]["bytes"] / 1e6)}
    return sizes | {"status": found["status"], "seconds": round(seconds, 1), "peak MB": round(peak_mb)}


if __name__ == "__main__":
    for name in sys.argv[2:] or RUNS:
        print(tabulate([measured(Path(sys.argv[1]), *run) for run in RUNS[name]], "keys", "github"), "\n", flush=True)
