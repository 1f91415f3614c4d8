"""A data set as the user names it: tell its kind, read it, and label it."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxmpq.data import arrays, images, texts
from onnxmpq.data.classes import class_indices, from_subfolders
from onnxmpq.data.feeds import Input, conformed
from onnxmpq.data.files import files_under, in_order, read_text, with_suffix
from onnxmpq.data.labels import Labels, labelled, read_labels
from onnxmpq.data.processors import read_processor
from onnxmpq.data.samples import MIN_SAMPLES, Sample, shuffled
from onnxmpq.data.streams import Stream, is_indexed, places, reservoir
from onnxmpq.data.tokens import Run, from_texts
from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed

Data = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any]
KINDS = "an .npz or .npy file, a text file, or a folder of feeds, photos or texts"


class Reading(NamedTuple):
    samples: list[Sample]
    notes: list[str]  # for the user, on how the data was understood


@dataclass(frozen=True, eq=False)
class Dataset:
    data: Data
    labels: Labels | None = None
    preprocess: str | os.PathLike[str] | None = None  # for images: a preset, or a preprocessor_config.json
    tokenizer: str | os.PathLike[str] | None = None  # for text

    def read(self, inputs: Sequence[Input], model: Path | None, run: Run, limit: int, seed: int) -> Reading:
        """At most `limit` samples, in an order that `seed` decides. `run` is the float model, whose file is `model`."""
        reader = _Reader(self, inputs, model, run)
        if not (samples := reader.read(limit, seed)):
            raise InputError("The data is empty: it has no samples, or fewer than the model's fixed batch. Add inputs.")
        labels = self.labels
        if labels is None and reader.subfolders:
            labels = from_subfolders(reader.subfolders, samples, model, run)
        if labels is not None:
            sizes = reader.rows or [reader.batch or len(np.atleast_1d(x.load()[inputs[0].name])) for x in samples]
            if isinstance(labels, str | os.PathLike):
                labels, notes = read_labels(Path(labels), reader.files, class_indices(model))
                reader.notes.extend(notes)
            samples = labelled(samples, labels, sizes)
        drawn = shuffled([sample for sample in samples if sample.read is not _passed_over], seed)[:limit]
        return Reading([replace(sample, name=reader.name(sample.index)) for sample in drawn], reader.notes)


def _passed_over(index: int) -> Feed:
    raise LookupError(f"Item {index} was not kept.")


@dataclass(eq=False)
class _Reader:
    dataset: Dataset
    inputs: Sequence[Input]
    model: Path | None
    run: Run
    files: list[Path] = field(default_factory=list)  # one per label, if the data is a folder
    subfolders: list[str] = field(default_factory=list)  # one per photo
    notes: list[str] = field(default_factory=list)
    batch: int = 0  # the labels per sample, if that is known without reading it
    rows: list[int] = field(default_factory=list)  # of each feed of an iterable, if there are labels

    def name(self, index: int) -> str:
        """Rows count from 0. A fixed batch of photos or texts is named after its first."""
        first, data = index * (self.batch or 1), self.dataset.data
        return self.files[first].relative_to(str(data)).as_posix() if self.files else f"row {first}"

    def read(self, limit: int, seed: int) -> list[Sample]:
        data = self.dataset.data
        if isinstance(data, str | os.PathLike):
            return self._folder(Path(data)) if Path(data).is_dir() else self._file(Path(data))
        if isinstance(data, Mapping) or (hasattr(data, "__array__") and not self.dataset.tokenizer):
            return arrays.from_stacks(arrays.named(data), self.inputs, "The data")
        if not (isinstance(data, Iterable) or is_indexed(data)):
            raise InputError(
                f"Data cannot be a {type(data).__name__}. Give a path, an array, a dict of arrays or feeds."
            )
        return self._iterable(np.asarray(data) if hasattr(data, "__array__") else data, limit, seed)

    def _iterable(self, data: Any, limit: int, seed: int) -> list[Sample]:
        labels = self.dataset.labels
        if isinstance(labels, str | os.PathLike):
            labels, _ = read_labels(Path(labels), [], class_indices(self.model))
        stream = Stream(data, limit, None if labels is None else len(np.atleast_1d(labels)), notes=self.notes)
        items = iter(stream)
        first = list(itertools.islice(items, 1))
        tokenized = not any(spec.dtype.hasobject for spec in self.inputs)  # or else several strings are a feed
        if first and (isinstance(first[0], str) or (tokenized and texts.is_text(first[0]))):
            values = ((f"Item {i} of the data", item) for i, item in enumerate([*first, *items]))
            return self._texts(texts.from_values(values, "the data"))
        if labels is None and is_indexed(data):
            return [arrays.from_feed(index, data[index], self.inputs) for index in places(len(data), limit, seed)]
        stream.rows = self._count_rows
        drawn = reservoir(itertools.chain(first, items), limit, seed, partial(arrays.from_feed, inputs=self.inputs))
        by_place = {sample.index: sample for sample in drawn}  # the others hold their labels' places
        return [by_place.get(index) or Sample(index, _passed_over) for index in range(len(self.rows))] or drawn

    def _count_rows(self, item: Any) -> int:
        feed = conformed(arrays.named(item), self.inputs, f"Feed {len(self.rows)}")
        self.rows.append(len(np.atleast_1d(feed[self.inputs[0].name])))
        return self.rows[-1]

    def _file(self, path: Path) -> list[Sample]:
        if not path.exists():
            raise InputError(f"There is no data at {path}. Give {KINDS}.")
        if path.suffix.lower() in texts.SUFFIXES:
            return self._texts(texts.read_texts(path))
        if path.suffix.lower() not in arrays.SUFFIXES:
            raise InputError(f"{path} is not {KINDS}. Save the model's inputs with numpy.savez.")
        return arrays.from_stacked_file(path, self.inputs)

    def _folder(self, folder: Path) -> list[Sample]:
        """Its kind is the one that an option names, or else the first that it has enough of. Other files are strays."""
        labels = self.dataset.labels
        own = Path(labels).resolve() if isinstance(labels, str | os.PathLike) else None
        files = [file for file in files_under(folder) if not (own and own.name == file.name and own == file.resolve())]
        kinds = {
            "feeds": with_suffix((file for file in files if file.parent == folder), arrays.SUFFIXES),
            "sets": [file.parent for file in files if file.name == "input_0.pb"],
            "photos": with_suffix(files, images.SUFFIXES),
            "texts": with_suffix(files, [".txt"]),
        }
        asked = "photos" if self.dataset.preprocess else "texts" if self.dataset.tokenizer else ""
        enough = [kind for kind in ("feeds", "sets", "photos") if len(kinds[kind]) >= MIN_SAMPLES]
        kind = asked if kinds.get(asked) else enough[0] if enough else max(kinds, key=lambda kind: len(kinds[kind]))
        if not kinds[kind]:
            raise InputError(f"The folder {folder} has no samples. Put .npz or .npy feeds, photos or .txt files in it.")
        self.files = in_order(kinds[kind])
        if kind == "texts":
            return self._texts(texts.Texts([read_text(file).strip() for file in self.files], []))
        if kind != "photos":
            return (arrays.from_files if kind == "feeds" else arrays.from_test_data_sets)(self.files, self.inputs)
        self.subfolders = [file.parent.name * (file.parent != folder) for file in self.files]
        processor = read_processor(self.dataset.preprocess, self.model)
        return self._batched(images.from_images(self.files, self.inputs, processor), len(self.files))

    def _texts(self, found: texts.Texts) -> list[Sample]:
        self.notes.extend(found.notes)
        samples = from_texts(found.texts, self.inputs, self.dataset.tokenizer, self.model, self.run)
        return self._batched(samples, len(found.texts))

    def _batched(self, samples: list[Sample], items: int) -> list[Sample]:
        self.batch = 1 if len(samples) == items else self.inputs[0].batch
        return samples
