"""Configs against transformers' own processors."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from onnxmpq import InputError
from onnxmpq.data.dataset import Dataset
from onnxmpq.data.feeds import Input
from onnxmpq.data.processors import DEFAULTS, MODEL_TYPES

SIZES = [(97, 161), (333, 120), (375, 500), (64, 64), (201, 203)]
MEANS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def typed(name, **keys):
    return {"image_processor_type": f"{name}ImageProcessor", **keys}


BUILT_IN = [
    *(typed(name) for name in DEFAULTS),
    *(typed(name, size=80) for name in DEFAULTS if name not in ("RTDetr", "Siglip")),
    *(typed(name, crop_pct=0.9, do_flip_channel_order=name != "MobileViT", do_rescale=None) for name in DEFAULTS),
    typed("ViT", size={"shortest_edge": 90}, do_center_crop=True, crop_size={"height": 50, "width": 60}),
    typed("Blip", do_pad=True, size_divisor=32),
    {"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.875, "size": 224, "resample": 3, **MEANS},
    {"feature_extractor_type": "DetrFeatureExtractor", "size": 100, "max_size": 150, "format": "coco_detection"},
    {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 288, "crop_size": 256, "do_flip_channels": False},
    {"image_processor_type": "ViTImageProcessorFast", "do_normalize": True, "do_pad": None},
    typed("DeiT", size=256, crop_size=224, do_center_crop=True, **MEANS),
    typed("Detr", size={"shortest_edge": 100, "longest_edge": 133}, do_pad=True),
    typed("CLIP", size=63, crop_size=100),
    typed("DPT", keep_aspect_ratio=False, ensure_multiple_of=1, do_pad=False),
]
# Each with the key that the refusal names.
FURTHER = [
    (typed("Donut", size={"height": 96, "width": 64}, do_thumbnail=True, do_pad=True), "do_thumbnail"),
    (typed("Sam", size={"longest_edge": 128}, pad_size={"height": 128, "width": 128}), "pad_size"),
    (typed("Owlv2", size={"height": 96, "width": 96}), "image_processor_type"),
    (typed("EfficientNet", include_top=True), "include_top"),
    ({"feature_extractor_type": "LevitFeatureExtractor", "size": 224}, "feature_extractor_type"),
    (typed("DPT", keep_aspect_ratio=True, ensure_multiple_of=14), "keep_aspect_ratio"),
    (typed("Detr", size={"max_height": 90, "max_width": 90}, pad_size={"height": 96, "width": 96}), "size.max_height"),
    (typed("Llava", do_pad=True), "do_pad"),
    (typed("MobileViT", do_normalize=True), "do_normalize"),
    (typed("ViT", size=[48, 64]), "size"),
]


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index, size in enumerate(SIZES):
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{index}.png")
    return folder


def feeds(photos, folder, config, batch=None, side=None):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    inputs = [
        Input("pixel_values", np.dtype(np.float32), (batch, 3, side, side)),
        Input("pixel_mask", np.dtype(np.int64), (batch, None, None)),
    ]
    samples = Dataset(photos).read(inputs, folder / "model.onnx", dict, 99, 0).samples
    return [sample.load() for sample in sorted(samples, key=lambda sample: sample.index)]


def assert_same(found, photos, folder, transformers, batch=1):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", local_files_only=True)
    assert len(found) == len(SIZES) // batch
    for index, feed in enumerate(found):
        images = [Image.open(photos / f"{index * batch + row}.png") for row in range(batch)]
        want = processor(images=images, return_tensors="np")
        np.testing.assert_allclose(feed["pixel_values"], want["pixel_values"], atol=1e-5)
        np.testing.assert_array_equal(feed["pixel_mask"], want.get("pixel_mask", 1))


def without_transformers(monkeypatch, read, *arguments):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        return read(*arguments)


@pytest.mark.parametrize("config", BUILT_IN, ids=lambda config: "-".join(map(str, config.values())))
def test_the_usual_processors_need_no_extra(photos, tmp_path, transformers, monkeypatch, config):
    assert_same(without_transformers(monkeypatch, feeds, photos, tmp_path, config), photos, tmp_path, transformers)


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "vit", "deit", "mobilenet_v2", "levit"])
def test_a_config_that_names_no_processor_has_its_models(photos, tmp_path, transformers, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same(feeds(photos, tmp_path, {"size": 64, "do_normalize": True}), photos, tmp_path, transformers)


def test_a_batch_is_padded_and_masked(photos, tmp_path, transformers):
    assert_same(feeds(photos, tmp_path, typed("Detr", size=50), batch=2), photos, tmp_path, transformers, batch=2)


@pytest.mark.parametrize(("config", "key"), FURTHER)
def test_the_others_are_left_to_transformers(photos, tmp_path, transformers, config, key):
    assert_same(feeds(photos, tmp_path, config), photos, tmp_path, transformers)


@pytest.mark.parametrize(("config", "key"), FURTHER)
def test_without_it_they_are_refused_by_key(photos, tmp_path, monkeypatch, config, key):
    with pytest.raises(InputError, match=rf"with .*{key}.* needs the transformers extra"):
        without_transformers(monkeypatch, feeds, photos, tmp_path, config)


def test_a_silent_config_takes_its_processors_defaults(tmp_path, monkeypatch):
    Image.new("RGB", (80, 40), (255, 0, 51)).save(tmp_path / "a.png")
    (feed,) = without_transformers(monkeypatch, feeds, tmp_path, tmp_path, typed("ViT", size=2))
    np.testing.assert_allclose(feed["pixel_values"].reshape(3, 4).T, [[1, -1, -0.6]] * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "key"), [({"size": 8, "do_pad": True}, "do_pad"), ({"size": 8, "do_normalize": True}, "image_mean")]
)
def test_what_only_a_processor_could_say_is_not_guessed(photos, tmp_path, config, key):
    with pytest.raises(InputError, match=key):
        feeds(photos, tmp_path, config)


def test_a_size_that_the_model_does_not_take_is_named(photos, tmp_path, transformers):
    with pytest.raises(InputError, match="Correct its size"):
        feeds(photos, tmp_path, typed("Levit"), side=32)


def test_a_configs_own_code_never_runs(photos, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="auto_map"):
        feeds(photos, tmp_path, typed("Own", auto_map={"AutoImageProcessor": "own.OwnImageProcessor"}))
    assert not (tmp_path / "ran").exists()
