import numpy as np
import onnx
from graphs import as_proto, build, inputs_for, loaded, normal, optimised_nodes, run, sqnr_db

import onnxmpq

BRANCHES = """g (float[n, 64] x) => (float[n, 64] y) {
    total = ReduceSum <keepdims = 0> (x)
    up = Greater (total, zero)
    y = If <then_branch = a () => (float[n, 64] p) { m = MatMul (x, w)  p = MatMul (m, both) },
            else_branch = b () => (float[n, 64] q) { k = MatMul (x, v)  q = MatMul (k, both) }> (up) }"""


def test_a_branch_holds_its_own_weights_and_unpacks_them_itself():
    model = build(BRANCHES, w=(64, 64), v=(64, 64), both=(64, 64), zero=np.float32(0))
    assert {x.name for x in as_proto(loaded(model)).graph.initializer} == {"both", "zero"}
    written = onnxmpq.quantize(model, inputs_for(model, 32), effort="fast", max_latency="1s").model
    onnx.checker.check_model(written, full_check=True)
    for branch in optimised_nodes(written)[-1].attribute:
        assert ([x.op_type for x in branch.g.node], len(branch.g.initializer)) == (["MatMul"] * 2, 1)
    for sign in 1, -1:
        feed = {"x": sign * normal(5, 64)}
        assert sqnr_db(run(model, feed), run(written, feed)) > 30
