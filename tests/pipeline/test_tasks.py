"""Tasks from end to end: what is inferred, what labels are taken, and what holds on fresh inputs."""

import json

import numpy as np
import onnx
import pytest
from graphs import build, normal, run
from PIL import Image
from sklearn.metrics import jaccard_score, r2_score

import onnxmpq
from onnxmpq import InputError

X, FRESH = normal(192, 32), normal(2000, 32, seed=1)
PICTURES = normal(48, 3, 16, 16)


def dense(width, tail="y = Identity (s)", outputs=None, offset=0.0, gain=1.0, **weights):
    text = f"""g (float[n, 32] x) => ({outputs or f"float[n, {width}] y"}) {{
        a = MatMul (x, w) h = Relu (a) s = Gemm (h, v, b) {tail} }}"""
    offset = np.broadcast_to(np.float32(offset), width).copy()
    return build(text, w=(32, 128), v=normal(128, width) * np.float32(gain / 8), b=offset, **weights)


def convolved(tail, outputs, channels=2, offset=0.0, **weights):
    text = f"""g (float[n, 3, 16, 16] x) => ({outputs}) {{
        a = Conv <pads = [1, 1, 1, 1]> (x, w) h = Tanh (a) s = Conv <pads = [1, 1, 1, 1]> (h, v, b) {tail} }}"""
    offset = np.broadcast_to(np.float32(offset), channels).copy()
    return build(text, w=(64, 3, 3, 3), v=(channels, 64, 3, 3), b=offset, **weights)


def segmenter():
    return convolved("y = ArgMax <axis = 1, keepdims = 0> (s)", "int64[n, 16, 16] y", offset=[1.6, 0])


def detector(apart=False):
    """The best 8 of 256 boxes, each a row of corners, score and class."""
    cells = np.stack(np.meshgrid(np.arange(16), np.arange(16)), -1).reshape(256, 2)
    anchors = np.c_[cells - 2, cells + 2, np.zeros(256), np.arange(256) % 2].astype(np.float32)
    tail = """r = Reshape (s, flat) t = Transpose <perm = [0, 2, 1]> (r)
        p = Sigmoid (t)
        m = Mul (p, used) rows = Add (m, anchors)
        scores = Gather <axis = 2> (rows, four) best, places = TopK <axis = 1> (scores, eight) all = Tile (places, six)
        y = GatherElements <axis = 1> (rows, all)"""
    constants = {"flat": [0, 6, 256], "four": [4], "eight": [8], "six": [1, 1, 6], "used": np.float32([1] * 5 + [0])}
    if apart:
        tail += " boxes, ranks, kinds = Split <axis = 2> (y, widths) classes = Cast <to = 7> (kinds)"
        outputs = "float[n, 8, 4] boxes, float[n, 8, 1] ranks, int64[n, 8, 1] classes"
        return convolved(tail, outputs, 6, anchors=anchors, widths=[4, 1, 1], **constants)
    return convolved(tail, "float[n, 8, 6] y", 6, anchors=anchors, **constants)


def quantize(model, data=X, **options):
    return onnxmpq.quantize(model, data, **{"target": "raspberry-pi-5", "effort": "fast", **options})


def both(model, result, data=FRESH):
    assert result.met
    return run(model, {"x": data}), run(result.model, {"x": data})


SPELLED_OUT = "e = Exp (s) t = ReduceSum (e, one) y = Div (e, t)"


@pytest.mark.parametrize(
    ("model", "data", "task"),
    [
        (dense(100, SPELLED_OUT, one=[1]), X, "classify"),
        (dense(8, "y = Sigmoid (s)"), X, "multi-label"),
        (dense(1), X, "regress"),
        (dense(8, "y = ArgMax <axis = 1> (s)", "int64[n, 1] y"), X, "classify"),
        (convolved("y = LogSoftmax <axis = 1> (s)", "float[n, 5, 16, 16] y", 5), PICTURES, "classify"),
        (convolved("y = Identity (s)", "float[n, 3, 16, 16] y", 3), PICTURES, "tensor"),
        (detector(), PICTURES, "detect"),
        (detector(apart=True), PICTURES, "detect"),
    ],
)
def test_the_task_is_inferred(model, data, task):
    report = quantize(model, data).report
    assert (report.status, report.task, report.quantized.agreement is None) == ("met", task, task == "tensor")
    assert report.quantized.bytes < 0.75 * report.float_model.bytes


