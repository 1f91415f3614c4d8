"""Check arrays against a model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from onnx import ValueInfoProto, helper

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | None, ...] | None  # None for a free dimension, or for an unknown rank

    @classmethod
    def of(cls, value: ValueInfoProto) -> Self:
        if not value.type.HasField("tensor_type"):
            raise InputError(f"The model's input {value.name!r} is not a tensor. Export it with tensor inputs.")
        tensor = value.type.tensor_type
        dims = tuple(d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim)
        return cls(
            value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims if tensor.HasField("shape") else None
        )

    @property
    def batch(self) -> int:
        """The rows of one run."""
        return (self.dims and self.dims[0]) or 1

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(d in (None, n) for d, n in zip(self.dims, shape, strict=True))

    def describe(self) -> str:
        return "[" + ", ".join(str(d or "any") for d in self.dims or ()) + "]"


def match_names(names: Collection[str], inputs: Sequence[Input], where: str) -> dict[str, str]:
    """The array that feeds each input. A lone array feeds a lone input under any name; spare arrays are ignored."""
    if len(names) == len(inputs) == 1:
        return {inputs[0].name: next(iter(names))}
    if missing := [spec.name for spec in inputs if spec.name not in names]:
        raise InputError(
            f"{where} has no array for the model's input {', '.join(map(repr, missing))}; it holds "
            f"{', '.join(map(repr, names)) or 'nothing'}. Give one array per input, named after it, "
            "as with numpy.savez(path, **feed)."
        )
    return {spec.name: spec.name for spec in inputs}


def conformed(arrays: Mapping[str, Any], inputs: Sequence[Input], where: str) -> Feed:
    """One feed, in the model's own types."""
    source = match_names(arrays, inputs, where)
    return {spec.name: _conformed(np.asarray(arrays[source[spec.name]]), spec, where) for spec in inputs}


def _conformed(array: Array, spec: Input, where: str) -> Array:
    if not spec.accepts(array.shape):
        if not spec.accepts((1, *array.shape)):
            raise InputError(
                f"{where} has shape {list(array.shape)} for {spec.name!r}, but the model takes {spec.describe()}. "
                "Prepare the data as you do for inference."
            )
        array = array[None]
    if spec.dtype.kind == "O":
        return array.astype(object)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{where} holds {array.dtype} for {spec.name!r}, but the model takes {spec.dtype}. Convert it."
        )
    with np.errstate(all="ignore"):
        converted = np.array(array, spec.dtype, order="C")
    if spec.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"{where} has values for {spec.name!r} that {spec.dtype} cannot hold. Give {spec.dtype} data.")
    if spec.dtype.kind == "f" and not np.all(converted < np.inf):  # −inf is how additive masks are written
        raise InputError(f"{where} holds NaN or infinity in {spec.name!r}. Remove or repair that sample.")
    return converted
