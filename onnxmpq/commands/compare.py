"""Measure any quantized file against its source."""

from typing import Any

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.load import Source
from onnxmpq.metrics.distances import TINY
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.reference import measure_quality
from onnxmpq.runtime.session import RuntimeRefusal
from onnxmpq.runtime.timing import time_against
from onnxmpq.sensitivity.attribution import attribute

LOCATED_SAMPLES = 8
SATURATED = 2.0  # × the error without fusion


def compare(given: ModelAndData, other: Source) -> dict[str, Any]:
    reference, metric, few, notes = given.reference, given.metric, given.tuning[:LOCATED_SAMPLES], [*given.notes]
    session = reference.open(other.path)
    outputs = {name: y.shape for name, y in few[0].expected.load().items()}
    if set(session.inputs) - set(given.example) or set(outputs) - set(session.outputs):
        raise InputError(
            f"{other.path} has other inputs or outputs than the float model: {', '.join(session.inputs)} → "
            f"{', '.join(session.outputs)}. Give a quantized form of the same model."
        )
    for name, y in session.run(few[0].sample.load()).items():
        if y.ndim != len(outputs.get(name, y.shape)):
            raise InputError(f"{other.path} gives {name!r} another shape. Give a quantized form of the same model.")
    quality = measure_quality(session, metric, given.tuning, "Running both models")
    timing = time_against(reference.session(), session, given.example, closely=True)

    fused, unfused = (measure_quality(x, metric, few, "").error for x in (session, reference.open(other.path, False)))
    if fused > SATURATED * unfused + 1e-6:
        notes.append(
            f"Without onnxruntime's fused kernels the error is {fused / max(unfused, TINY):.1f} times less. On x86 "
            "without VNNI they saturate on weights beyond ±64. The layers are ranked without that."
        )
    try:
        samples = [case.sample for case in few]
        entries = attribute(steadied(given.model), given.layers, steadied(other.model), metric, samples)
    except RuntimeRefusal as error:
        entries, notes = [], [*notes, f"The error cannot be located. {error}"]
    total = sum(entry.price for entry in entries) or 1
    layers = [
        {
            "name": entry.layers[-1],
            "with": entry.layers[:-1],
            "error": entry.price,
            "share": entry.price / total,
            "sqnr_db": float(-10 * np.log10(max(entry.noise_ratio, TINY))),
        }
        for entry in sorted(entries, key=lambda entry: -entry.price)
    ]
    measured = {key: getattr(quality, key) for key in ("accuracy", "error", "standard_error", "agreement", "sqnr_db")}
    return {
        "task": metric.task,
        "samples": quality.samples,
        "float": {"bytes": given.package.bytes, "latency_ms": timing.float_ms, "accuracy": quality.float_accuracy},
        "quantized": {"bytes": other.bytes, "latency_ms": timing.latency_ms, **measured},
        "intervals": {"error": list(quality.error_interval)},
        "layers": layers,
        "notes": notes,
    }
