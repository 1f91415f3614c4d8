"""Turn the plain records of a run into its report. Nothing is run here."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from onnxmpq.goals import Check, Goals
from onnxmpq.graph.model import op, walk
from onnxmpq.metrics import Quality
from onnxmpq.pipeline.layer_records import layer_records, memory_estimate
from onnxmpq.pipeline.stages import Measurements, Prepared
from onnxmpq.prepare.calibration import Calibrated
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.problem.deployment import Deployment
from onnxmpq.problem.request import Request
from onnxmpq.recovery.findings import findings
from onnxmpq.report import records
from onnxmpq.report.journal import TECHNIQUES, Journal
from onnxmpq.tune.evaluator import Built
from onnxmpq.tune.indexing import index_for, performance_of
from onnxmpq.tune.quality import Verdict
from onnxmpq.versions import versions

WORST_SAMPLES = 5
NOTABLE_SHARE = 0.02  # of the file, for a constant that stays as it is


def build_report(
    request: Request, prepared: Prepared, target: int, verdict: Verdict, measured: Measurements, journal: Journal
) -> records.Report:
    given, pricing, deployment = prepared.given, prepared.pricing, prepared.deployments[target]
    built, predicted, floats = verdict.candidate.built, verdict.candidate.predicted, deployment.costs.of_float_model
    quality, tuning, timing = measured.validation, measured.tuning, measured.timing
    quantized = records.Quantized(
        bytes=built.amounts["bytes"],
        latency_ms=timing.latency_ms if timing else predicted["latency_ms"],
        energy_mj=predicted.get("energy_mj"),
        accuracy=quality.accuracy,
        error=quality.error,
        standard_error=quality.standard_error,
        agreement=quality.agreement,
        sqnr_db=quality.sqnr_db,
    )
    float_ms = timing.float_ms if timing else floats["latency_ms"]
    pace = float_ms / max(floats["latency_ms"], 1e-12)
    index, performance = index_for(given, request.delta, quality), performance_of(quality)
    in_task_units = tuning.error / tuning.guide if 0 < tuning.guide < math.inf else 1.0
    settled = "the allocation sets it" if request.replay else "the baseline meets the goal"
    reasons = {layer.name: settled for layer in given.layers if prepared.is_settled}
    reasons |= request.restrictions.pinned(given.layers)
    layers = list(layer_records(pricing, deployment, built, reasons, pace, Goals().first_guess(given.metric)))
    has_drop = quality.own or given.metric.has_drop
    return records.Report(
        status="met" if verdict.is_met else "missed",
        target=deployment.backend.target.name,
        task=given.metric.task,
        latency_source=deployment.costs.source,
        float_model=records.Side(given.package.bytes, float_ms, floats.get("energy_mj"), quality.float_accuracy),
        quantized=quantized,
        predicted=records.Predicted(predicted["latency_ms"] * pace, max(predicted["error"], 0) * in_task_units),
        checks=[_checked(check, quality.samples) for check in verdict.checks],
        default_goal_relaxed=verdict.relaxed,
        would_do={},
        would_do_together=False,
        out_of_reach=verdict.out_of_reach,
        layers=layers,
        search=measured.search,
        recovery=sorted(journal.recovery, key=lambda x: TECHNIQUES.index(x.step)),
        index=records.Indices(*map(float, index.of(quantized.bytes, quantized.latency_ms, performance))),
        samples={name: len(getattr(given.samples, name)) for name in ("fit", "tune", "validation")},
        data=_data(given, quality),
        shapes={name: list(deployment.feed[name].shape) for name in given.model.inputs},
        notes=[
            *given.notes,
            *prepared.plain.rarity_notes(deployment.backend.target),
            *_notes(request, given, deployment, built),
        ],
        versions=versions(),
        intervals={"error": list(quality.error_interval)} | ({"drop": list(quality.drop_interval)} if has_drop else {}),
        own_metric=records.OwnMetric(own.name, own.float_value, own.value) if (own := quality.own) else None,
        decisions=sorted(journal.decisions, key=lambda x: TECHNIQUES.index(x.step)),
        attempts=[*journal.attempts, *measured.attempts],
        findings=list(_findings(prepared.plain, layers)),
        opset=built.opset,
        roofline=deployment.backend.roofline(),
        memory=memory_estimate(pricing, deployment, built),
        provenance=records.Provenance(
            request.command, given.package.source.path.name, given.source_sha256, given.data_sha256, built.sha256
        ),
    )


def _checked(check: Check, samples: int) -> records.Checked:
    facts = check.name, check.value, check.limit, check.excess <= 1, check.is_confirmed
    return records.Checked(*facts, check.upper, check.bound, check.samples_to_confirm(samples))


def _data(given: ModelAndData, quality: Quality) -> records.Data:
    summary, pairs = given.summary, zip(given.samples.validation, quality.errors, strict=True)
    worst = [
        records.WorstSample(x.name, error) for x, error in sorted(pairs, key=lambda pair: -pair[1])[:WORST_SAMPLES]
    ]
    ranges = {name: [x.low, x.high] for name, x in summary.inputs.items()}
    answers = quality.distinct_answers, quality.varying_share
    return records.Data(ranges, summary.samples, summary.distinct, summary.variety, *answers, worst)


def _findings(plain: Calibrated, layers: Sequence[records.LayerRecord]) -> Iterator[records.Finding]:
    """Of the model as it came."""
    classes = {layer.name: layer.class_ for layer in layers}
    for layer in plain.layers:
        for kind, *rest in findings(layer, plain.statistics.get(layer.input), classes[layer.name]):
            yield records.Finding(kind, layer.name, *rest)


def _notes(request: Request, given: ModelAndData, deployment: Deployment, built: Built) -> Iterator[str]:
    yield from deployment.backend.notes({x.layer: built.allocation[x.name] for x in deployment.steps if x.layer})
    if request.replay and request.replay.target not in (None, deployment.backend.target.name):
        yield f"The allocation was made for another target, {request.replay.target!r}."
    if not given.layers:
        yield "The model has no float weights that can be quantized, so its function is unchanged."
    if given.reference.chancy:
        yield (
            "The model draws random numbers. Both models were measured under one fixed draw, and with the float "
            "model's whole-number roundings of it, such as durations; the file draws its own, as the source does."
        )
    for kind, size in _untouched(given).items():
        if size > NOTABLE_SHARE * built.amounts["bytes"]:
            yield f"{size / 1e6:.3g} MB of constants stay as they are, since {kind} has no quantized form for them."


def _untouched(given: ModelAndData) -> Counter[str]:
    """Bytes by operator, of the matrices and attributes that belong to no layer."""
    sizes: Counter[str] = Counter()
    left = {name: x for name, x in given.model.weights.items() if x.ndim > 1 and x.dtype.kind == "f"}
    left = {name: left[name] for name in left.keys() - {layer.weight for layer in given.layers}}
    for node in walk(given.model.nodes):
        sizes[op(node)] += sum(left.pop(name).nbytes for name in node.input if name in left)
        sizes[op(node)] += sum(4 * len(entry.floats) for entry in node.attribute)
    return sizes
