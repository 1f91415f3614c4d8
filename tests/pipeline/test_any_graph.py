"""Seeded random graphs: whatever is built, the file is valid, keeps the interface, keeps its word, and replays."""

import numpy as np
import onnx
import pytest
from graphs import build, normal, session_of, sqnr_db

import onnxmpq

# Each block takes {x}, which is [n, 8, 32], to {y}. @ stands for a prefix of its own.
BLOCKS = {
    "dense": ("@m = MatMul ({x}, @w) {y} = Add (@m, @b)", {"w": (32, 32), "b": (32,)}),
    "gated": ("@m = MatMul ({x}, @w) @s = Sigmoid (@m) {y} = Mul (@s, {x})", {"w": (32, 32)}),
    "tied": ("@t = Transpose (tied) @m = MatMul ({x}, tied) @r = Relu (@m) {y} = MatMul (@r, @t)", {}),
    "conv": ("@c = Conv <pads = [1, 1]> ({x}, @w, @b) {y} = Relu (@c)", {"w": (8, 8, 3), "b": (8,)}),
    "residual": (
        "@c = Conv <pads = [4, 0], group = 8, dilations = [2]> ({x}, @w) @d = Conv (@c, @v) {y} = Add (@d, {x})",
        {"w": (8, 1, 3), "v": (8, 8, 1)},
    ),
    "up and down": (
        "@u = ConvTranspose <strides = [2]> ({x}, @w) {y} = MaxPool <kernel_shape = [2], strides = [2]> (@u)",
        {"w": (8, 8, 2)},
    ),
    "halves": (
        "@a, @b = Split <axis = 1> ({x}) @c = Conv (@a, @w) {y} = Concat <axis = 1> (@b, @c)",
        {"w": (4, 4, 1)},
    ),
    "attention": (
        "@q = MatMul ({x}, @w) @k = Transpose <perm = [0, 2, 1]> ({x}) @s = MatMul (@q, @k) @e = Mul (@s, small) "
        "@p = Softmax (@e) {y} = MatMul (@p, {x})",
        {"w": (32, 32)},
    ),
    "norm": ("@n = LayerNormalization ({x}, @g) {y} = MatMul (@n, @w)", {"g": (32,), "w": (32, 32)}),
    "half": (
        "@h = Cast <to = 10> ({x}) @v = Cast <to = 10> (@w) @m = MatMul (@h, @v) {y} = Cast <to = 1> (@m)",
        {"w": (32, 32)},
    ),
    "einsum": ('{y} = Einsum <equation = "nij,jk->nik"> ({x}, @w)', {"w": (32, 32)}),
    "contrib": ("@m = com.microsoft.FusedMatMul <transB = 1> ({x}, @w) {y} = com.microsoft.Gelu (@m)", {"w": (32, 32)}),
    "lstm": (
        "@t = Transpose <perm = [1, 0, 2]> ({x}) @o = LSTM <hidden_size = 32> (@t, @w, @r) @s = Squeeze (@o, one) "
        "{y} = Transpose <perm = [1, 0, 2]> (@s)",
        {"w": normal(1, 128, 32) / 6, "r": normal(1, 128, 32, seed=1) / 6},
    ),
    "if": (
        "{y} = If <then_branch = a () => (float[n, 8, 32] @p) {{ @p = MatMul ({x}, @w) }}, "
        "else_branch = b () => (float[n, 8, 32] @q) {{ @q = Neg ({x}) }}> (yes)",
        {"w": (32, 32)},
    ),
    "loop": (
        "{y} = Loop <body = b (int64 @i, bool @c, float[n, 8, 32] @h) => (bool @d, float[n, 8, 32] @o) "
        "{{ @d = Identity (@c) @m = MatMul (@h, @w) @o = Tanh (@m) }}> (two, yes, {x})",
        {"w": (32, 32)},
    ),
    "scan": (
        "{y} = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], "
        "body = b (float[n, 32] @h) => (float[n, 32] @o) {{ @o = Gemm (@h, @w) }}> ({x})",
        {"w": (32, 32)},
    ),
    "empty": (
        "@e = Slice ({x}, one, one, one) @m = MatMul (@e, @w) {y} = Concat <axis = 1> (@m, {x})",
        {"w": (32, 32)},
    ),
}
SHARED = {"tied": (32, 64), "small": np.float32(0.1), "one": np.array([1]), "two": np.array(2), "yes": np.array(True)}
OPTIONS = [
    {},
    {"effort": "fast", "max_error": 0.003},
    {"max_error": 0.02, "minimize": "size"},
    {"max_error": 0.01, "target": "raspberry-pi-5", "minimize": "size", "effort": "max"},
    {"target": "nvidia-a100"},
]


def random_model(seed):
    rng, lines, weights = np.random.default_rng(seed), [], dict(SHARED)
    kinds = [list(BLOCKS)[seed % len(BLOCKS)], *rng.choice(list(BLOCKS), 3)]
    for index, (text, own) in enumerate(BLOCKS[kind] for kind in rng.permutation(kinds)):
        lines.append(text.format(x=f"x{index}", y=f"x{index + 1}").replace("@", f"b{index}"))
        weights |= {f"b{index}{name}": value for name, value in own.items()}
    batch, side = rng.choice(["n", "2"]), f"x{rng.integers(1, 4)}"
    outputs = f"float[{batch}, 8, 32] x4, float[{batch}, 8, 32] {side}"
    return build(f"g (float[{batch}, 8, 32] x0) => ({outputs}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("seed", range(len(BLOCKS) + 3))
def test_any_graph(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxmpq.tune.refinement.EPOCHS", 1)
    monkeypatch.setattr("onnxmpq.tune.refinement.VARIATIONS", 2)
    model, options, data = random_model(seed), OPTIONS[seed % len(OPTIONS)], normal(64, 8, 32, seed=seed)
    result = onnxmpq.quantize(model, data, **options)
    written = result.model
    onnx.checker.check_model(written, full_check=True)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)

    feeds = [{"x0": x} for x in normal(32, 2, 8, 32, seed=99)]
    want, got = (np.array([session.run(None, feed) for feed in feeds]) for session in map(session_of, (model, written)))
    ratios = [10 ** (-sqnr_db(want[:, output], got[:, output]) / 10) for output in (0, 1)]
    assert np.mean(ratios) < 1.4 * options["max_error"] if "max_error" in options else max(ratios) < 10**-2.15

    target, allocation = options.get("target", "cpu"), result.path.with_name("allocation.json")
    again = onnxmpq.quantize(model, data, allocation=allocation, target=target, cache=False)
    assert again.path.read_bytes() == result.path.read_bytes()


def test_a_model_that_draws_random_numbers_is_judged_under_one_draw_and_still_draws():
    text = """g (float[1, 64] x) => (float[1, t, 64] y) {
        noise = RandomNormalLike (x)
        h = MatMul (x, w)
        noisy = Add (h, noise)
        size = ReduceL2 <axes = [1], keepdims = 0> (noisy)
        frames = Ceil (size)
        count = Cast <to = 7> (frames)
        shape = Concat <axis = 0> (one, count, one)
        repeated = Expand (noisy, shape)
        y = MatMul (repeated, v)
    }"""
    model = build(text, w=(64, 64), v=(64, 64), one=np.array([1]))
    result = onnxmpq.quantize(model, normal(48, 64), max_size="35%")
    assert 25 < result.report.quantized.sqnr_db < 60
    assert any("random numbers" in note for note in result.report.notes)
    session = session_of(result.model)
    assert len({session.run(None, {"x": normal(1, 64)})[0].flat[0] for _ in range(3)}) == 3
