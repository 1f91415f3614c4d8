"""The sensitivity table: what each layer's weights and input cost by themselves."""

import time
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from onnxmpq.cache import Cache
from onnxmpq.errors import InputError
from onnxmpq.formats import Grid, Levels
from onnxmpq.goals import Goals
from onnxmpq.graph.chance import steadied
from onnxmpq.metrics import ERROR_NAMES, Metric, Output, fit_metric
from onnxmpq.metrics.distances import TINY
from onnxmpq.prepare.calibration import Calibrated
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.pricing import Wanted, price_formats
from onnxmpq.recovery.findings import classify, findings
from onnxmpq.report.records import Finding
from onnxmpq.sensitivity.calibration import calibrate


def diagnose(given: ModelAndData, method: str, metric: str | None, bits: Collection[int]) -> dict[str, Any]:
    start, layers = time.perf_counter(), given.layers
    given = replace(given, metric=_metric(given, metric))
    axes = {layer.input: layer.channel_axis for layer in layers if layer.multiplies}
    (statistics,) = calibrate(steadied(given.model), axes, given.samples.tune)
    usable = [layer for layer in layers if np.isfinite(layer.reach)]
    grids = {layer.store: {Grid(width) for width in bits} for layer in usable}
    wanted = Wanted(grids, {(name, Levels()): None for name in axes if statistics[name].is_bounded})
    base = Calibrated(given.model, layers, given.seen, statistics, Cache(None))
    # Both methods price the same range, so that they can be compared.
    found = price_formats(given, base, wanted, "plain", "minmax", measure=method == "measured")

    def shown(price: float) -> float:
        if metric == "mse":
            return price * float(given.metric.outputs[0].power[0])
        return 10 * float(np.log10(max(price, TINY))) if metric == "sqnr" else price

    rows, noticed = [], list[Finding]()
    for layer in usable:
        weights = {grid.bits: price for grid, price in sorted(found.prices.weights[layer.store].items())}
        activation = found.prices.static.get((layer.input, Levels()))
        class_ = classify(weights, activation or 0, Goals().first_guess(given.metric))
        noticed += (Finding(x[0], layer.name, *x[1:]) for x in findings(layer, statistics.get(layer.input), class_))
        prices = {f"w{width}": price for width, price in weights.items()} | {"a8": activation}
        obstacle = found.obstacles.get(layer.output, None if layer.input else "its use has no weight gradient")
        row = {"name": layer.name, "op": layer.op, "params": layer.array.size, "class": class_}
        row["sensitivity"] = {name: shown(price) for name, price in prices.items() if price is not None}
        rows.append(row | {"measured_because": None if method == "measured" else obstacle})
    return {
        "method": method,
        "metric": {"mse": "MSE", "sqnr": "−SQNR in dB"}.get(metric or "") or ERROR_NAMES[given.metric.task],
        "temperature": given.metric.temperature,
        "samples": len(given.samples.tune),
        "notes": given.notes,
        "seconds": time.perf_counter() - start,
        "layers": rows,
        "findings": list(map(asdict, noticed)),
    }


def _metric(given: ModelAndData, name: str | None) -> Metric:
    if name is None or (name == "kl" and given.metric.has_scores):
        return given.metric
    if not given.metric.outputs:
        raise InputError(f"--metric {name} needs a float output, and the model has none. Leave it out.")
    if name == "kl":
        return fit_metric("classify", [case.expected.load() for case in given.tuning])
    first = given.metric.outputs[0]
    power = first.power[first.part].mean(keepdims=True)
    return Metric("tensor", [Output(first.name, 0, np.zeros(1, int), power)])
