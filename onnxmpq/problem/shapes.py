"""A feed of the shapes that a model is deployed with, and every tensor's shape for it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from onnx import shape_inference

from onnxmpq.data.feeds import Input
from onnxmpq.errors import InputError
from onnxmpq.formats import Feed
from onnxmpq.graph.model import Model, Seen
from onnxmpq.graph.package import Shapes
from onnxmpq.runtime.session import RuntimeRefusal, trace

MAX_VALUES = 2**28
MAX_NAMED = 6  # inputs in one message
MAX_TRACED_BYTES = 500_000_000  # a trace holds every tensor at once
ASSUMED_LENGTH, ASSUMED_SIDE = 128, 224  # for free axes, other than the batch, when there is no data


def deployed_feed(model: Model, shapes: Shapes, example: Feed | None = None) -> Feed:
    """A feed of the deployed shapes: `example`, repeated or cut to size, or else ones.

    A free axis that the model names, such as "batch", takes its size in every input from whichever input gives it.
    The inputs that go with token ids take the sizes that fit those.
    """
    declared = {value.name: value for value in model.declared_inputs}
    inputs = {name: Input.of(value) for name, value in declared.items()}
    axes = {name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for name, value in declared.items()}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"--shape names {name!r}, but the model's inputs are {', '.join(map(repr, inputs))}.")
        if not inputs[name].accepts(tuple(shape)) or min(shape, default=1) < 1:
            raise InputError(
                f"--shape gives {list(shape)} for {name!r}, but the model takes {inputs[name].describe()}."
            )
        sizes |= {axis: size for axis, size in zip(axes[name], shape, strict=False) if axis}

    given, wanted = {}, {}
    for name, spec in inputs.items():
        if not example and spec.dims is None and name not in shapes:
            raise InputError(
                f"The model does not say what shape {name!r} has. Give it, like --shape {name}=1x3x224x224."
            )
        given[name] = values = (
            example[name]
            if example
            else np.full(_assumed(spec.dims or ()), "" if spec.dtype == object else 1, spec.dtype)
        )
        named = axes[name] or [""] * values.ndim
        usual = [sizes.get(axis, size) for axis, size in zip(named, values.shape, strict=True)]
        wanted[name] = tuple(shapes.get(name) or usual)
    if shapes or not example:
        wanted |= _fitted_to_tokens(inputs, wanted, shapes)

    feed = {}
    for name, values in given.items():
        shape = wanted[name]
        if np.prod(shape, dtype=float) > MAX_VALUES:
            raise InputError(
                f"--shape makes {name!r} over {MAX_VALUES:,} values, too many to run. Use a smaller batch."
            )
        if values.ndim == len(shape) and values.size:
            feed[name] = values[np.ix_(*(np.arange(new) % old for new, old in zip(shape, values.shape, strict=True)))]
        feed[name] = np.asarray(feed.get(name, np.resize(values, shape)))
    return feed


def _fitted_to_tokens(inputs: Mapping[str, Input], wanted: Shapes, given: Shapes) -> dict[str, tuple[int, ...]]:
    """A language model's mask, positions, token types and cache, whose axes' names seldom show how they are tied."""

    def named(pattern: str) -> list[str]:
        return [name for name, spec in inputs.items() if spec.dims and re.search(pattern, name, re.I)]

    def free_axes(name: str) -> list[int]:
        return [axis for axis, size in enumerate(inputs[name].dims or ()) if not size]

    others = named("encoder")  # of the text that a decoder attends to, which has a length of its own
    caches = [x for x in named("past") if len(wanted[x]) > 2 and free_axes(x) and x not in others]
    masks, beside = (
        [x for x in named(pattern) if len(wanted[x]) <= 2 and x not in others]
        for pattern in ("mask", "position|token_type|segment")
    )
    whole = [x for x, spec in inputs.items() if spec.dtype.kind in "iu" and len(wanted[x]) == 2]
    if len(ids := [x for x in whole if x not in (*masks, *beside, *others)]) != 1:
        return {}
    batch, length = wanted[ids[0]]
    pasts = {x: wanted[x][free_axes(x)[-1]] for x in caches}
    pasts |= {x: max(given[x][-1] - length, 0) for x in masks if caches and x in given}
    past = next((pasts[x] for x in pasts if x in given), next(iter(pasts.values()), 0))
    lengths = dict.fromkeys(caches, past) | dict.fromkeys(masks, past + length) | dict.fromkeys(beside, length)

    fitted = {}
    for name in lengths.keys() - given.keys():
        free, last = free_axes(name), free_axes(name)[-1] if name in caches else len(wanted[name]) - 1
        sizes = {0: batch} | {last: lengths[name]}
        fitted[name] = tuple(sizes.get(axis, size) if axis in free else size for axis, size in enumerate(wanted[name]))
    return fitted


def trace_at(model: Model, feed: Feed) -> dict[str, Seen]:
    """Every tensor's shape for `feed`."""
    try:
        return _extrapolated(model, feed) or trace(model, feed)
    except RuntimeRefusal as error:
        tried = " ".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in list(feed.items())[:MAX_NAMED])
        raise InputError(
            f"The model does not run at the shapes {tried}{' …' * (len(feed) > MAX_NAMED)}. "
            f"Give each input that must differ a --shape, such as --shape {tried.split()[0]}. {error}"
        ) from error


def _extrapolated(model: Model, feed: Feed) -> dict[str, Seen] | None:
    """From batches of 2 and 3, for a batch too large to trace. None unless the first axis does behave as a batch."""
    free = [spec.name for spec in map(Input.of, model.declared_inputs) if spec.dims and not spec.dims[0]]
    batches = {len(feed[name]) for name in free}
    if len(batches) != 1 or (batch := batches.pop()) <= 3:
        return None
    try:
        two, three = (trace(model, feed | {name: feed[name][:n] for name in free}) for n in (2, 3))
    except RuntimeRefusal:
        return None
    pairs = {name: list(zip(x.shape, three[name].shape, strict=False)) for name, x in two.items()}
    if not all(a == b or 3 * a == 2 * b for sizes in pairs.values() for a, b in sizes):
        return None
    seen = {
        name: Seen(tuple(a if a == b else a // 2 * batch for a, b in sizes), two[name].dtype)
        for name, sizes in pairs.items()
    }
    held = sum(x.size * x.dtype.itemsize for name, x in seen.items() if name in model.producer)
    one_each = all(two[name] != three[name] for name in model.outputs if name in two)
    return seen if held > MAX_TRACED_BYTES and one_each and _fits_inference(model, seen) else None


def _fits_inference(model: Model, seen: Mapping[str, Seen]) -> bool:
    """Whether each size that onnx can work out from those of the inputs is as in `seen`."""
    proto = model.skeleton()
    for value in (value for value in proto.graph.input if value.name in seen):
        for dim, size in zip(value.type.tensor_type.shape.dim, seen[value.name].shape, strict=False):
            dim.dim_value = size
    with suppress(shape_inference.InferenceError):
        proto = shape_inference.infer_shapes(proto, data_prop=True)
    return all(
        dim.dim_value in (0, size)
        for value in (*proto.graph.value_info, *proto.graph.output)
        if value.name in seen
        for dim, size in zip(value.type.tensor_type.shape.dim, seen[value.name].shape, strict=False)
    )


def _assumed(dims: Sequence[int | None]) -> list[int]:
    return [
        size or (1 if axis == 0 else ASSUMED_SIDE if len(dims) == 4 else ASSUMED_LENGTH)
        for axis, size in enumerate(dims)
    ]
