"""What the samples amount to: each input's range, and which samples repeat others."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxmpq.data.samples import MIN_SAMPLES, Sample, Split, split
from onnxmpq.data.sketches import Sketch, components, likeness, variety
from onnxmpq.errors import InputError
from onnxmpq.formats import Array
from onnxmpq.parallel import pmap

MIN_REDUNDANCY = 0.1  # any data has a few look-alikes; a share below this moves no interval by more than a twentieth
MAX_ROW = 64  # values; longer samples are not equal by chance
MAX_COINCIDENCES = 10  # times the equal pairs that independent columns would give


@dataclass(frozen=True)
class InputSummary:
    low: float | None  # of its finite values; None if it has none, or holds strings
    high: float | None
    largest: tuple[int, ...]  # size on each axis


@dataclass(frozen=True)
class DataSummary:
    inputs: Mapping[str, InputSummary]
    samples: int
    distinct: int  # with near-duplicates counted once
    variety: float  # of the input that varies most: 0 if all samples are the same, 1 if they share nothing


class Divided(NamedTuple):
    parts: Split
    summary: DataSummary
    notes: list[str]


class _Glance(NamedTuple):
    digest: bytes
    shape: tuple[int, ...]
    low: float
    high: float
    values: tuple[object, ...] | None  # if they are few


def divide(
    samples: Sequence[Sample], validation: Sequence[Sample] | None, names: Sequence[str], hold_out: bool
) -> Divided:
    """Group the samples, by the inputs with these `names`, and split them. Without `hold_out`, all are for tuning."""
    every, count = [*samples, *(validation or ())], len(samples)
    glances = dict(zip(names, zip(*pmap(lambda x: _glances(x, names), every), strict=True), strict=True))
    for part, option in (slice(count), "--data"), (slice(count, None), "--val-data"):
        _check_varies({name: x[part] for name, x in glances.items()}, option)
    # Masks and positions are the same for many samples, so the input that tells most of them apart decides.
    telling = max(names, key=lambda x: (len({y.digest for y in glances[x]}), np.prod(glances[x][0].shape)))
    sketches = list(pmap(lambda sample: Sketch.of(sample.load()[telling]), every))
    places = np.array([sample.index for sample in every])
    places[count:] += places.max() + 1
    groups, chains, alike = _grouped(glances, sketches, places)
    every = [replace(sample, group=int(group)) for sample, group in zip(every, groups, strict=True)]

    if validation is not None:
        parts = split([every[i] for i in _in_chains(chains[:count], places)], every[count:])
    else:
        parts = split([every[i] for i in _in_chains(chains, places)], None) if hold_out else Split([], every, [])
    calibrating, distinct, notes = np.isin(groups, [x.group for x in parts.calibration]), len(set(groups)), []
    if validation is not None:
        calibrating[count:] = False
    seen = {every[i] for i in np.flatnonzero(alike[calibrating].any(axis=0) | np.isin(groups, groups[calibrating]))}
    if len(fresh := [sample for sample in parts.validation if sample not in seen]) < len(parts.validation):
        repeats = f"{len(parts.validation) - len(fresh)} of the {len(parts.validation)} validation samples"
        if len(fresh) < (MIN_SAMPLES if validation else 1):
            raise InputError(
                f"{repeats} repeat calibration samples, or nearly, so they cannot check the result. "
                + ("Give other inputs as --val-data, or leave it out." if validation else "Give more varied inputs.")
            )
        notes.append(f"{repeats} repeat calibration samples, or nearly, and were left out.")
    if distinct < len(every):
        notes.append(
            f"The {len(every)} samples count as {distinct}, since some are the same or nearly so. "
            "Such samples stay in one part of the split."
        )
    inputs = {name: _summary(x) for name, x in glances.items()}
    return Divided(
        replace(parts, validation=fresh), DataSummary(inputs, len(every), distinct, variety(sketches)), notes
    )


def _glances(sample: Sample, names: Sequence[str]) -> list[_Glance]:
    def glance(array: Array) -> _Glance:
        values = tuple(array.ravel().tolist()) if array.size <= MAX_ROW else None
        if array.dtype.hasobject:
            return _Glance(hashlib.sha256(ascii(array.tolist()).encode()).digest(), array.shape, np.inf, -np.inf, None)
        digest = hashlib.sha256(repr(array.shape).encode() + array.tobytes()).digest()
        finite = array[array > -np.inf] if array.size and array.min() == -np.inf else array
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (np.inf, -np.inf)
        return _Glance(digest, array.shape, low, high, values)

    feed = sample.load()
    return [glance(feed[name]) for name in names]


def _summary(glances: Sequence[_Glance]) -> InputSummary:
    low, high = min(x.low for x in glances), max(x.high for x in glances)
    largest = tuple(map(max, itertools.zip_longest(*(x.shape for x in glances), fillvalue=0)))
    return InputSummary(low, high, largest) if low <= high else InputSummary(None, None, largest)


def _check_varies(glances: Mapping[str, Sequence[_Glance]], option: str) -> None:
    """One input may well be constant, as token types are, so long as another is not."""
    faults = []
    for name, own in glances.items():
        if len(own) < 2:
            return
        if (summary := _summary(own)).low is not None and summary.low == summary.high:
            faults.append(f"{name!r} is {summary.low:g} throughout")
        elif len({x.digest for x in own}) == 1:
            faults.append(f"{name!r} is the same in every sample")
        else:
            return
    raise InputError(
        f"{option} is constant: {', and '.join(faults[:3])}. It says nothing of other inputs. "
        "Give real ones, prepared as for inference."
    )


def _grouped(
    glances: Mapping[str, Sequence[_Glance]], sketches: Sequence[Sketch], places: Array
) -> tuple[Array, Array, Array]:
    """Each sample's group and chain, and the pairs that are alike.

    A long video, or windows that slide along one series, are a chain whose ends have nothing in common. It is cut into
    groups, each of the samples that are related to its first.
    """
    _, kinds = np.unique(
        [b"".join(y.digest for y in x) for x in zip(*glances.values(), strict=True)], return_inverse=True
    )
    same = kinds[:, None] == kinds
    if _are_coincidences(same, glances):
        same = np.eye(len(kinds), dtype=bool)
    ranks = places.argsort().argsort()
    alike, related = likeness(sketches, abs(ranks[:, None] - ranks) == 1)
    alike = alike & (kinds[:, None] != kinds) | same
    chains, exact = components(alike), components(same)
    if len(set(chains)) > (1 - MIN_REDUNDANCY) * len(set(exact)):
        return exact, exact, same
    groups = np.full(len(chains), -1)
    for first in places.argsort():
        if groups[first] < 0:
            groups[(groups < 0) & (chains == chains[first]) & (related[first] | alike[first])] = first
    return groups, chains, alike


def _are_coincidences(same: Array, glances: Mapping[str, Sequence[_Glance]]) -> bool:
    """Whether the samples are rows of so few values that some are bound to be equal."""
    chance, pairs = 1.0, max(len(same) * (len(same) - 1), 1)
    for own in glances.values():
        if any(x.values is None for x in own):
            return False
        for column in itertools.zip_longest(*(x.values or () for x in own)):
            chance *= sum(n * (n - 1) for n in Counter(column).values()) / pairs
    return bool(same.sum() - len(same) <= MAX_COINCIDENCES * chance * pairs)


def _in_chains(chains: Array, places: Array) -> Array:
    """An order in which each chain is whole and in its own order, so that the split cuts it as seldom as can be."""
    by_place = places[: len(chains)].argsort()
    _, firsts, which = np.unique(chains[by_place], return_index=True, return_inverse=True)
    return by_place[by_place[firsts][which].argsort(kind="stable")]  # where the seed put each chain's first sample
