"""Every rule against central differences of onnxruntime's own forward pass."""

import numpy as np
import pytest
from graphs import build, loaded, normal, run

from onnxmpq.autodiff.backward import RULES
from onnxmpq.autodiff.factors import weight_gradient
from onnxmpq.autodiff.gradients import Gradients
from onnxmpq.graph.model import op
from onnxmpq.ops import find_layers

SHAPE = (2, 4, 7, 6)
CONSTANTS = {
    **{
        "w": (6, 4, 3, 3),
        "depthwise": (4, 1, 3, 3),
        "grouped": (6, 2, 3, 2),
        "point": (5, 4, 1, 1),
        "up": (4, 3, 3, 3),
    },
    **{"m": (6, 5), "left": (3, 7), "v6": (6,), "v4": (4,), "slope": (4, 1, 1), "g": (56, 3), "c3": (3,)},
    **{
        "positive4": np.full(4, 2, np.float32),
        "half": np.float32(0.5),
        "minus": np.float32(-0.5),
        "three": np.float32(3),
    },
    **{"scales": np.array([1, 1, 2, 1.5], np.float32), "mask": normal(7, 6) > 0, "keep": np.array([True, False, True])},
    **{
        "one": np.array([1]),
        "two": np.array([2]),
        "last": np.array([-1]),
        "start": np.array([5]),
        "back": np.array([-2]),
    },
    **{
        "flat": np.array([-1, 6]),
        "cube": np.array([2, 28, 6]),
        "picks": np.array([[0, 2], [2, 3]]),
        "twice": np.array([1, 2, 1, 2]),
    },
    **{
        "pads": np.array([0, 0, 1, 2, 0, 0, 2, 0]),
        "pairs": np.array([[0, 1], [1, 3], [0, 1]]),
        "shape": np.array([3, *SHAPE]),
    },
    **{
        "which": np.zeros((2, 4, 3, 6), np.int64),
        "sizes": np.array([1, 3]),
        "axis": np.array(2),
        "spots": np.array([[0, 1], [1, 3]]),
    },
}
UNARY = (
    "Neg Relu LeakyRelu Elu Sigmoid HardSigmoid HardSwish Tanh Softplus Mish Erf Gelu Exp Abs Sin Cos Identity Dropout"
)
UNARY += " Softmax LogSoftmax Flatten Transpose LpNormalization GlobalAveragePool GlobalMaxPool"
UNARY += " com.microsoft.Gelu com.microsoft.QuickGelu com.microsoft.FastGelu"
BODIES = [
    "y = CumSum <exclusive = 1> (x, axis)",
    "y = Trilu <upper = 0> (x, axis)",
    "u = Tanh (x) s = GatherND (u, spots) y = ScatterND (x, spots, s)",
    *(f"y = {name} (x)" for name in UNARY.split()),
    *(f"e = Exp (x) y = {name} (e)" for name in ("Log", "Sqrt", "Reciprocal")),
    *(
        f"m1 = ReduceMean (x, two) e = Exp (m1) y = {name} (x, e)"
        for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum")
    ),
    *(
        f"y = Reduce{name} <keepdims = {keep}> (x, two)"
        for name in ("Sum", "Mean", "Max", "Min", "L2")
        for keep in (0, 1)
    ),
    "y = PRelu (x, slope)",
    "y = Clip (x, minus, half)",
    "y = Pow (x, three)",
    "y = Cast <to = 1> (x)",
    "y = CastLike (x, half)",
    "t = Tanh (x) y = Where (mask, x, t)",
    "y = Expand (x, shape)",
    "y = com.microsoft.BiasGelu (x, v6)",
    "f = Reshape (x, flat) y = ai.onnx.ml.Scaler <offset = [1.0], scale = [3.0]> (f)",
    "u = Unsqueeze (x, one) y = Squeeze (u, one)",
    "y = Transpose <perm = [0, 2, 3, 1]> (x)",
    "t = Tanh (x) y = Concat <axis = 2> (x, t, x)",
    "a, y = Split <axis = 1> (x, sizes)",
    "y = Slice (x, start, one, two, back)",
    "y = Gather <axis = 1> (x, picks)",
    "y = GatherElements <axis = 2> (x, which)",
    "y = GatherND (x, pairs)",
    "y = Compress <axis = 1> (x, keep)",
    "y = Tile (x, twice)",
    "y = Resize (x, , scales)",
    "y = Pad (x, pads, half)",
    'y = Pad <mode = "reflect"> (x, pads)',
    "y, i = TopK (x, two)",
    "y = LayerNormalization (x, v6, v6)",
    "y = RMSNormalization (x, v6)",
    "r = Reshape (x, cube) t = Tanh (r) y = com.microsoft.SkipLayerNormalization (r, t, v6, v6, v6)",
    "r = Reshape (x, cube) t = Tanh (r) y = com.microsoft.SkipSimplifiedLayerNormalization (r, t, v6)",
    "y = InstanceNormalization (x, v4, v4)",
    "y = BatchNormalization (x, v4, v4, v4, positive4)",
    "y = MatMul (x, m)",
    "y = MatMul (x, v6)",
    "y = MatMul (left, x)",
    "t = Transpose <perm = [0, 1, 3, 2]> (x) s = ReduceSum (t, one) y = MatMul (x, s)",
    "f = Reshape (x, flat) y = Gemm <transA = 1, alpha = 2.0> (f, g, c3)",
    "f = Reshape (x, flat) s = ReduceSum (f, one) y = Gemm <transB = 1, beta = 0.5> (f, f, s)",
    'y = Einsum <equation = "bchw,bckw->bchk"> (x, x)',
    "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
    "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
    "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (x)",
    "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)",
    "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)",
]
CONVOLUTIONS = [
    "y = Conv <pads = [1, 1, 1, 1]> (x, w)",
    "y = Conv <strides = [2, 2], pads = [0, 1, 2, 0]> (x, w)",
    "y = Conv <strides = [2, 2]> (x, point)",
    "y = Conv <pads = [1, 1, 1, 1]> (x, point)",
    'y = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w)',
    'y = Conv <strides = [2, 2], auto_pad = "SAME_LOWER"> (x, w)',
    "y = Conv <group = 2, dilations = [2, 1]> (x, grouped)",
    "y = Conv <group = 4, strides = [2, 3], pads = [1, 1, 1, 1]> (x, depthwise)",
    "y = ConvTranspose <strides = [2, 2], pads = [1, 0, 1, 1], output_padding = [1, 0]> (x, up)",
    "y = ConvTranspose <group = 2, strides = [2, 1]> (x, up)",
]


