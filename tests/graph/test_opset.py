"""Every conversion is held to what onnxruntime computes for the source."""

import numpy as np
import onnx
import pytest
from graphs import as_proto, build, loaded, normal, run

from onnxmpq.graph.opset import at_least


def floats(*values):
    return np.array(values, np.float32)


BRANCH = "y = If <then_branch = a () => (p) {{ p = {0} }}, else_branch = b () => (q) {{ q = {0} }}> (yes)"
CASES = [
    (7, "y = Upsample <scales = [1.0, 1.0, 1.5, 2.5]> (x)", {}),
    *((9, f'y = Upsample <mode = "{mode}"> (x, s)', {"s": floats(1, 1, 1.5, 3)}) for mode in ("nearest", "linear")),
    *(
        (10, f'y = Resize <mode = "{mode}"> (x, s)', {"s": floats(1, 1, *scales)})
        for mode in ("nearest", "linear")
        for scales in ((1.7, 3), (0.6, 0.4), (0.6, 1.7))
    ),
    (10, "n = Shape (x) f = Cast <to = 1> (n) s = Div (size, f) y = Resize (x, s)", {"size": floats(2, 4, 4.5, 9.5)}),
    (10, BRANCH.format("Resize (x, s)"), {"s": floats(1, 1, 0.6, 1.7), "yes": True}),
    (11, "a = Softmax (x) y = LogSoftmax <axis = 2> (a)", {}),
    (11, "y = Hardmax (x)", {}),
    (18, "y = GroupNormalization <num_groups = 2, epsilon = 0.1> (x, s, b)", {"s": floats(1, 2), "b": floats(3, 4)}),
    (18, BRANCH.format("GroupNormalization <num_groups = 2> (x, s, s)"), {"s": floats(1, 2), "yes": True}),
]


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
@pytest.mark.parametrize(("opset", "body", "weights"), CASES, ids=lambda x: x if isinstance(x, str) else "")
def test_a_newer_opset_computes_the_same(opset, body, weights, domain):
    source, feed = build(f"g (float[2, 4, 7, 6] x) => (float[n, c, h, w] y) {{ {body} }}", opset, **weights), {}
    feed["x"] = normal(2, 4, 7, 6)
    want = run(source, feed)
    source.opset_import[0].domain = domain
    for newer in 13, 16, 21, 25:
        model = at_least(loaded(source), newer)
        onnx.checker.check_model(as_proto(model))
        np.testing.assert_allclose(run(model, feed), want, atol=1e-5)
        names = [node.name for node in model.nodes]
        assert len(set(names) - {""}) == len(names)
