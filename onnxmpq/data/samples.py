"""A data set that is read from disk on demand, and its division by purpose."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.memory import shed, spilled

MIN_SAMPLES = 4
SMALL_ARRAY = 2000  # bytes
MAX_TUNING, MAX_VALIDATION = 64, 256


@dataclass(frozen=True, eq=False)
class Sample:
    """One run's worth of input: a row of stacked arrays (several, for a fixed batch), or a whole feed."""

    index: int
    read: Callable[[int], Feed]
    labels: Array | None = None
    group: int = -1  # the same for samples that are nearly the same. By default, each is a group of its own
    name: str = ""  # for the user: its file, or its row

    def __post_init__(self) -> None:
        if self.group < 0:
            object.__setattr__(self, "group", self.index)

    def load(self) -> Feed:
        """This may read a file, or run the float model."""
        return self.read(self.index)

    @classmethod
    def holding(cls, feed: Feed, index: int = 0, labels: Array | None = None, group: int = -1, name: str = "") -> Self:
        """The values wait in a file."""
        kept, size = {name: spilled(x, SMALL_ARRAY) for name, x in feed.items()}, sum(x.nbytes for x in feed.values())

        def read(_: int) -> Feed:
            shed(size)
            return dict(kept)

        return cls(index, read, labels, group, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels to another machine with its values."""
        return Sample.holding, (self.load(), self.index, self.labels, self.group, self.name)


@dataclass(frozen=True)
class Split:
    fit: Sequence[Sample]  # rounding and rescaling are fitted to these
    tune: Sequence[Sample]  # formats are priced and candidates compared on these
    validation: Sequence[Sample]  # only the finished file sees these

    @property
    def calibration(self) -> list[Sample]:
        return [*self.fit, *self.tune]

    def tuning_on(self, count: int) -> "Split":
        """The same split with at most `count` tuning samples; the other groups go to fitting."""
        kept = {sample.group for sample in self.tune[:count]}
        return replace(self, fit=[*self.fit, *(x for x in self.tune if x.group not in kept)], tune=self.tune[:count])

    def __iter__(self) -> Iterator[Sample]:
        return iter([*self.calibration, *self.validation])


def remembered(read: Callable[[int], Feed], count: int) -> list[Sample]:
    """Samples that are dear to read, so each is read once, and only if it is used."""
    first = cache(lambda index: Sample.holding(read(index)))
    return [Sample(index, lambda index: first(index).load()) for index in range(count)]


def shuffled(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Data sets are often sorted by class or by length, so every subset is a random one."""
    return [samples[i] for i in np.random.default_rng(seed).permutation(len(samples))]


def split(samples: Sequence[Sample], validation: Sequence[Sample] | None) -> Split:
    """A quarter of the groups for validation, unless that is given; a third of the rest for tuning."""
    if len(samples) < MIN_SAMPLES:
        raise InputError(
            f"{len(samples)} samples are too few to fit on some and check on others. "
            f"Give at least {MIN_SAMPLES}; a few hundred work best."
        )
    if len(groups := _groups(samples)) < MIN_SAMPLES:
        raise InputError(
            f"The {len(samples)} samples are copies or near-copies of only {len(groups)}, too few to fit on some and "
            f"check on others. Give at least {MIN_SAMPLES} that differ, as from other clips or documents."
        )
    if validation is None:
        held_out = min(len(groups) // 4, MAX_VALIDATION)
        validation, groups = _in_turns(groups[:held_out])[:MAX_VALIDATION], groups[held_out:]
    tuning = min(len(groups) // 3, MAX_TUNING)
    return Split(_in_turns(groups[tuning:]), _in_turns(groups[:tuning])[:MAX_TUNING], _in_turns(_groups(validation)))


def _groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return list(groups.values())


def _in_turns(groups: Sequence[Sequence[Sample]]) -> list[Sample]:
    """So that the first few are as varied as can be."""
    return [sample for turn in itertools.zip_longest(*groups) for sample in turn if sample]
