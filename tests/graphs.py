"""Small models in ONNX's text syntax, and onnxruntime as the oracle for what they compute."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import onnxmpq

# isort: split
import onnxruntime as ort

from onnxmpq.graph.load import load
from onnxmpq.graph.save import save
from onnxmpq.ops.normalise import normalise


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def build(text, opset=17, **weights):
    """A weight given as a shape is random, and scaled to keep the variance."""
    imports = f'"" : {opset}' + "".join(f', "{d}" : 1' for d in ("com.microsoft", "ai.onnx.ml") if d in text)
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for seed, (name, value) in enumerate(weights.items()):
        if isinstance(value, tuple):
            fan_in = 16 if len(value) == 1 else value[0] if len(value) == 2 else np.prod(value[1:])
            value = normal(*value, seed=seed + 1) * np.float32(fan_in**-0.5)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = node.name or f"make_{node.output[0]}"
    return model


def cnn():
    return build(
        """cnn (float[batch, 8, 12, 12] x) => (float[batch, 10] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, wa, ba)
            a1 = Relu (a)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a1)
            d = Conv <pads = [1, 1, 1, 1], group = 32> (p, wd, bd)
            d1 = Relu (d)
            b = Conv <pads = [1, 1, 1, 1]> (d1, wb, bb)
            s = Add (b, p)
            s1 = Relu (s)
            c = Conv (s1, wc, bc)
            g = GlobalAveragePool (c)
            f = Flatten (g)
            y = Gemm <transB = 1> (f, wy, by)
        }""",
        **{"wa": (32, 8, 3, 3), "wd": (32, 1, 3, 3), "wb": (32, 32, 3, 3), "wc": (128, 32, 1, 1), "wy": (10, 128)},
        **{"ba": (32,), "bd": (32,), "bb": (32,), "bc": (128,), "by": (10,)},
    )


def transformer():
    """A masked decoder whose table is stored twice, and whose normalisations have outlier channels."""
    table, gain = normal(300, 128) / 8, np.where(np.arange(128) % 50 == 3, 30, 1).astype(np.float32)
    return build(
        """transformer (int64[batch, time] ids) => (float[batch, time, 300] y) {
            e = Gather (table, ids)
            n = LayerNormalization (e, gain, shift)
            q = MatMul (n, wq)
            v = MatMul (n, wv)
            k = Transpose <perm = [0, 2, 1]> (v)
            scores = MatMul (q, k)
            scaled = Mul (scores, tenth)
            size = Shape <start = 1> (scores)
            wall = ConstantOfShape <value = float[1] {-inf}> (size)
            future = Trilu (wall, one)
            masked = Add (scaled, future)
            p = Softmax (masked)
            mixed = MatMul (p, v)
            r = Add (mixed, e)
            m = LayerNormalization (r, gain, shift)
            u = MatMul (m, wu)
            u1 = Add (u, bu)
            h = Tanh (u1)
            y = MatMul (h, head)
        }""",
        **{name: normal(128, 128, seed=i) / 11 / gain[:, None] for i, name in enumerate(("wq", "wv", "wu"))},
        **{"table": table, "head": table.T, "gain": gain, "shift": (128,), "bu": (128,)},
        **{"tenth": np.float32(0.1), "one": np.int64(1)},
    )


def mlp(opset=17):
    text = """mlp (float[batch, 128] x) => (float[batch, 32] y) {
        a = Gemm (x, wa, ba)
        h = Relu (a)
        b = MatMul (h, wb)
        y = Add (b, bb)
    }"""
    return build(text, opset, wa=(128, 256), ba=(256,), wb=(256, 32), bb=(32,))


def inputs_for(model, count, seed=0):
    value = model.graph.input[0]
    if value.name == "ids":
        return {"ids": np.random.default_rng(seed).integers(0, 300, (count, 9))}
    return {value.name: normal(count, *(d.dim_value for d in value.type.tensor_type.shape.dim[1:]), seed=seed)}


def loaded(model, normalised=True):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "model.onnx")
        found = load(path).model
    return normalise(found) if normalised else found


def as_proto(model):
    if isinstance(model, onnx.ModelProto):
        return model
    with tempfile.TemporaryDirectory() as folder:
        save(model, path := Path(folder) / "model.onnx")
        return onnx.load(path)


def session_of(model, optimise=True, save_to=""):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 3, 1, save_to
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(as_proto(model).SerializeToString(), options)


def run(model, feed, optimise=True):
    """The first output."""
    return session_of(model, optimise).run(None, feed)[0]


def optimised_nodes(model):
    """What is left once onnxruntime has optimised the graph."""
    with tempfile.TemporaryDirectory() as folder:
        session_of(model, save_to=(path := f"{folder}/optimised.onnx"))
        return list(onnx.load(path).graph.node)


def kernels(model):
    return Counter(node.op_type for node in optimised_nodes(model))


def sqnr_db(want, got):
    return 10 * np.log10(np.square(want, dtype=float).sum() / (np.square(got - want, dtype=float).sum() + 1e-30))


def in_formats(model, folder, formats, target="cpu", integer_ops=(), **options):
    """The result of replaying an allocation. `formats` is one for all layers, or a dict with a default under "*"."""
    formats = {"*": formats} if isinstance(formats, str) else formats
    layers = onnxmpq.inspect(
        model, target="nvidia-t4", shape={"ids": (1, 9)} if "ids" in str(model.graph.input) else None
    )
    chosen = {x["name"]: formats.get(x["name"]) or formats.get(x["kind"]) or formats["*"] for x in layers["layers"]}
    content = {"format": 1, "layers": chosen, "integer_ops": dict.fromkeys(integer_ops, 8)}
    (path := folder / "by-hand.json").write_text(json.dumps(content))
    options = {"max_error": 100, "max_latency": "1000s"} | options
    return onnxmpq.quantize(model, inputs_for(model, 48), allocation=path, target=target, **options)
