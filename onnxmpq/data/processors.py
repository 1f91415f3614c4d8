"""Read --preprocess. A config is followed by `Preprocess` where that gives transformers' pixels, or by transformers."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from onnxmpq.data import huggingface
from onnxmpq.data.files import beside, read_settings
from onnxmpq.data.preprocess import CONFIG, PRESETS, Preprocess, Processor, Sides
from onnxmpq.errors import InputError

NESTED_CONFIG = "processor_config.json"  # where a processor of text and images keeps the same keys


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_BICUBIC = {"resample": 3}
_CROP = {"do_center_crop": True, "crop_size": 224}
_CLIP = {"size": {"shortest_edge": 224}, **_BICUBIC, **_CROP, **_OPENAI}
_MOBILENET = {"size": {"shortest_edge": 256}, **_CROP, **_HALVES}
_DETR = {"size": {"shortest_edge": 800}, "max_size": 1333, "do_pad": True, **_IMAGENET}

# The image processors that take only Preprocess's steps, with what each assumes where its config is silent.
# A key that Preprocess lacks, such as do_pad, changes nothing in the processors that list it.
DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": _square(224), "crop_size": 224, **_BICUBIC, **_HALVES},
    "Blip": {"size": _square(384), "do_pad": False, "size_divisor": None, **_BICUBIC, **_OPENAI},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875, **_BICUBIC, **_HALVES},
    "DeiT": {"size": _square(256), **_BICUBIC, **_CROP, **_HALVES},
    "DPT": {"size": _square(384), **_BICUBIC, **_HALVES},
    "Flava": _CLIP | {"size": _square(224)},
    "MobileViT": _CLIP | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "OwlViT": {"size": _square(768), "crop_size": 768, **_BICUBIC, **_OPENAI},
    "Pvt": {"size": _square(224), **_BICUBIC, **_IMAGENET},
    "RTDetr": {"size": _square(640), "do_normalize": False, **_IMAGENET},
    "Segformer": {"size": _square(512), **_IMAGENET},
    "Siglip": {"size": _square(224), **_BICUBIC, **_HALVES},
    "ViT": {"size": _square(224), **_HALVES},
    **dict.fromkeys(("Bit", "CLIP", "ChineseCLIP", "Llava"), _CLIP),
    **dict.fromkeys(("ConditionalDetr", "DeformableDetr", "Detr", "GroundingDino"), _DETR),
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), _MOBILENET),
}
# A model_type spells its processor's name, or is one of these.
MODEL_TYPES = {
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinat", "ijepa", "swiftformer", "swin", "swinv2", "trocr", "vit_mae", "vit_msn"), "ViT"),
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    "data2vec-vision": "Beit",
    "table-transformer": "Detr",
}
OWN_KEYS = "crop_pct", "max_size", "do_flip_channel_order"  # which other processors than their own ignore
# The keys that ask for a further step, unless they are false, and those among them that change no pixel.
FURTHER_STEP = re.compile(
    r"do_\w+|pad_size|size_divisor|size_divisibility|keep_aspect_ratio|ensure_multiple_of|use_square_size|include_top"
    r"|rescale_offset|auto_map"
)
HARMLESS = "do_convert_rgb", "do_convert_annotations", "do_reduce_labels"


def read_processor(given: str | os.PathLike[str] | None, model: Path | None) -> Processor:
    choices = f"one of {', '.join(PRESETS)}, or a {CONFIG}"
    if not (given := given or beside(model, CONFIG) or beside(model, NESTED_CONFIG)):
        raise InputError(f"Images must be prepared as they were in training. Give --preprocess: {choices}.")
    if str(given).lower() in PRESETS:
        return PRESETS[str(given).lower()]
    path = Path(given)
    if path.is_dir():
        path = beside(path / CONFIG, CONFIG) or path / NESTED_CONFIG
    if not path.is_file():
        raise InputError(f"--preprocess {given} is no preset, and has no config. Give {choices}.")
    config = read_settings(path)
    config = nested if isinstance(nested := config.get("image_processor"), dict) else config
    if not config.keys() & {*Preprocess.model_fields, *huggingface.TYPE_KEYS}:
        raise InputError(f"--preprocess {path} says nothing of images. Give {choices}.")
    try:
        return _processor(path, config)
    except ValidationError as error:
        raise InputError.invalid(path, error) from error


def _processor(path: Path, written: dict[str, Any]) -> Processor:
    config = {key: value for key, value in written.items() if value is not None}
    named = huggingface.named_processor(path, config)
    if named is None:
        if keys := _beyond(config, {}):
            raise InputError(
                f"{path} has {', '.join(keys)}, whose meaning depends on the image processor. Name that under "
                "image_processor_type, and install the transformers extra; or give arrays."
            )
        if config.get("do_normalize") and not config.keys() & {"image_mean", "image_std"}:
            raise InputError(f"{path} has do_normalize, but no image_mean or image_std. Add them.")
        return Preprocess.model_validate(config)
    spellings = {name.lower(): name for name in DEFAULTS}
    family = MODEL_TYPES.get(named.name) or spellings.get(named.name.replace("_", "").lower())
    defaults = DEFAULTS.get(family or "", {})
    if (keys := _beyond(config, defaults) + _unusual(config, family)) or not family:
        return huggingface.load(path, written, named, keys)
    config |= {key: False for key in written.keys() - config.keys() if key.startswith("do_")}  # null turns a step off
    steps = defaults | {key: value for key, value in config.items() if key in defaults or key not in OWN_KEYS}
    if isinstance(side := steps["size"], int):
        steps["size"] = dict.fromkeys(defaults["size"], side)
    elif "size" in config:
        steps.pop("max_size", None)  # it belongs to a size that is a number
    return Preprocess.model_validate(steps)


def _beyond(config: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """The keys that ask for more than Preprocess does."""
    followed = {*Preprocess.model_fields, *defaults, *HARMLESS}
    keys = [key for key, value in config.items() if value and FURTHER_STEP.fullmatch(key) and key not in followed]
    for key in "size", "crop_size":
        if isinstance(sides := config.get(key), dict):
            keys += [f"{key}.{side}" for side in sides if sides[side] and side not in Sides.model_fields]
    return [key for key in keys if (key, config.get(key)) != ("ensure_multiple_of", 1)]


def _unusual(config: dict[str, Any], family: str | None) -> list[str]:
    """The keys whose values this family takes otherwise than Preprocess would."""
    size, defaults = config.get("size"), DEFAULTS.get(family or "", {})
    sides = {side for side in size if size[side]} if isinstance(size, dict) else None
    usual = [{"shortest_edge"}, {"height", "width"}, {"shortest_edge", "longest_edge"}]
    cropped = config.get("do_center_crop")
    unusual = {
        "size": isinstance(size, list)
        or (sides is not None and sides not in (usual[:1] if family == "ConvNext" else usual))
        or (isinstance(size, int) and family in ("RTDetr", "Siglip")),
        "do_resize": family == "ConvNext" and config.get("do_resize") is False,
        "do_center_crop": cropped and "crop_size" not in defaults and (family != "ViT" or "crop_size" not in config),
        "do_normalize": family == "MobileViT" and config.get("do_normalize"),
    }
    return [key for key, found in unusual.items() if found and family]
