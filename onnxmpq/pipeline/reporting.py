"""Gather what a run found into its report."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxmpq.formats import INT8
from onnxmpq.goals import Check, Goals
from onnxmpq.graph.model import op, walk
from onnxmpq.hardware.schema import Modelled
from onnxmpq.hardware.target import Target
from onnxmpq.pipeline.layer_records import layer_records, memory_estimate
from onnxmpq.pipeline.preparation import Preparation
from onnxmpq.pipeline.request import Request
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.problem.deployment import Deployment
from onnxmpq.recovery.findings import findings
from onnxmpq.report import records
from onnxmpq.report.journal import STEPS, Journal
from onnxmpq.tune.budgets import Budgeting
from onnxmpq.tune.indexing import index_for, performance_of
from onnxmpq.tune.methods import Methods
from onnxmpq.tune.quality import Verdict
from onnxmpq.versions import versions

NOTABLE_SHARE = 0.02  # of the file, for a constant that stays as it is


@dataclass(frozen=True, eq=False)
class Run:
    given: ModelAndData
    request: Request
    prepared: Preparation
    deployment: Deployment
    search: Budgeting
    methods: Methods
    journal: Journal
    verdict: Verdict
    search_seconds: float


def build_report(run: Run) -> records.Report:
    given, request, pricing, deployment = run.given, run.request, run.prepared.pricing, run.deployment
    candidate, floats = run.verdict.candidate, run.search.float_costs
    trial = candidate.trial
    quality, timing = trial.validation, trial.timing
    quantized = records.Quantized(
        bytes=trial.bytes,
        latency_ms=timing.latency_ms if timing else candidate.predicted["latency_ms"],
        energy_mj=candidate.predicted.get("energy_mj"),
        accuracy=quality.accuracy,
        error=quality.error,
        standard_error=quality.standard_error,
        agreement=quality.agreement,
        sqnr_db=quality.sqnr_db,
    )
    float_ms = timing.float_ms if timing else floats["latency_ms"]
    pace = float_ms / max(floats["latency_ms"], 1e-12)
    index, performance = index_for(given, request.delta, quality), performance_of(quality)
    in_task_units = trial.tuning.error / trial.tuning.guide if 0 < trial.tuning.guide < math.inf else 1.0
    settled = "the allocation sets it" if request.replay else "the baseline meets the goal"
    reasons = {layer.name: settled for layer in given.layers if run.prepared.settled}
    reasons |= request.restrictions.pinned(given.layers)
    layers = list(layer_records(pricing, deployment, trial, reasons, pace, Goals().first_guess(given.metric)))
    has_drop = quality.own or given.metric.has_scores or given.metric.discrete
    method = "replay" if request.replay else request.search
    return records.Report(
        status="met" if run.verdict.is_met else "missed",
        target=deployment.target.name,
        task=given.metric.task,
        latency_source=deployment.costs.source,
        float_model=records.Side(given.source.bytes, float_ms, floats.get("energy_mj"), quality.float_accuracy),
        quantized=quantized,
        predicted=records.Predicted(
            candidate.predicted["latency_ms"] * pace, max(candidate.predicted["error"], 0) * in_task_units
        ),
        checks=[_checked(check, quality.samples) for check in run.verdict.checks],
        default_goal_relaxed=run.verdict.relaxed,
        would_do={},
        would_do_together=False,
        out_of_reach=run.search.blocker,
        layers=layers,
        search=records.SearchRecord(
            method,
            len(trial.bench.tried) + run.methods.evaluations,
            run.search_seconds,
            run.methods.front or run.search.front(),
            request.goals.traded,
        ),
        recovery=sorted(run.journal.recovery, key=lambda x: STEPS.index(x.step)),
        index=records.Indices(*map(float, index.of(quantized.bytes, quantized.latency_ms, performance))),
        samples={name: len(getattr(given.samples, name)) for name in ("fit", "tune", "validation")},
        shapes={name: list(run.prepared.feed[name].shape) for name in given.model.inputs},
        notes=[*given.notes, *deployment.target.needs, *_notes(run)],
        versions=versions(),
        intervals={"error": list(quality.error_interval)} | ({"drop": list(quality.drop_interval)} if has_drop else {}),
        own_metric=records.OwnMetric(own.name, own.float_value, own.value) if (own := quality.own) else None,
        decisions=sorted(run.journal.decisions, key=lambda x: STEPS.index(x.step)),
        attempts=[*run.journal.attempts, *_attempts(run)],
        findings=list(_findings(run, layers)),
        opset=trial.opset,
        roofline=_roofline(deployment.target),
        memory=memory_estimate(pricing, deployment, trial),
        provenance=records.Provenance(
            request.command, given.source.path.name, given.source_sha256, given.data_sha256, trial.sha256
        ),
    )


def _checked(check: Check, samples: int) -> records.Checked:
    facts = check.name, check.value, check.limit, check.excess <= 1, check.is_confirmed
    return records.Checked(*facts, check.upper, check.samples_to_confirm(samples))


def _attempts(run: Run) -> Iterator[records.Attempt]:
    chosen = run.verdict.candidate.trial
    for trial in chosen.bench.tried:
        latency_ms = float(run.search.space.problem.totals(run.search.space.choice(trial.allocation))["latency_ms"])
        yield records.Attempt(
            trial.step, trial.bytes, latency_ms, trial.tuning.error, trial.tuning.guide, trial is chosen
        )


def _findings(run: Run, layers: Sequence[records.LayerRecord]) -> Iterator[records.Finding]:
    """Of the model as it came."""
    plain, classes = run.prepared.plain, {layer.name: layer.class_ for layer in layers}
    for layer in plain.layers:
        for kind, *rest in findings(layer, plain.statistics.get(layer.input), classes[layer.name]):
            yield records.Finding(kind, layer.name, *rest)


def _roofline(target: Target) -> records.Roofline | None:
    if not isinstance(device := target.costs, Modelled):
        return None
    kernel = target.kernel("conv", INT8) or target.kernel("dense", INT8)
    tops = {"float": device.float_tops} | ({str(INT8): kernel.tops} if kernel and kernel.tops else {})
    return records.Roofline({name: 500 * peak for name, peak in tops.items()}, device.memory_gbps)  # a MAC is two


def _notes(run: Run) -> Iterator[str]:
    deployment, request, allocation = run.deployment, run.request, run.verdict.candidate.trial.allocation
    formats = {step.layer: allocation[step.name] for step in deployment.steps if step.layer}
    if request.replay and request.replay.target not in (None, deployment.target.name):
        yield f"The allocation was made for another target, {request.replay.target!r}."
    if not formats:
        yield "The model has no float weights that can be quantized, so its function is unchanged."
    if deployment.target.graph.runtime == "onnxruntime":
        if any(f.weight_bits < 8 and not f.block for f in formats.values()):
            yield "Weights below 8 bits are unpacked as the model loads: the file is smaller, but memory is int8's."
        if any(f.coded for f in formats.values()):
            yield "Coded weights (w~) take longer and more memory to load; --bits 2,3,4,5,6,7,8 gives fixed widths."
        if any(not (f.has_own_kernel or f.is_float or layer.kind == "embedding") for layer, f in formats.items()):
            yield "Layers with 32-bit activations, other than embeddings, hold their weights as float in memory."
    if deployment.target.needs_unfused_reference:
        yield "Quality was measured with Q/DQ fusion off, since onnxruntime's x86 kernels saturate on these weights."
    if run.given.reference.chancy:
        yield (
            "The model draws random numbers. Both models were measured under one fixed draw, and with the float "
            "model's whole-number roundings of it, such as durations; the file draws its own, as the source does."
        )
    for kind, size in _untouched(run.given).items():
        if size > NOTABLE_SHARE * run.verdict.candidate.trial.bytes:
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