@pytest.mark.parametrize(
    ("config", "width", "task"),
    [
        ({"problem_type": "multi_label_classification"}, 8, "multi-label"),
        ({"problem_type": "regression"}, 2, "regress"),
        ({"problem_type": "regression", "id2label": {"0": "a"}}, 2, "classify"),  # of another head
        ({"architectures": ["BertForSequenceClassification"], "sbert_ce_default_activation_function": ""}, 1, "rank"),
    ],
)
def test_the_config_beside_the_model_names_the_task(tmp_path, config, width, task):
    onnx.save(dense(width), path := tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert onnxmpq.compare(path, path, X[:16])["task"] == task


@pytest.mark.parametrize("goal", [{}, {"max_drop": 1}, {"max_error": 0.01}])
@pytest.mark.parametrize(("width", "offset", "gain"), [(1, 300, 1), (2, [40, 10], 1), (2, 5, 0.05)])
def test_regressed_values_survive_whatever_they_are_taken_for(width, offset, gain, goal):
    model = dense(width, offset=offset, gain=gain)
    assert r2_score(*both(model, quantize(model, minimize="size", **goal))) > 0.95


def test_a_miss_that_only_a_guess_causes_names_the_option_that_ends_it():
    model, options = dense(2, offset=5, gain=0.05), {"bits": [2], "max_error": 0.01}
    with pytest.raises(InputError, match="saying so with --task"):
        quantize(model, **options).model  # noqa: B018
    assert quantize(model, task="classify", **options).met


@pytest.mark.parametrize("task", [None, "multi-label"])
def test_label_decisions_survive_a_goal_on_the_drop(task):
    model = dense(20, offset=[12] + [-1] * 19)
    want, got = both(model, quantize(model, task=task, max_drop=1, minimize="size"))
    assert np.mean((want > 0) != (got > 0)) < 0.011


@pytest.mark.parametrize("goal", [{}, {"max_drop": 5}])
def test_a_small_foreground_survives(goal):
    want, got = both(segmenter(), quantize(segmenter(), PICTURES, minimize="size", **goal), normal(200, 3, 16, 16))
    assert want.mean() < 0.05
    assert jaccard_score(want.ravel(), got.ravel()) > 0.82


def test_bytes_are_judged_as_a_signal():
    tail = "m = Mul (s, gain) o = Add (m, grey) r = Round (o) c = Clip (r, low, high) y = Cast <to = 2> (c)"
    constants = {name: np.float32(x) for name, x in {"gain": 60, "grey": 128, "low": 0, "high": 255}.items()}
    model = convolved(tail, "uint8[n, 3, 16, 16] y", 3, **constants)
    want, got = both(model, result := quantize(model, PICTURES), PICTURES)
    assert np.mean(want != got) > 0.1
    assert np.abs(want.astype(int) - got).mean() < 3
    assert {layer.weight_bits for layer in result.report.layers} == {8}


def test_a_budget_that_changes_a_fifth_of_the_answers_is_a_miss():
    model, options = dense(100, "y = Softmax (s)"), {"bits": [3], "val_data": FRESH[:256]}
    result = quantize(model, **options)
    assert (result.met, 50 < result.report.quantized.agreement < 80) == (False, True)
    assert quantize(model, max_drop=50, **options).met


def scores_of(model, data=X):
    return run(model, {"x": data})


@pytest.mark.parametrize(
    ("width", "labels_of", "task"),
    [
        (6, lambda y: y > 0, "multi-label"),
        (2, lambda y: y, "regress"),
        (6, lambda y: np.eye(6)[y.argmax(1)], "classify"),
    ],
)
def test_labels_name_their_task_and_are_refused_when_shuffled(tmp_path, width, labels_of, task):
    model = dense(width, offset=-scores_of(dense(width)).mean(0))
    labels, heading = labels_of(scores_of(model)), ",".join("abcdef"[:width])
    np.savetxt(tmp_path / "labels.csv", labels, delimiter=",", header=heading, comments="")
    report = quantize(model, labels=tmp_path / "labels.csv").report
    assert (report.task, report.float_model.accuracy) == (task, pytest.approx(100))
    with pytest.raises(InputError, match="chance"):
        quantize(model, labels=labels[::-1])


@pytest.mark.parametrize(
    ("labels", "message"),
    [(X[:, 0], "not class indices"), (np.full(192, 8), "label 8"), (np.ones((192, 2)), "2 labels")],
)
def test_labels_that_are_no_classes_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        quantize(dense(8), labels=labels, task="classify")


def test_relevance_is_ranked_within_each_query(tmp_path):
    scores = scores_of(dense(1))[:, 0]
    rows = [f"q{i % 4},{int(score > np.median(scores))}" for i, score in enumerate(scores)]
    (tmp_path / "labels.csv").write_text("\n".join(["qid,relevance", *rows]))
    report = quantize(dense(1), labels=tmp_path / "labels.csv", task="rank", max_drop=1).report
    assert (report.status, report.float_model.accuracy) == ("met", pytest.approx(100))


def test_pairs_of_texts_share_a_query_by_their_first():
    from onnxmpq.prepare.truth import queries_of

    ids = np.array([[101, 7, 8, 102, 5, 102, 0], [101, 7, 8, 102, 6, 6, 102], [101, 7, 102, 5, 102, 0, 0]])
    first, second, third = queries_of({"input_ids": ids, "attention_mask": ids > 0})
    assert first == second != third


def saved_feeds(folder):
    folder.mkdir()
    for i, picture in enumerate(PICTURES):
        np.save(folder / f"photo{i}.npy", picture[None])
    return folder


def test_masks_come_as_pictures_of_any_size(tmp_path):
    (masks := tmp_path / "masks").mkdir()
    for i, mask in enumerate(scores_of(segmenter(), PICTURES)):
        Image.fromarray(np.uint8(255 * mask).repeat(2 + i % 2, 0).repeat(3, 1)).save(masks / f"photo{i}_mask.png")
    report = quantize(segmenter(), data := saved_feeds(tmp_path / "data"), labels=masks).report
    assert report.float_model.accuracy == 100
    (masks / "photo7_mask.png").unlink()
    with pytest.raises(InputError, match="0 masks for photo7"):
        quantize(segmenter(), data, labels=masks)


def test_objects_come_as_coco_in_their_own_pixels_and_numbers(tmp_path):
    images = [{"id": 90 - i, "file_name": f"val/photo{i}.jpg", "width": 64, "height": 32} for i in range(48)]
    notes = [
        {
            "image_id": 90 - i,
            "category_id": 5 + 2 * int(row[5]),
            "bbox": (np.r_[row[:2], row[2:4] - row[:2]] * [4, 2, 4, 2]).tolist(),
        }
        for i, rows in enumerate(scores_of(detector(), PICTURES))
        for row in rows
    ]
    coco = {"images": images[::-1], "annotations": notes, "categories": [{"id": 5}, {"id": 7}]}
    (path := tmp_path / "coco.json").write_text(json.dumps(coco))
    report = quantize(detector(), data := saved_feeds(tmp_path / "data"), labels=path).report
    assert report.float_model.accuracy == pytest.approx(100)
    path.write_text(json.dumps({"images": images}))
    with pytest.raises(InputError, match="not a COCO file"):
        quantize(detector(), data, labels=path)
