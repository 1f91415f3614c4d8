"""Number formats: how a layer computes, and the grids that its weights and activations lie on."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
import numpy.typing as npt

from onnxmpq.errors import InputError

Array = npt.NDArray[Any]
Feed = dict[str, Array]

# Targets speak of layers by class. "other" is any weight that can only be stored as integers, not computed with.
LayerKind = Literal["conv", "depthwise", "dense", "embedding", "other"]

FLOAT_BITS = 32
CODED_WIDTHS = (2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7)
CODED_LIMIT = 64  # suits every kernel, so that all can share one rounding
SMALL_FLOATS: dict[float, type] = {8: ml_dtypes.float8_e4m3fn, 16: np.float16}


@dataclass(frozen=True, order=True)
class Format:
    """One way to run a layer. The default leaves it as it is."""

    weight_bits: float = FLOAT_BITS
    activation_bits: int = FLOAT_BITS
    dynamic: bool = False  # the input's scale is found at run time, row by row
    block: int = 0  # weights per scale; 0 is one scale per output channel
    coded: bool = False  # the weights are in a variable-length code, and `weight_bits` is about their average
    floating: bool = False  # float8 or float16, and not integers

    @property
    def is_float(self) -> bool:
        return self.weight_bits == FLOAT_BITS

    @property
    def is_static(self) -> bool:
        """Whether the input is quantized with a calibrated range."""
        return self.activation_bits < FLOAT_BITS and not self.dynamic and self != FLOAT16

    @property
    def has_own_kernel(self) -> bool:
        """False if the layer runs on the float kernel, with weights that were unpacked as the model loaded."""
        return self.activation_bits < FLOAT_BITS or bool(self.block)

    @property
    def storage(self) -> "Format":
        """The part that concerns the weights alone."""
        return replace(self, activation_bits=FLOAT_BITS, dynamic=False)

    def __str__(self) -> str:
        if self.is_float or self.floating:
            return "float" if self.is_float else f"fp{self.weight_bits}"
        weights = f"w{'~' if self.coded else ''}{self.weight_bits:g}{f'b{self.block}' if self.block else ''}"
        return f"{weights}a{self.activation_bits}{'d' if self.dynamic else ''}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "float":
            return cls()
        if text in ("fp8", "fp16"):
            return cls(int(text[2:]), int(text[2:]), floating=True)
        if not (match := re.fullmatch(r"w(?:~(\d+\.?\d*)|(\d+))(?:b(\d+))?a(\d+)(d?)", text)):
            raise InputError(f"{text!r} is not a format. Write it like w4a8, w~3.5a8, w8a8d, w4b128a32, fp16 or float.")
        bits = float(match[1]) if match[1] else int(match[2])
        return cls(bits, int(match[4]), bool(match[5]), int(match[3] or 0), bool(match[1]))


FLOAT, FLOAT16, INT8 = Format(), Format(16, 16, floating=True), Format(8, 8)


@dataclass(frozen=True, order=True)
class Grid:
    """The values that a weight's code may take, and how many weights share a scale."""

    bits: float
    block: int = 0
    limit: int = 127  # the largest magnitude that the kernel multiplies without saturating
    coded: bool = False
    floating: bool = False

    @property
    def is_wide(self) -> bool:
        """Its integers take more than a byte, so they are only ever stored, and never computed with."""
        return self.bits > 8 and not self.floating

    @property
    def low(self) -> int:
        return -self.high if self.coded or self.floating else max(-int(2 ** (self.bits - 1)), -self.limit)

    @property
    def high(self) -> int:
        if self.floating:
            return int(ml_dtypes.finfo(SMALL_FLOATS[self.bits]).max)
        return self.limit if self.coded else min(int(2 ** (self.bits - 1)) - 1, self.limit)

    def within(self, limit: int) -> "Grid":
        """This grid inside ±limit: the same grid, if it already is."""
        return replace(self, limit=limit) if limit < -self.low and self.bits <= 8 and not self.floating else self

    def snap(self, values: Array) -> Array:
        """The nearest codes, for values that are already divided by their scale."""
        inside = np.clip(values, self.low, self.high)
        if self.floating:
            return inside.astype(SMALL_FLOATS[self.bits])
        return np.rint(inside, out=inside).astype(np.int16 if self.is_wide else np.int8)


@dataclass(frozen=True, order=True)
class Levels:
    """The values that an activation's code may take."""

    bits: int = 8
    signed: bool = False
    symmetric: bool = False  # the zero point is 0
    floating: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(SMALL_FLOATS[8] if self.floating else f"{'i' if self.signed else 'u'}{1 + (self.bits > 8)}")

    @property
    def low(self) -> int:
        return -self.high if self.floating else -(2 ** (self.bits - 1)) * self.signed

    @property
    def high(self) -> int:
        return int(ml_dtypes.finfo(SMALL_FLOATS[8]).max) if self.floating else 2 ** (self.bits - self.signed) - 1


Site = tuple[str, Levels]  # a tensor, quantized one way
