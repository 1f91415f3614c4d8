"""Read a detector's outputs, whichever way it lays them out, as rows of a box, a score and a class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxmpq.formats import Array, Feed
from onnxmpq.metrics.distances import TINY, sigmoid, softmax
from onnxmpq.metrics.measures import is_whole

MAX_LISTED = 1000  # rows; more are a grid of candidates that still overlap
LOOKED_AT = 16  # samples
STRAYS = 0.01  # the share of edges that a detector may have the wrong way round
# By the width of a single output: the columns of the box, the score and the class, as detectors are known to have them.
JOINED = {6: [(0, 4, 5), (0, 5, 4), (2, 1, 0)], 7: [(3, 2, 1), (1, 6, 5), (1, 5, 6), (0, 4, 5)]}


class Rows(NamedTuple):
    """Of one picture."""

    corners: Array
    scores: Array
    classes: Array

    def at(self, places: Array) -> "Rows":
        return Rows(*(values[places] for values in self))


@dataclass(frozen=True)
class Layout:
    """The outputs side by side make one table, [pictures, rows, columns]."""

    outputs: Sequence[str]
    transposed: bool = False  # the one output has a column for each row
    box: int = 0  # the first of four columns
    centred: bool = False  # a box is its centre and its size, and not its corners
    scores: range = range(4, 5)  # one column, or one for each class
    label: int | None = None
    objectness: bool = False  # the column ahead of the scores multiplies them
    logits: bool = False
    background: int | None = None  # among the scores, which then share one softmax

    def table(self, outputs: Feed) -> Array:
        """A backward pass leaves out integer outputs. They are then zeros."""
        first = outputs[self.outputs[0]]
        if self.transposed:
            return first.swapaxes(1, 2).astype(np.float32)
        lead = (1, *first.shape[:-1])[-2:]
        parts = [outputs.get(name, np.zeros(first.shape[:-1])) for name in self.outputs]
        return np.concatenate([x.reshape(*lead, _width(x, first)) for x in parts], axis=-1, dtype=np.float32)

    def split(self, table: Array, like: Feed) -> Feed:
        """The inverse of `table`."""
        if self.transposed:
            return {self.outputs[0]: table.swapaxes(1, 2)}
        widths = [_width(like[name], like[self.outputs[0]]) if name in like else 1 for name in self.outputs]
        parts = np.split(table, np.cumsum(widths)[:-1], axis=-1)
        return {
            name: part.reshape(like[name].shape) for name, part in zip(self.outputs, parts, strict=True) if name in like
        }

    def rows(self, picture: Array) -> Rows:
        box, chances = picture[:, self.box : self.box + 4], self._chances(picture)
        if self.background is not None:
            chances[:, self.background] = 0
        corners = np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2]) if self.centred else box
        scores = chances.max(-1) * (picture[:, self.scores.start - 1] if self.objectness else 1)
        return Rows(corners, scores, chances.argmax(-1) if self.label is None else picture[:, self.label])

    def gradient(self, picture: Array, at_corners: Array, at_scores: Array) -> Array:
        """A gradient at the `rows`, taken back to their columns."""
        found, rows, chances = np.zeros_like(picture), self.rows(picture), self._chances(picture)
        near, far = at_corners[:, :2], at_corners[:, 2:]
        found[:, self.box : self.box + 4] = np.hstack([near + far, (far - near) / 2]) if self.centred else at_corners
        slopes = 1.0 * (np.arange(len(self.scores)) == rows.classes[:, None] * (self.label is None))
        if self.logits:
            slopes = rows.scores[:, None] * (slopes * (1 - chances) if self.background is None else slopes - chances)
        if self.objectness:
            found[:, self.scores.start - 1] = at_scores * chances.max(-1)
            slopes *= picture[:, self.scores.start - 1, None]
        found[:, self.scores] = at_scores[:, None] * slopes
        return found

    def _chances(self, picture: Array) -> Array:
        scores = picture[:, self.scores]
        return scores if not self.logits else sigmoid(scores) if self.background is None else softmax(scores)


def overlaps(a: Array, b: Array, crowds: Array | bool = False) -> Array:
    """IoU between the corners in `a` and those in `b`. With a crowd, the share of `a` that lies inside it."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared, (own, other) = sides.clip(0).prod(-1), ((x[:, 2:] - x[:, :2]).clip(0).prod(-1) for x in (a, b))
    return np.nan_to_num(shared / np.maximum(own[:, None] + np.where(crowds, 0, other - shared), TINY))


