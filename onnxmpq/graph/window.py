"""The geometry of a sliding window, for convolutions and pools alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx import NodeProto

from onnxmpq.graph.model import attributes


@dataclass(frozen=True)
class Window:
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]  # the padding ahead of each axis
    after: Sequence[int]  # as much as the last window needs; negative if it leaves values unread

    @classmethod
    def of(cls, node: NodeProto, kernel: Sequence[int], wide: Sequence[int], narrow: Sequence[int]) -> Self:
        """The window that slides over sizes `wide` and gives sizes `narrow`."""
        given, n = attributes(node), len(kernel)
        strides, dilations = given.get("strides", [1] * n), given.get("dilations", [1] * n)
        totals = [
            (out - 1) * stride + (k - 1) * dilation + 1 - size
            for size, out, k, stride, dilation in zip(wide, narrow, kernel, strides, dilations, strict=True)
        ]
        mode = given.get("auto_pad", "NOTSET")
        if mode.startswith("SAME") or "output_shape" in given:
            before = [(max(total, 0) + (mode != "SAME_UPPER")) // 2 for total in totals]
        else:
            before = given.get("pads", [0] * n)[:n]
        return cls(kernel, strides, dilations, before, [t - b for t, b in zip(totals, before, strict=True)])

    @staticmethod
    def output_sizes(node: NodeProto, kernel: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """Of a Conv."""
        given, n = attributes(node), len(kernel)
        strides, pads = np.array(given.get("strides", 1)), np.array(given.get("pads", [0] * 2 * n))
        spans = np.subtract(kernel, 1) * given.get("dilations", 1) + 1
        same = given.get("auto_pad", "").startswith("SAME")
        room = np.subtract(sizes, 1) if same else sizes + pads[:n] + pads[n:] - spans
        return (room // strides + 1).tolist()

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * dilation + 1 for k, dilation in zip(self.kernel, self.dilations, strict=True)]
