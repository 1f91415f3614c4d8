"""The usual steps that make a photo a model's input, and the presets made of them."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, Field

from onnxmpq.errors import InputError
from onnxmpq.formats import Array

CONFIG = "preprocessor_config.json"
Side = Annotated[int, Field(ge=1, le=16_384)]
Size = tuple[int, int]  # width and height
LETTERBOX_GREY = "rgb(114, 114, 114)"


class Pixels(NamedTuple):
    values: Array  # [photos, height, width, channels]
    mask: Array  # [photos, height, width], with 0 for padding


class Processor(Protocol):
    def pixels(self, photos: Sequence[Image.Image], fixed: Size | None) -> Pixels:
        """`fixed` is the size that the model takes, if it takes only one."""


class Sides(BaseModel):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None

    @property
    def exact(self) -> Size | None:
        return (self.width, self.height) if self.width and self.height else None


class Preprocess(BaseModel):
    """The keys are those of preprocessor_config.json, and `letterbox`."""

    do_resize: bool = True
    size: Sides | Side = 224
    max_size: Side | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    crop_pct: Annotated[float, Field(gt=0.1, le=1)] | None = None
    do_center_crop: bool | None = None
    crop_size: Sides | Side | None = None
    letterbox: bool = False
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_flip_channel_order: bool = False
    do_normalize: bool = True
    image_mean: list[float] | float = 0
    image_std: list[Annotated[float, Field(gt=0)]] | Annotated[float, Field(gt=0)] = 1

    def pixels(self, photos: Sequence[Image.Image], fixed: Size | None) -> Pixels:
        """A batch is padded to its largest photo."""
        each = [self._values(np.atleast_3d(np.asarray(self._resized(photo, fixed)))) for photo in photos]
        values = np.zeros((len(each), *np.max([x.shape for x in each], axis=0)), np.float32)
        mask = np.zeros(values.shape[:3], np.int64)
        for index, x in enumerate(each):
            values[index, : x.shape[0], : x.shape[1]], mask[index, : x.shape[0], : x.shape[1]] = x, 1
        return Pixels(values, mask)

    def _resized(self, image: Image.Image, fixed: Size | None) -> Image.Image:
        sides, crop = _sides(self.size), _sides(self.crop_size) if self.do_center_crop and self.crop_size else None
        if isinstance(self.size, int) and not (crop or self.crop_pct or self.max_size):
            sides = Sides(height=self.size, width=self.size)
        wanted = fixed or sides.exact or _square(sides.shortest_edge or 224)
        if self.letterbox:
            return ImageOps.pad(image, wanted, self.resample, LETTERBOX_GREY)
        if self.crop_pct and (self.do_center_crop or min(wanted) < 384):  # as ConvNeXt's and ResNet's processor does
            factor = max(int(side / self.crop_pct) / own for side, own in zip(wanted, image.size, strict=True))
            return _centre(image.resize(_scaled(image.size, factor), self.resample), wanted)
        if self.do_resize and (sides.exact or self.crop_pct or (fixed and not crop)):
            image = image.resize((sides.exact if crop else None) or wanted, self.resample)
        elif self.do_resize:
            size = _within(image.size, sides.shortest_edge, sides.longest_edge or self.max_size)
            image = image.resize(size, self.resample)
        return _centre(image, fixed or crop.exact or _square(crop.shortest_edge or 224)) if crop else image

    def _values(self, pixels: Array) -> Array:
        """From [height, width, channels] in bytes."""
        values = pixels.astype(np.float32) * np.float32(self.rescale_factor if self.do_rescale else 1)
        values = values[..., ::-1] if self.do_flip_channel_order else values
        if not self.do_normalize:
            return values
        mean, deviation = (np.array(x, np.float32) for x in (self.image_mean, self.image_std))
        if values.shape[-1] == 1:
            return (values - mean.mean()) / deviation.mean()
        if {mean.size, deviation.size} - {1, values.shape[-1]}:
            raise InputError(f"image_mean and image_std need {values.shape[-1]} values each. Correct {CONFIG}.")
        return (values - mean) / deviation


def _preset(**keys: object) -> Preprocess:
    return Preprocess.model_validate(keys)


_CROPPED = {"crop_pct": 0.875, "do_center_crop": True}
PRESETS = {
    "imagenet": _preset(**_CROPPED, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]),
    "inception": _preset(**_CROPPED, image_mean=0.5, image_std=0.5),
    "caffe": _preset(**_CROPPED, do_rescale=False, do_flip_channel_order=True, image_mean=[103.939, 116.779, 123.68]),
    "clip": _preset(
        crop_pct=1,
        do_center_crop=True,
        resample=3,
        image_mean=[0.4815, 0.4578, 0.4082],
        image_std=[0.2686, 0.2613, 0.2758],
    ),
    "yolo": _preset(size=640, letterbox=True),
    "unit": _preset(),
    "raw": _preset(do_rescale=False),
}


def _sides(size: Sides | int) -> Sides:
    return size if isinstance(size, Sides) else Sides(shortest_edge=size)


def _square(side: int) -> Size:
    return side, side


def _scaled(size: Size, factor: float) -> Size:
    return max(int(size[0] * factor + 1e-6), 1), max(int(size[1] * factor + 1e-6), 1)


def _within(size: Size, shortest: int | None, longest: int | None) -> Size:
    """The largest with these proportions whose edges pass neither limit. It rounds as transformers does."""
    short, long = sorted(size)
    wanted = float(shortest or short)
    if longest and (not shortest or long / short * shortest > longest):
        wanted = longest * short / long
    if round(wanted) == short:
        return size
    edges = max(round(wanted), 1), int(wanted * long / short)
    return edges if size[0] < size[1] else edges[::-1]


def _centre(image: Image.Image, size: Size) -> Image.Image:
    left, top = (image.width - size[0]) // 2, (image.height - size[1]) // 2
    return image.crop((left, top, left + size[0], top + size[1]))
