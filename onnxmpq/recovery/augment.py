"""More inputs out of a few. They need not make sense, since the float model says what each should give."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Feed

FIRST_INDEX = 2**32  # beyond any real sample's
PLAIN_SHARE = 0.1  # of the samples beyond the first round
MIN_SIDE = 8  # a shorter axis holds channels, and not places
MIN_CROP = 0.5  # of a side


def augmented(samples: Sequence[Sample], count: int, varied: Collection[str], seed: int = 0) -> list[Sample]:
    """`count` samples: each of `samples` once, then variations in the inputs named `varied`. Those have no labels."""
    rng = np.random.default_rng(seed)
    plain, picks = rng.random(count) < PLAIN_SHARE, rng.integers(len(samples), size=(count, 2))
    return [
        samples[index]
        if index < len(samples)
        else samples[first]
        if plain[index]
        else Sample(FIRST_INDEX + index, partial(_variation, samples[first], samples[second], varied, seed))
        for index, (first, second) in enumerate(picks)
    ]


def _variation(sample: Sample, partner: Sample, varied: Collection[str], seed: int, index: int) -> Feed:
    feed, other, rng = sample.load(), partner.load(), np.random.default_rng([seed, index])
    for name in varied:
        x, y = feed[name], other[name]
        if not (x.size and y.size and x.ndim):
            continue
        if x.dtype.kind != "f":
            changed = _spliced(x, y, rng)
        elif x.ndim == 4 and len(places := _places(x)) == 2:
            changed = _cropped(x, places, rng)
            if x.shape == y.shape and rng.random() < 0.5:
                box = _box(x.shape, places, rng)
                changed[box] = _cropped(y, places, rng)[box]
        else:
            changed = x + rng.uniform(0, 0.5) * (y - x) if x.shape == y.shape and np.isfinite([x, y]).all() else x
        feed = feed | {name: np.ascontiguousarray(changed, x.dtype)}
    return feed


def _places(image: Array) -> list[int]:
    """The axes of height and width, whether the channels come first or last."""
    axes = (1, 2) if image.shape[3] < image.shape[1] else (2, 3)
    return [axis for axis in axes if image.shape[axis] >= MIN_SIDE]


def _cropped(image: Array, places: Sequence[int], rng: np.random.Generator) -> Array:
    """A random part, stretched to the whole, and mirrored half of the time."""
    for axis in places:
        last, share = image.shape[axis] - 1, rng.uniform(MIN_CROP, 1)
        at = (rng.uniform(0, 1 - share) + np.linspace(0, share, last + 1)) * last
        at = at[::-1] if axis == places[-1] and rng.random() < 0.5 else at
        before = np.minimum(at.astype(int), last - 1)
        weight = (at - before).astype(np.float32).reshape(-1, *[1] * (image.ndim - axis - 1))
        image = image.take(before, axis) * (1 - weight) + image.take(before + 1, axis) * weight
    return image


def _box(shape: tuple[int, ...], places: Sequence[int], rng: np.random.Generator) -> tuple[slice, ...]:
    box = [slice(None)] * len(shape)
    for axis in places:
        size = int(shape[axis] * rng.uniform(0.3, 0.8))
        box[axis] = slice(start := rng.integers(shape[axis] - size + 1), start + size)
    return tuple(box)


def _spliced(tokens: Array, others: Array, rng: np.random.Generator) -> Array:
    """Some tokens give way to another text's. Each text's commonest token, which may be padding, is left alone."""

    def content(ids: Array) -> Array:
        values, counts = np.unique(ids, return_counts=True)
        return ids != values[counts.argmax()]

    if not (pool := others[content(others)]).size:
        return tokens
    return np.where(content(tokens) & (rng.random(tokens.shape) < 0.25), rng.choice(pool, tokens.shape), tokens)
