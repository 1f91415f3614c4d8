import json

import numpy as np
import pytest
from PIL import Image

from onnxmpq import InputError
from onnxmpq.data.dataset import Dataset
from onnxmpq.data.feeds import Input

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


def image_input(*dims, dtype=np.float32):
    return Input("x", np.dtype(dtype), dims)


def read(folder, preprocess="raw", inputs=None, labels=None, model=None, run=dict):
    samples = (
        Dataset(folder, labels, preprocess).read(inputs or [image_input(None, 8, 8, 3)], model, run, 99, 0).samples
    )
    return sorted(samples, key=lambda sample: sample.index)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
    return PIXELS


def grey(path):
    Image.fromarray(PIXELS[..., 0]).save(path)
    return PIXELS[..., [0, 0, 0]]


def deep_grey(path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(path)
    return PIXELS[..., [0, 0, 0]]


def transparent(path):
    Image.fromarray(np.dstack([PIXELS, 255 * (PIXELS[..., 0] > 99).astype(np.uint8)])).save(path)
    return np.where(PIXELS[..., :1] > 99, PIXELS, 255)


@pytest.mark.parametrize("save", [turned, grey, deep_grey, transparent])
def test_a_photo_reads_as_a_viewer_shows_it_among_strays(tmp_path, save):
    want = save(tmp_path / "photo.PNG")
    for stray in "._photo.png", "Thumbs.db", "notes.txt", ".DS_Store":
        (tmp_path / stray).write_text("stray")
    (sample,) = read(tmp_path)
    np.testing.assert_array_equal(sample.load()["x"], want[None])


def test_the_imagenet_preset_takes_the_middle_and_normalises(tmp_path):
    photo = np.zeros((64, 96, 3), np.uint8)
    photo[4:60, 20:76] = 255, 0, 51
    Image.fromarray(photo).save(tmp_path / "a.png")
    (sample,) = read(tmp_path, "imagenet", [image_input(1, 3, 56, 56)])
    want = np.array([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225])
    np.testing.assert_allclose(sample.load()["x"], np.broadcast_to(want[:, None, None], (1, 3, 56, 56)), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"size": {"shortest_edge": 20, "longest_edge": 100}}, (20, 40)),
        ({"size": 20, "max_size": 30}, (15, 30)),
        ({"size": {"height": 12, "width": 14}}, (12, 14)),
        ({"size": 16}, (16, 16)),
        ({"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": {"height": 16, "width": 18}}, (16, 18)),
        ({"size": 28, "crop_pct": 0.875}, (28, 28)),
    ],
)
def test_the_config_beside_the_model_sets_the_size_and_the_values(tmp_path, config, size):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config | {"image_mean": 0.5, "image_std": 0.25}))
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (80, 40), "white").save(photos / "a.png")
    inputs = [image_input(None, 3, None, None), Input("pixel_mask", np.dtype(np.int64), (None, None, None))]
    feed = read(photos, None, inputs, model=tmp_path / "onnx" / "model.onnx")[0].load()
    np.testing.assert_allclose(feed["x"], np.full((1, 3, *size), 2), atol=1e-5)
    np.testing.assert_array_equal(feed["pixel_mask"], np.ones((1, *size)))


def test_what_cannot_be_guessed_or_read_is_named(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="Give --preprocess: one of imagenet"):
        read(tmp_path, None)
    with pytest.raises(InputError, match="uint8 cannot hold"):
        read(tmp_path, "unit", [image_input(1, 8, 8, 3, dtype=np.uint8)])[0].load()
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:90])
    with pytest.raises(InputError, match=r"a\.png cannot be read as an image"):
        read(tmp_path)[0].load()


def colours(folder, names):
    """Two photos of each of red, green and blue."""
    for name, colour in zip(names, ("red", "lime", "blue"), strict=True):
        (folder / name).mkdir(exist_ok=True)
        for copy in "ab":
            Image.new("RGB", (8, 8), colour).save(folder / name / f"{colour}_{copy}.png")


def classifier(feed):
    return {"scores": feed["x"].mean(axis=(1, 2))}


def right(samples):
    return [sample.labels[0] == classifier(sample.load())["scores"].argmax() for sample in samples]


@pytest.mark.parametrize("names", [("0", "1", "2"), ("apple", "leaf", "sky"), ("Rose", "grass", "deep_sea")])
def test_subfolders_give_labels_by_number_by_order_or_by_the_models_names(tmp_path, names):
    (tmp_path / "config.json").write_text('{"id2label": {"0": "rose, flower", "1": "grass", "2": "deep sea"}}')
    colours(tmp_path, names)
    assert right(read(tmp_path, model=tmp_path / "model.onnx", run=classifier)) == [True] * 6


@pytest.mark.parametrize("names", [("2024", "2025", "2025"), ("tuesday", "friday", "monday")])
def test_subfolders_that_are_no_classes_give_no_labels(tmp_path, names):
    colours(tmp_path, names)
    assert [sample.labels for sample in read(tmp_path, run=classifier)] == [None] * 6


def test_a_label_file_is_matched_by_name_in_any_order(tmp_path):
    colours(tmp_path, "...")
    rows = [f"C:\\photos\\{name}_{copy}.PNG;{i}" for copy in "ba" for i, name in enumerate(("red", "lime", "blue"))]
    (labels := tmp_path / "labels.csv").write_text("\ufeffMy photos;\r\nFile;Label\r\n" + "\r\n".join(rows), "utf-8")
    assert right(read(tmp_path, labels=labels)) == [True] * 6
    labels.write_text("\n".join(rows[1:]))
    with pytest.raises(InputError, match=r"0 rows for .*red_b\.png"):
        read(tmp_path, labels=labels)
