"""Whether the samples can speak for the shapes that a model is deployed with."""

import re
from collections.abc import Mapping, Sequence

from onnxmpq.data.feeds import Input
from onnxmpq.data.survey import DataSummary
from onnxmpq.errors import InputError
from onnxmpq.graph.model import Model


def check_reached(model: Model, data: DataSummary, shapes: Mapping[str, Sequence[int]]) -> None:
    """Sums over a longer axis outgrow the calibrated ranges. A sample that is tiled to that length would not show how.

    A batch may be of any size, and a decoder's cache, with its mask, of any length.
    """
    has_cache = any("past" in name.lower() for name in data.inputs)
    for value in model.declared_inputs:
        name, axes = value.name, [dim.dim_param.lower() for dim in value.type.tensor_type.shape.dim]
        is_of_cache = has_cache and re.search("past|mask", name, re.I)
        if name not in shapes or is_of_cache or not Input.of(value).accepts(tuple(shapes[name])):
            continue
        shape, largest = shapes[name], data.inputs[name].largest
        named = [axis for axis, word in enumerate(axes) if "batch" in word]
        batch = named or ([] if axes and re.search("seq|time|len|height", axes[0]) else [0])
        for axis, (size, reached) in enumerate(zip(shape, largest, strict=False)):
            if size > reached and axis not in batch:
                raise InputError(
                    f"--shape gives {name!r} a size of {size} on axis {axis}, but no sample has more than {reached}, "
                    f"so the result could not be checked there. Add samples of that size, or give a smaller --shape."
                )
