"""Distances between two arrays of outputs."""

import numpy as np

from onnxmpq.formats import Array

MASKED = 1e9  # a reference value this large is a mask, not a signal
TINY = 1e-30
PIECE = 1 << 16  # values per pass, so that temporaries stay in cache


def aligned(reference: Array, result: Array) -> tuple[Array, Array]:
    """Both as float32 of one shape, with masked values zeroed. Missing rows, as after a threshold, count as zeros."""
    reference, result = np.asarray(reference, np.float32), np.asarray(result, np.float32)
    if reference.shape != result.shape:
        shape = np.maximum(reference.shape, result.shape)
        reference, result = (np.pad(x, [(0, n) for n in shape - x.shape]) for x in (reference, result))
    if reference.size and max(reference.max(), -reference.min()) >= MASKED:
        real = np.abs(reference) < MASKED
        return np.where(real, reference, 0), np.where(real, result, 0)
    return reference, result


def mismatch(reference: Array, result: Array, weights: Array | None = None) -> float:
    """The share of values that differ; of rows, in any order, if that is less (detections have no order).

    In a mask, a pixel that differs counts by the `weights` of the class that it left and the one that it joined.
    """
    if weights is not None and reference.shape == result.shape and reference.size:
        moved = np.concatenate([x[reference != result] for x in (reference, result)]).astype(np.intp)
        return float(weights.take(moved, mode="clip").sum() / reference.size)
    in_place = float(np.mean(reference != result)) if reference.shape == result.shape and reference.size else 1.0
    if reference.ndim != 2:
        return in_place if reference.size or result.size else 0.0
    want, got = ({tuple(row) for row in rows.tolist()} for rows in (reference, result))
    unordered = 1 - len(want & got) / max(len(want), len(got)) if want or got else 0.0
    return min(in_place, unordered) if len(want) == len(reference) else in_place


def unit_rows(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def softmax(logits: Array) -> Array:
    p = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -60))  # the floor avoids slow denormal numbers
    return p / p.sum(-1, keepdims=True)


def divergence(reference: Array, result: Array, temperature: float = 1.0) -> float:
    """T²·KL(p‖q) at temperature T, which keeps its size as T changes."""
    total, step = 0.0, max(PIECE // reference.shape[-1], 1)
    for start in range(0, len(reference), step):
        pieces = reference[start : start + step], result[start : start + step]
        a, b = ((logits - logits.max(-1, keepdims=True)) / np.float32(temperature) for logits in pieces)
        p, q = np.exp(np.maximum(a, -60)), np.exp(np.maximum(b, -60))
        p_total, q_total = p.sum(-1, dtype=np.float64), q.sum(-1, dtype=np.float64)
        total += float(np.sum(np.vecdot(p, a - b) / p_total + np.log(q_total / p_total)))
    return temperature**2 * total / max(len(reference), 1)


def sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-np.clip(logits, -60, 60)))


def signs(like: Array, rng: np.random.Generator) -> Array:
    bits = np.unpackbits(np.frombuffer(rng.bytes(like.size // 8 + 1), np.uint8), count=like.size)
    return (bits.view(np.int8) * 2 - 1).astype(np.float32).reshape(like.shape)
