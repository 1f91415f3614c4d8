"""Photos prepared by transformers' own image processors, in the versions that need only Pillow and numpy."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onnxmpq.data.files import beside, read_settings
from onnxmpq.data.preprocess import Pixels, Size
from onnxmpq.errors import InputError, first_line

TYPE_KEYS = "image_processor_type", "feature_extractor_type"
ARRAYS = "Prepare the photos as you do for inference, and give arrays."


class Named(NamedTuple):
    """How a config names its processor."""

    key: str
    value: str

    @property
    def name(self) -> str:
        return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", self.value)


@dataclass(frozen=True)
class TransformersProcessor:
    path: Path
    call: Any

    def pixels(self, photos: Sequence[Image.Image], fixed: Size | None) -> Pixels:
        try:
            found = self.call(images=list(photos), return_tensors="np")
            values = found["pixel_values"]
        except Exception as error:  # each processor raises its own
            raise InputError(
                f"transformers cannot follow {self.path}: {first_line(error).rstrip('.')}. {ARRAYS}"
            ) from error
        if values.ndim != 4 or (fixed and values.shape[2:] != fixed[::-1]):
            raise InputError(
                f"{self.path} gives pixels of shape {list(values.shape)}, which the model does not take. "
                "Correct its size or crop_size, or give arrays."
            )
        return Pixels(values.transpose(0, 2, 3, 1), found.get("pixel_mask", np.ones_like(values[:, 0])))


def named_processor(path: Path, config: dict[str, Any]) -> Named | None:
    """As in transformers, a config that names none has the one of the model_type in the config.json beside it."""
    if key := next((key for key in TYPE_KEYS if config.get(key)), None):
        return Named(key, str(config[key]))
    if path.name.endswith("processor_config.json") and "letterbox" not in config:
        model = read_settings(beside(path, "config.json"))
        return next((Named(key, str(model[key])) for key in (TYPE_KEYS[0], "model_type") if model.get(key)), None)
    return None


def load(path: Path, config: dict[str, Any], named: Named, keys: Sequence[str]) -> TransformersProcessor:
    """`keys` are those that call for it. Only the library's own classes run, never code that the config points to."""
    cause = ", ".join([f"{named.key} {named.value!r}", *keys])
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
    try:
        import transformers
        from huggingface_hub import constants
        from transformers.image_processing_backends import PilBackend
        from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
    except ImportError as error:
        raise InputError.missing_extra(f"{path}, with {cause},", "transformers") from error
    name = IMAGE_PROCESSOR_MAPPING_NAMES.get(named.value, {}).get("pil") or f"{named.name}ImageProcessorPil"
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True  # a few processors would fetch files
    try:
        kind = getattr(transformers, name, None)
        processor = kind.from_dict(dict(config)) if kind else None
    except Exception as error:
        raise InputError(
            f"transformers cannot follow {path}, with {cause}: {first_line(error).rstrip('.')}. {ARRAYS}"
        ) from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    if not isinstance(processor, PilBackend):
        raise InputError(f"{path} has {cause}, for which transformers has no processor that runs on Pillow. {ARRAYS}")
    return TransformersProcessor(path, processor)
