"""Costs are those at the shapes that the user gives."""

import numpy as np
import pytest
from graphs import build, loaded, transformer

import onnxmpq
from onnxmpq.problem import shapes
from onnxmpq.problem.shapes import deployed_feed, trace_at
from onnxmpq.runtime.session import trace

SERIES = """g (float[t, 8] x) => (y) {{
    a = Transpose (x)  b = Unsqueeze (a, zero)  c = {}  y = Conv <strides = [{}], pads = [{}, 0]> (c, w)
}}"""


@pytest.mark.parametrize("traced_bytes", [0, shapes.MAX_TRACED_BYTES])
@pytest.mark.parametrize(
    ("before", "stride", "pad", "positions"),
    [
        ("Relu (b)", 4, 4, 100),
        ("Relu (b)", 1, 0, 396),
        ("Relu (b)", 2, 4, 200),
        ("Slice (b, zero, end, two)", 1, 4, 50),
    ],
)
def test_a_free_first_axis_need_not_be_a_batch(before, stride, pad, positions, traced_bytes, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_TRACED_BYTES", traced_bytes)
    constants = {"zero": np.array([0]), "end": np.array([50]), "two": np.array([2])}
    model = build(SERIES.format(before, stride, pad), w=(16, 8, 5), **constants)
    (layer,) = onnxmpq.inspect(model, target="nvidia-t4", shape={"x": (400, 8)})["layers"]
    assert layer["macs"] == 16 * 8 * 5 * positions


def test_a_batch_too_large_to_trace_is_never_run(monkeypatch):
    model, ran = loaded(transformer()), []
    monkeypatch.setattr(shapes, "MAX_TRACED_BYTES", 0)
    monkeypatch.setattr(shapes, "trace", lambda model, feed: ran.append(len(feed["ids"])) or trace(model, feed))
    feed = deployed_feed(model, {"ids": (11, 5)})
    assert (trace_at(model, feed), ran) == (trace(model, feed), [2, 3])


def decoder(mask="attention_mask"):
    text = f"""g (int64[b, s] input_ids, int64[b2, total] {mask}, int64[b3, s3] position_ids, float[b4, p, 16] past_key)
        => (y) {{
        e = Gather (table, input_ids)  at = Gather (table, position_ids)  h = Add (e, at)  q = MatMul (h, w)
        keys = Concat <axis = 1> (past_key, q)  k = Transpose <perm = [0, 2, 1]> (keys)  scores = MatMul (q, k)
        f = Cast <to = 1> ({mask})  m = Unsqueeze (f, one)  y = Mul (scores, m)
    }}"""
    return build(text, table=(64, 16), w=(16, 16), one=np.array([1]))


@pytest.mark.parametrize(
    ("shapes", "batch", "length", "past"),
    [
        ({}, 1, 128, 128),
        ({"input_ids": (1, 1)}, 1, 1, 128),
        ({"input_ids": (2, 5), "past_key": (2, 7, 16)}, 2, 5, 7),
        ({"input_ids": (2, 1), "attention_mask": (2, 40)}, 2, 1, 39),
    ],
)
def test_a_decoders_other_inputs_fit_its_tokens(shapes, batch, length, past):
    assert onnxmpq.inspect(decoder(), target="nvidia-t4", shape=shapes)["shapes"] == {
        "input_ids": [batch, length],
        "attention_mask": [batch, past + length],
        "position_ids": [batch, length],
        "past_key": [batch, past, 16],
    }


def test_shapes_that_do_not_fit_together_are_listed():
    with pytest.raises(onnxmpq.InputError, match=r"input_ids=1x1 visible=1x128 .* a --shape"):
        onnxmpq.inspect(decoder("visible"), target="nvidia-t4", shape={"input_ids": (1, 1)})
