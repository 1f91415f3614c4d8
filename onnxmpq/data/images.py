"""Samples from photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxmpq.data.feeds import Input, conformed
from onnxmpq.data.preprocess import Processor
from onnxmpq.data.samples import Sample, remembered
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Feed

SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"
FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"
MAX_ASPECT = 100


def from_images(files: Sequence[Path], inputs: Sequence[Input], processor: Processor) -> list[Sample]:
    images = [spec for spec in inputs if "mask" not in spec.name.lower()]
    if len(images) != 1 or len(images[0].dims or "nchw") not in (3, 4):
        listed = ", ".join(f"{spec.name!r} {spec.describe()}" for spec in inputs)
        raise InputError(f"Photos suit a model with one image input, but this one takes {listed}. Give arrays.")
    (spec,) = images
    dims = (spec.dims or (None,) * 4)[-3:]
    channels_last = dims[2] in (1, 3) and dims[0] not in (1, 3)
    channels, height, width = (dims[2], *dims[:2]) if channels_last else dims
    if channels not in (None, 1, 3):
        raise InputError(f"Photos have 1 or 3 channels, but the model takes {spec.describe()}. Give arrays.")
    batch, fixed = spec.batch if len(spec.dims or "nchw") == 4 else 1, (width, height) if width and height else None

    def read(index: int) -> Feed:
        photos = [_opened(file, "L" if channels == 1 else "RGB") for file in files[index * batch : (index + 1) * batch]]
        values, real = processor.pixels(photos, fixed)
        values = values if channels_last else values.transpose(0, 3, 1, 2)
        feed = {spec.name: values[0] if len(spec.dims or "nchw") == 3 else values}
        for mask in (other for other in inputs if other is not spec):  # one of another size marks no padding
            shape = tuple(size or free for size, free in zip(mask.dims or (None,) * 3, real.shape, strict=False))
            feed[mask.name] = real if shape == real.shape else np.ones(shape)
        return conformed(feed, inputs, str(files[index * batch]))

    return remembered(read, len(files) // batch)


def _opened(file: Path, mode: str) -> Image.Image:
    """Upright, as a viewer shows it."""
    try:
        with Image.open(file, formats=FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise ValueError(f"it is over {MAX_ASPECT} times as long as it is wide")
        if image.mode.startswith("I"):  # 16 bits, which a plain conversion would cut off at 255
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {first_line(error)}. Remove or replace it.") from error
