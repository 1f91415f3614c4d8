"""A new kind of layer is one entry in the table."""

from dataclasses import replace

import pytest
from graphs import build, in_formats, inputs_for, kernels, loaded, run, sqnr_db
from onnx import helper

from onnxmpq.graph.model import attributes
from onnxmpq.ops import RULES, find_layers
from onnxmpq.ops.products import Dense
from onnxmpq.ops.rule import Rule

TEXT = 'g (float[n, 128] x) => (float[n, 64] y) { y = Einsum <equation = "ij,jk->ik"> (x, w) }'


class Einsum(Dense):
    def weights(self, model, node):
        return {1: 1} if attributes(node)["equation"] == "ij,jk->ik" else {}

    def emit(self, out, layer, output):
        super().emit(out, replace(layer, node=helper.make_node("MatMul", [], [], layer.name)), output)


@pytest.mark.parametrize(("rule", "format_", "on_integers"), [(Rule(), "w8a32", 0), (Einsum(), "w8a8", 1)])
def test_a_new_rule_quantizes_its_operator(tmp_path, monkeypatch, rule, format_, on_integers):
    source = build(TEXT, w=(128, 64))
    assert not find_layers(loaded(source))
    monkeypatch.setitem(RULES, "Einsum", rule)
    model, feed = in_formats(source, tmp_path, format_).model, inputs_for(source, 16, seed=7)
    assert model.ByteSize() < 0.3 * source.ByteSize()
    assert kernels(model)["MatMulIntegerToFloat"] == on_integers
    assert sqnr_db(run(source, feed), run(model, feed)) > 30