def find_layout(references: Sequence[Feed]) -> Layout | None:
    """From the values that the float model gives. None if they cannot be detections."""
    fullest = max(references, key=lambda outputs: sum(y.size for y in outputs.values()))
    if not (layout := _outputs(fullest)):
        return None
    some = [fullest, *references[:LOOKED_AT]]
    table = np.concatenate([picture for outputs in some for picture in layout.table(outputs)])
    if not len(table) or not (layout := _columns(layout, table, layout.table(fullest).shape[1] > MAX_LISTED)):
        return None
    boxes = table[:, layout.box : layout.box + 4]
    boxes = boxes[np.ptp(boxes, axis=1) > 0]  # the others pad a list
    if np.sum(boxes[:, 2:] < boxes[:, :2]) <= STRAYS * boxes.size:
        return layout
    return replace(layout, centred=True) if np.sum(boxes[:, 2:] < 0) <= STRAYS * boxes.size else None


def _outputs(outputs: Feed) -> Layout | None:
    tables = {name: y for name, y in outputs.items() if y.ndim in (2, 3) and y.dtype.kind == "f"}
    for name, boxes in sorted(tables.items(), key=lambda x: ("box" not in x[0].lower(), x[1].min(initial=0) < 0)):
        lead = boxes.shape[:-1]
        beside = [x for x, y in outputs.items() if x != name and lead in (y.shape, y.shape[:-1])]
        beside = [name for name in beside if outputs[name].dtype.kind == "f" or _is_index(outputs[name], boxes)]
        if boxes.shape[-1] == 4 and beside:
            return Layout([name, *beside])
    for name, y in tables.items():
        transposed = y.ndim == 3 and y.shape[2] > max(y.shape[1], MAX_LISTED // 4)
        if y.shape[1 if transposed else -1] > 4 and (y.ndim == 3 or y.shape[-1] <= max(JOINED)):
            return Layout([name], transposed)
    return None


def _columns(layout: Layout, table: Array, is_grid: bool) -> Layout | None:
    width, is_joined = table.shape[1], len(layout.outputs) == 1
    whole = [is_whole(column) for column in table.T]
    for box, score, label in JOINED.get(width, []) if is_joined else []:
        if whole[label] and not whole[score] and np.abs(table[:, score]).max() <= 1:
            return replace(layout, box=box, scores=range(score, score + 1), label=label)
    if not (graded := [column for column in range(4, width) if not whole[column]]):
        return None
    if len(graded) == 1:
        label_ = next((column for column in range(4, width) if whole[column]), None)
        layout = replace(layout, scores=range(graded[0], graded[0] + 1), label=label_)
    else:
        objectness = is_joined and is_grid and not layout.transposed
        layout = replace(layout, scores=range(4 + objectness, width), objectness=objectness)
    scores = table[:, layout.scores]
    logits = bool(scores.max() > 1 or np.any((scores < 0) & (scores != -1)))  # −1 pads a list
    votes = np.bincount(scores.argmax(-1), minlength=len(layout.scores))
    is_shared = len(votes) > 1 and (logits or np.allclose(scores.sum(-1), 1, atol=1e-2))
    ends = [end for end in (len(votes) - 1, 0) if is_shared and votes[end] > len(table) / 2]
    background = next((end for end in ends if np.median(scores[:, end]) > 0), None)
    return replace(layout, logits=logits, background=background)


def _is_index(output: Array, boxes: Array) -> bool:
    return output.dtype.kind in "iu" and _width(output, boxes) == 1


def _width(output: Array, boxes: Array) -> int:
    return int(output.shape[-1]) if output.ndim == boxes.ndim else 1
