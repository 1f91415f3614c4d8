"""Samples from arrays, in memory or in files. Memory holds one sample at a time, and nothing is ever unpickled."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxmpq import memory
from onnxmpq.data.feeds import Input, conformed, match_names
from onnxmpq.data.files import in_order
from onnxmpq.data.samples import Sample, remembered
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Array, Feed

SUFFIXES = ".npz", ".npy"


def named(item: Any) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else {"one unnamed array": item}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file and the fix when numpy cannot read it."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) or "objects" in str(error) else first_line(error)
        raise InputError(
            f"{path} is not a readable file of numeric arrays: {cause}. Write it with numpy.save or numpy.savez. "
            "Samples of different shapes go in a folder, one file each."
        ) from error


def from_stacked_file(path: Path, inputs: Sequence[Input]) -> list[Sample]:
    with reading(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return from_stacks(named(_mapped(file)), inputs, str(path))
        with zipfile.ZipFile(path) as archive:
            members, stacks = {member.removesuffix(".npy"): member for member in archive.namelist()}, {}
            for name, key in match_names(members, inputs, str(path)).items():
                with archive.open(members[key]) as source, tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(source, copy, 1 << 20)
                    copy.seek(0)
                    stacks[name] = _mapped(copy)
        return from_stacks(stacks, inputs, str(path))


def _mapped(file: IO[bytes]) -> Array:
    short = np.lib.format.read_magic(file) == (1, 0)
    shape, transposed, dtype = (np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise ValueError("objects")
    return memory.view(memory.mapped(file), shape, dtype, file.tell(), transposed)


def from_stacks(arrays: Mapping[str, Any], inputs: Sequence[Input], where: str) -> list[Sample]:
    """Arrays with the samples on axis 0. An axis more than the input has means one whole feed per row."""
    stacks = {name: np.asarray(arrays[key]) for name, key in match_names(arrays, inputs, where).items()}
    rows: dict[str, int] = {}  # per run; 0 where a row is the whole input
    counts = {}
    for spec in inputs:
        if shape := stacks[spec.name].shape:
            whole = spec.dims is not None and len(shape) == len(spec.dims) + 1
            rows[spec.name] = 0 if whole else spec.batch
            counts[spec.name] = shape[0] // max(rows[spec.name], 1)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
        raise InputError(
            f"{where} has different numbers of samples: {listed}. Put the samples on axis 0 of each array."
        )

    def read(index: int) -> Feed:
        cut = {
            name: stacks[name][index * n : (index + 1) * n] if n else stacks[name][index] for name, n in rows.items()
        }
        memory.shed(sum(array.nbytes for array in cut.values()))
        return conformed(stacks | cut, inputs, f"{where}, sample {index},")

    return [Sample(index, read) for index in range(min(counts.values(), default=0))]


def from_files(files: Sequence[Path], inputs: Sequence[Input]) -> list[Sample]:
    def read(index: int) -> Feed:
        with reading(files[index]), files[index].open("rb") as file:
            return conformed(named(np.load(file)), inputs, str(files[index]))

    return remembered(read, len(files))


def from_test_data_sets(folders: Sequence[Path], inputs: Sequence[Input]) -> list[Sample]:
    """ONNX's own layout: input_0.pb, input_1.pb, … in each folder, named after the inputs or in their order."""

    def read(index: int) -> Feed:
        tensors = [_tensor(file) for file in in_order(folders[index].glob("input_*.pb"))]
        names = [spec.name for spec in inputs]
        keys = [tensor.name for tensor in tensors] if {t.name for t in tensors}.issuperset(names) else names
        with reading(folders[index]):
            arrays = dict(zip(keys, map(onnx.numpy_helper.to_array, tensors), strict=False))
        return conformed(arrays, inputs, str(folders[index]))

    return remembered(read, len(folders))


def _tensor(file: Path) -> onnx.TensorProto:
    try:
        tensor = onnx.TensorProto.FromString(file.read_bytes())
    except DecodeError as error:
        raise InputError(f"{file} is not an ONNX tensor. Write it with onnx.save_tensor.") from error
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{file} points to data in another file, which is not read. Save it with its values.")
    return tensor


def from_feed(index: int, item: Any, inputs: Sequence[Input]) -> Sample:
    return Sample.holding(conformed(named(item), inputs, f"Feed {index}"), index)