def model_of(body, **replaced):
    used = {
        name: value
        for name, value in CONSTANTS.items()
        if f" {name}," in body or f" {name})" in body or f"({name}," in body
    }
    opset = 23 if "RMSNorm" in body else 20
    return build(f"g (float[n, 4, h, w] x) => (y) {{ {body} }}", opset, **used | replaced)


def assert_matches_differences(model, gradients, x):
    v, direction = normal(*run(model, {"x": x}).shape, seed=1), normal(*x.shape, seed=2)
    g = gradients.run({"x": x}, lambda _: {"y": v}).grads["x"]
    ahead, behind = (run(model, {"x": x + step * direction}, optimise=False) for step in (1e-3, -1e-3))
    difference = (v * (ahead - behind)).sum(dtype=float) / 2e-3
    assert (g * direction).sum() == pytest.approx(difference, abs=0.01 * float(np.linalg.norm(g)))


def away_from_kinks(*shape):
    """Distinct values, none near a tie or near a corner of a piecewise function."""
    size = int(np.prod(shape))
    return ((np.random.default_rng(0).permutation(size) - size // 2 + 0.5) / 50).astype(np.float32).reshape(shape)


@pytest.mark.parametrize("body", BODIES + CONVOLUTIONS)
def test_rule_matches_finite_differences(body):
    model, x = model_of(body), away_from_kinks(*SHAPE)
    assert_matches_differences(model, Gradients(loaded(model, normalised=False), {"x": x}, ["y"], ["x"], []), x)


def test_every_rule_is_tried():
    tried = {op(node) for body in BODIES + CONVOLUTIONS for node in model_of(body).graph.node}
    assert RULES.keys() - tried == {"SimplifiedLayerNormalization", "ai.onnx.ml.ZipMap"}  # RMSNormalization's; below


def test_a_table_of_classes_hands_each_column_back_to_its_class():
    text = (
        "g (float[n, 3] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 2, 5]> (x) }"
    )
    feed = {"x": normal(2, 3)}
    found = Gradients(loaded(build(text)), feed, ["y"], ["x"], []).run(feed, lambda values: {"y": values["y"]})
    np.testing.assert_array_equal(found.grads["x"], feed["x"])  # of half the sum of squares


@pytest.mark.parametrize("body", CONVOLUTIONS)
def test_a_backward_graph_serves_other_sizes(body):
    model = model_of(body)
    gradients = Gradients(loaded(model), {"x": normal(*SHAPE)}, ["y"], ["x"], [])
    assert_matches_differences(model, gradients, normal(1, 4, 8, 9))
    assert_matches_differences(model, gradients, normal(3, 4, 10, 7))


@pytest.mark.parametrize("body", [*CONVOLUTIONS, "y = MatMul (x, m)"])
def test_weight_gradient_obeys_the_adjoint_identity(body):
    (layer,), x = find_layers(loaded(model_of(body))), normal(*SHAPE)
    change = normal(*layer.array.shape, seed=5)
    moved = run(model_of(body, **{layer.weight: change}), {"x": x})
    g = normal(*moved.shape, seed=6)
    as_matrix = np.moveaxis(change, layer.axis, 0).reshape(layer.rows, -1)
    assert (weight_gradient(layer, x, g) * as_matrix).sum() == pytest.approx((g * moved).sum(), rel=1e-3)


def test_one_path_without_a_rule_withholds_the_gradient():
    model = loaded(model_of("a = Tanh (x) b = Atan (a) c = Relu (b) y = Add (a, c)"))
    gradients = Gradients(model, {"x": normal(*SHAPE)}, ["y"], ["x", "a", "b"], [])
    assert set(gradients.reached) == {"b"}
    assert "Atan" in gradients.obstacles["x"]
