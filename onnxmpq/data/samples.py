"""A data set that is read from disk on demand, and its division by purpose."""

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

    @property
    def feed(self) -> Feed:
        return self.read(self.index)

    @classmethod
    def holding(cls, feed: Feed, index: int = 0, labels: Array | None = None) -> Self:
        """The values wait in a file."""
        kept, size = {name: spilled(x, SMALL_ARRAY) for name, x in feed.items()}, sum(x.nbytes for x in feed.values())

        def read(_: int) -> Feed:
            shed(size)
            return dict(kept)

        return cls(index, read, labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels to another machine with its values."""
        return Sample.holding, (self.feed, self.index, self.labels)


@dataclass(frozen=True)
class Split:
    fit: Sequence[Sample]  # rounding and rescaling are fitted to these
    tune: Sequence[Sample]  # formats are priced and candidates compared on these
    validation: Sequence[Sample]  # only the finished file sees these

    @property
    def calibration(self) -> list[Sample]:
        return [*self.fit, *self.tune]

    def tuning_on(self, count: int) -> "Split":
        """The same split with at most `count` tuning samples; the others go to fitting."""
        return replace(self, fit=[*self.fit, *self.tune[count:]], tune=self.tune[:count])

    def __iter__(self) -> Iterator[Sample]:
        return iter([*self.calibration, *self.validation])


def remembered(read: Callable[[int], Feed], count: int) -> list[Sample]:
    """Samples that are dear to read, so each is read once, and only if it is used."""
    first = cache(lambda index: Sample.holding(read(index)))
    return [Sample(index, lambda index: first(index).feed) for index in range(count)]


def shuffled(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Data sets are often sorted by class or by length, so every subset is a random one."""
    return [samples[i] for i in np.random.default_rng(seed).permutation(len(samples))]


def split(samples: Sequence[Sample], validation: Sequence[Sample] | None) -> Split:
    """A quarter for validation, unless that is given; a third of the rest for tuning."""
    if len(samples) < MIN_SAMPLES:
        raise InputError(
            f"{len(samples)} samples are too few to fit on some and check on others. "
            f"Give at least {MIN_SAMPLES}; a few hundred work best."
        )
    if validation is None:
        held_out = min(len(samples) // 4, MAX_VALIDATION)
        validation, samples = samples[:held_out], samples[held_out:]
    tuning = min(len(samples) // 3, MAX_TUNING)
    return Split(samples[tuning:], samples[:tuning], validation)
