import json
import sys

import numpy as np
import onnx
import pytest
from graphs import build, normal, run, session_of

import onnxmpq
from onnxmpq import InputError
from onnxmpq.data.dataset import Dataset
from onnxmpq.data.feeds import Input

WORDS = ["?", *(f"w{number}" for number in range(1, 200))]
TEXTS = ["w1 w2, w3", '"w4" w5', "w6 w7 w8 w9"]
IDS = [[1, 2, 0, 3], [0, 4, 0, 5], [6, 7, 8, 9]]


@pytest.fixture
def tokenizer(tmp_path):
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "?"}
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(content))
    return path


def feeds(data, tokenizer, length=None, names=("input_ids", "attention_mask")):
    inputs = [Input(name, np.dtype(np.int64), (None, length)) for name in names]
    samples = Dataset(data, tokenizer=tokenizer).read(inputs, None, dict, 99, 0).samples
    return [sample.load() for sample in sorted(samples, key=lambda sample: sample.index)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff" + "\r\n\r\n".join(TEXTS)),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS)),
        ("a.csv", 'Reviews;\nlabel;Text\n1;w1 w2, w3\n0;"""w4"" w5"\n;\n1;w6 w7 w8 w9\n'),
        ("a.tsv", "".join(f"{text}\t1\n" for text in TEXTS)),
    ],
)
def test_every_form_of_text_gives_the_same_tokens(tmp_path, tokenizer, name, content):
    (tmp_path / name).write_text(content, "utf-8", newline="")
    assert [feed["input_ids"][0].tolist() for feed in feeds(tmp_path / name, tokenizer)] == IDS


def test_a_fixed_length_pads_and_cuts(tokenizer):
    short, long = feeds(["w1", "w1 w2 w3 w4"], tokenizer, 3, ("ids", "mask", "token_type_ids"))
    assert [x.tolist() for x in short.values()] == [[[1, 0, 0]], [[1, 0, 0]], [[0, 0, 0]]]
    assert long["ids"].tolist() == [[1, 2, 3]]


def changed(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


@pytest.mark.parametrize(
    "data", [[("w1 w2", "w3")], [["w1 w2", "w3"]], [{"text": "w1 w2", "text_pair": "w3"}], np.array([["w1 w2", "w3"]])]
)
def test_a_pair_has_its_separators_and_token_types(tokenizer, data):
    changed(tokenizer, post_processor={"type": "BertProcessing", "cls": ["w101", 101], "sep": ["w102", 102]})
    (feed,) = feeds(data, tokenizer, names=("input_ids", "token_type_ids"))
    assert [x.tolist() for x in feed.values()] == [[[101, 1, 2, 102, 3, 102]], [[0, 0, 0, 0, 1, 1]]]


LEFT = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 9, "pad_type_id": 0, "pad_token": "w9"}
PAD = {"id": 200, "content": "<pad>", "special": True} | dict.fromkeys(
    ("single_word", "lstrip", "rstrip", "normalized"), False
)


@pytest.mark.parametrize(
    ("files", "ids", "positions"),
    [
        ({"tokenizer": {"padding": LEFT}}, [9, 9, 5, 6], [0, 0, 0, 1]),
        ({"tokenizer": {"added_tokens": [PAD]}}, [5, 6, 200, 200], [0, 1, 1, 1]),
        ({"tokenizer_config": {"pad_token": "w7", "padding_side": "left"}}, [7, 7, 5, 6], [0, 0, 0, 1]),
        ({"tokenizer_config": {"pad_token": None, "eos_token": "w8"}}, [5, 6, 8, 8], [0, 1, 1, 1]),
        (
            {"special_tokens_map": {"pad_token": {"content": "w1"}}, "config": {"model_type": "roberta"}},
            [5, 6, 1, 1],
            [2, 3, 1, 1],
        ),
    ],
)
def test_padding_and_positions_are_the_tokenizers_own(tokenizer, files, ids, positions):
    for name, keys in files.items():
        changed(tokenizer.with_name(f"{name}.json"), **keys)
    (feed,) = feeds(["w5 w6"], tokenizer, 4, ("input_ids", "position_ids"))
    assert (feed["input_ids"].tolist(), feed["position_ids"].tolist()) == ([ids], [positions])


def test_what_is_missing_is_named(tokenizer, monkeypatch):
    with pytest.raises(InputError, match="Give --tokenizer"):
        feeds(TEXTS, None)
    with pytest.raises(InputError, match=r"'input_ids'.*'speaker'"):
        feeds(TEXTS, tokenizer, names=("input_ids", "speaker"))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r'pip install "\.\[text\]"'):
        feeds(TEXTS, tokenizer)


def decoder(length):
    """Each token's scores depend on the mean of all the keys so far."""
    return build(
        f"""g (int64[n, {length}] input_ids, int64[n, {length}] position_ids, float[n, past, 64] past_key_values_0_key)
              => (float[n, {length}, 200] logits, float[n, total, 64] present_0_key) {{
            e = Gather (table, input_ids)
            k = MatMul (e, wk)
            present_0_key = Concat <axis = 1> (past_key_values_0_key, k)
            context = ReduceMean <axes = [1]> (present_0_key)
            h = Add (e, context)
            logits = MatMul (h, head)
        }}""",
        table=normal(200, 64),
        wk=(64, 64),
        head=(64, 200),
    )


@pytest.mark.parametrize(("length", "cached"), [("t", [0, 2]), (1, [7, 7])])
def test_the_cache_holds_what_the_model_made_of_the_earlier_tokens(tokenizer, length, cached):
    model = decoder(length)
    table, wk, _ = map(onnx.numpy_helper.to_array, model.graph.initializer)
    session = session_of(model)
    dataset = Dataset(["w1 w2 w3 w4 w5 w6 w7 w8"] * 2, tokenizer=tokenizer)

    def outputs(feed):
        return dict(zip(["logits", "present_0_key"], session.run(None, feed), strict=True))

    for sample in dataset.read([Input.of(x) for x in model.graph.input], None, outputs, 9, 0).samples:
        count, feed = cached[sample.index], sample.load()
        np.testing.assert_allclose(feed["past_key_values_0_key"][0], table[1 : count + 1] @ wk, atol=1e-5)
        assert (feed["position_ids"][0] + 1).tolist() == feed["input_ids"][0].tolist() == list(range(count + 1, 9))


def test_a_decoder_is_quantized_from_text_with_the_tokenizer_beside_it(tmp_path, tokenizer):
    onnx.save(model := decoder("t"), tmp_path / "model.onnx")
    texts = [" ".join(np.random.default_rng(seed).choice(WORDS, 12)) for seed in range(48)]
    result = onnxmpq.quantize(tmp_path / "model.onnx", texts)
    ids = np.arange(20)[None]
    feed = {"input_ids": ids, "position_ids": ids, "past_key_values_0_key": normal(1, 5, 64)}
    assert (result.report.task, result.path.stat().st_size < 0.35 * model.ByteSize()) == ("next-token", True)
    np.testing.assert_allclose(run(result.model, feed), run(model, feed), atol=0.25)
