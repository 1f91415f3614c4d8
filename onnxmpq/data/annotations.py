"""Labels that lie in pictures: a folder of masks, or the objects in a COCO file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image

from onnxmpq.data.classes import key
from onnxmpq.data.files import files_under, in_order, read_settings, with_suffix
from onnxmpq.errors import InputError
from onnxmpq.formats import Array
from onnxmpq.memory import spilled

# A class is numbered by its id, by its place among the ids, or as the model names it.
OBJECT = np.dtype(
    [("picture", "i4"), ("corners", "f8", 4), ("size", "f8", 2), ("crowd", "i4")]
    + [(numbering, "i4") for numbering in ("id", "place", "named")]
)


def read_masks(folder: Path, files: Sequence[Path]) -> list[Array]:
    """The mask with each file's name, which may go on after a _ or a -. Without files, all in order."""
    masks = in_order(with_suffix(files_under(folder), [".png"]))
    if not masks:
        raise InputError(f"The folder {folder} has no masks. Put a .png file in it for each sample.")
    exact, longer = defaultdict(list), defaultdict(list)
    for mask in masks:
        exact[mask.stem].append(mask)
        for end in (place for place, letter in enumerate(mask.stem) if letter in "_-."):
            longer[mask.stem[:end]].append(mask)
    matches = [exact[file.stem] or longer[file.stem] for file in files]
    for file, match in zip(files, matches, strict=True):
        if len(match) != 1:
            raise InputError(f"{folder} has {len(match)} masks for {file.name}. Give it one, named {file.stem}.png.")
    return [_mask(path) for path in [match[0] for match in matches] or masks]


def _mask(path: Path) -> Array:
    try:
        with Image.open(path) as image:
            pixels = np.atleast_3d(np.asarray(image))  # of a palette, its indices
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a picture. Save it again as PNG.") from error
    if pixels.shape[2] > 2 and np.any(pixels[..., :3] != pixels[..., :1]):
        raise InputError(f"{path} is in colour. Save masks in grey or with a palette, so that a pixel is its class.")
    return spilled(np.ascontiguousarray(pixels[..., 0]))


def read_coco(path: Path, files: Sequence[Path], classes: Mapping[str, int]) -> list[Array]:
    """Each file's objects. Without files, each image's, in order."""
    content = read_settings(path)
    try:
        images, found, named = content["images"], defaultdict(list), defaultdict(list)
        categories = {x["id"]: str(x.get("name")) for x in content["categories"]}
        places = {id_: place for place, id_ in enumerate(sorted(categories))}
        for note in content["annotations"]:
            found[note["image_id"]].append(note)
        for image in images if files else ():
            named[PureWindowsPath(image["file_name"]).stem].append(image)
        if stray := next((file for file in files if len(named[file.stem]) != 1), None):
            raise InputError(f"{path} has {len(named[stray.stem])} images named {stray.name}. Give each file one.")

        def objects(image: Mapping[str, float]) -> Array:
            rows = []
            for note in found[image["id"]]:
                (x, y, width, height), id_ = note["bbox"], note["category_id"]
                numbers = id_, places[id_], classes.get(key(categories[id_]), -1)
                size = image["width"], image["height"]
                rows.append((0, (x, y, x + width, y + height), size, note.get("iscrowd", 0), *numbers))
            return np.array(rows, OBJECT)

        return [objects(image) for image in [named[file.stem][0] for file in files] or images]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is not a COCO file ({type(error).__name__}: {error}). It needs images with their sizes, "
            "annotations with a bbox, and categories."
        ) from error
