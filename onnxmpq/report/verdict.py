"""A run's result in words: for the terminal, for a pull request, and for the ticket after a miss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from onnxmpq.goals import VARIATION
from onnxmpq.metrics import ERROR_NAMES, MEASURE_NAMES
from onnxmpq.quantities import QUANTITIES
from onnxmpq.report import samples
from onnxmpq.report.records import Checked, Report
from onnxmpq.report.text import Rows, findings
from onnxmpq.report.wording import SOURCES, amount, plain, rounded_up, speed_up, table


def heading(report: Report) -> str:
    return f"{report.target}, task {report.task}, judged on {report.samples['validation']} samples that fitted nothing"


def figures(report: Report) -> Rows:
    before, after, source = report.float_model, report.quantized, SOURCES[report.latency_source]

    def both(quantity: str) -> Iterator[str]:
        return (amount(quantity, getattr(side, quantity)) for side in (before, after))

    def interval(name: str, spec: str) -> str:
        return "{0:{2}} to {1:{2}}".format(*report.intervals[name], spec)

    rows: list[Sequence[Any]] = [
        ("size", *both("bytes"), f"{after.bytes / before.bytes:.1%}"),
        (f"latency ({source})", *both("latency_ms"), speed_up(before.latency_ms, after.latency_ms)),
    ]
    if before.energy_mj and after.energy_mj:
        rows.append((f"energy ({source})", *both("energy_mj"), f"{after.energy_mj / before.energy_mj:.1%}"))
    rows.append((f"error ({ERROR_NAMES[report.task]})", "", f"{after.error:.2g}", interval("error", ".2g")))
    rows.append(("SQNR, worst output", "", f"{after.sqnr_db:.1f} dB", ""))
    agreement, accuracy = MEASURE_NAMES[report.task]
    if after.agreement is not None:
        rows.append((agreement, "", f"{after.agreement:.1f}%", ""))
    if before.accuracy is not None and after.accuracy is not None:
        rows.append((accuracy, f"{before.accuracy:.1f}%", f"{after.accuracy:.1f}%", ""))
    if own := report.own_metric:
        rows.append((own.name, own.float_value, own.quantized_value, ""))
    if "drop" in report.intervals:
        rows[-1] = (*rows[-1][:3], f"drop {interval('drop', '.2g')}")
    return rows, ["", "float", "quantized", "ratio, or 95% interval"]


def checks(report: Report) -> Rows:
    def outcome(check: Checked) -> str:
        return "met" if check.confirmed else "met, unconfirmed" if check.met else "missed"

    def row(check: Checked) -> Sequence[Any]:
        name, value, limit = _shown(check)
        return name, value, check.bound, limit, outcome(check)

    return list(map(row, report.checks)), ["check", "reached", "bound on fresh data", "limit", "result"]


def formats(report: Report) -> Rows:
    ordered = sorted(report.layers, key=lambda layer: (layer.weight_bits, layer.format))
    groups = [(name, list(layers)) for name, layers in groupby(ordered, lambda layer: layer.format)]
    total = sum(layer.params for layer in report.layers)
    rows: list[Sequence[Any]] = [
        (name, len(x), f"{sum(layer.params for layer in x) / total:.1%}") for name, x in groups
    ]
    return rows, ["format", "layers", "weights"]


def decisions(report: Report) -> Rows:
    measured, rows = {step.step: step for step in report.recovery}, list[Sequence[Any]]()
    for decision in report.decisions:
        step = measured.get(decision.step)
        outcome = ("kept" if step.kept else "dropped") if step else "run" if decision.tried else "not run"
        rows.append((decision.step, outcome, decision.reason, step and step.error_before, step and step.error_after))
    return rows, ["step", "outcome", "reason", "priced error without", "with"]


def attempts(report: Report) -> Rows:
    rows: list[Sequence[Any]] = [
        (x.step + " ← written" * x.chosen, amount("bytes", x.bytes), amount("latency_ms", x.latency_ms), x.error)
        for x in report.attempts
    ]
    return rows, ["attempt", "size", "predicted latency", "tuning error"]


def caveats(report: Report) -> Iterator[str]:
    if report.default_goal_relaxed:
        yield "No file that was tried inside the limits given meets the default goal."
    for check in report.checks:
        if check.met and not check.confirmed:
            name, _, limit = _shown(check)
            reach = f"may be up to {check.upper:.2g}" if check.upper and check.upper < math.inf else "may be more"
            more = f" By estimate, {needed:,} in --val-data would." if (needed := check.samples_to_confirm) else ""
            yield (
                f"{report.samples['validation']} samples cannot confirm the goal: the {name} {reach}, "
                f"against a limit of {limit}.{more}"
            )


def summary(report: Report, markdown: bool = False) -> str:
    parts = [
        plain(heading(report), markdown),
        table(*figures(report), markdown),
        table(*formats(report), markdown) if report.layers else "",
        "\n".join(f"- {plain(note, markdown)}" for note in (*caveats(report), *report.notes)),
    ]
    return "\n\n".join(filter(None, parts))


def suggested(name: str, value: float) -> tuple[str, str]:
    """The option for a budget or a goal, and `value` as it would be typed: rounded up, so that it still holds."""
    if name in QUANTITIES:
        return QUANTITIES[name].option, amount(name, value, upward=True).replace(" ", "")
    return f"--max-{name}", rounded_up(value)


def miss(report: Report) -> str:
    """What stood in the way, and which budget or goal would do."""
    missed = [check for check in report.checks if not check.met]
    sentences = [f"On {report.target}, {' and '.join(map(_shortfall, missed))}."]
    if all(check.name == VARIATION for check in missed):
        sentences.append("If the outputs are scores or embeddings, saying so with --task lifts that limit.")
    options = {name: " ".join(suggested(name, value)) for name, value in report.would_do.items()}
    if report.would_do_together:
        sentences.append(f"A search met them all with {' '.join(options.values())}.")
    for name, option in () if report.would_do_together else options.items():
        least = next((amount(name, x.value, upward=True) for x in missed if x.name == name == report.out_of_reach), "")
        if name not in QUANTITIES:
            sentences.append(f"The nearest goal that was met is {option}.")
        elif least == amount(name, report.would_do[name], upward=True):
            sentences.append(f"The {QUANTITIES[name].least} that can be reached is {least} ({option}).")
        else:
            sentences.append(f"A search met the other checks too with {option}.")
    if not options:
        sentences.append("No looser budget or goal that was tried is met. Allow more formats, or give more samples.")
    return plain(" ".join(sentences))


def markdown(report: Report) -> str:
    made = report.provenance
    parts = [
        f"## {plain(made.source, True)}: {report.status} on {plain(report.target, True)}",
        plain(miss(report), True) if report.status != "met" else "",
        summary(report, markdown=True),
        table(*checks(report), markdown=True) if report.checks else "",
        table(*samples.overview(report), markdown=True),
        f"    {made.command}",
        f"SHA-256 of the written model: `{made.model_sha256}`",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def ticket(report: Report) -> str:
    worst = sorted(report.layers, key=lambda layer: -layer.sensitivity)[:10]
    layers = [(x.name, x.class_, x.format, amount("bytes", x.bytes), x.sensitivity) for x in worst]
    parts = [
        f"# Missed on {plain(report.target, True)}",
        plain(miss(report), True),
        table(*checks(report), markdown=True),
        "## The closest attempt, `closest.onnx`",
        summary(report, markdown=True),
        "## Diagnosis",
        table(layers, ["layer", "class", "format", "size", "predicted error"], markdown=True, words=3),
        findings([asdict(finding) for finding in report.findings], markdown=True),
        "## The samples",
        table(*samples.overview(report), markdown=True),
        table(*samples.worst(report), markdown=True),
        "## What was tried",
        table(*decisions(report), markdown=True, words=3),
        table(*attempts(report), markdown=True),
        "## To repeat the run",
        f"    {report.provenance.command}",
    ]
    return "\n\n".join(parts) + "\n"


def _shown(check: Checked) -> tuple[str, str, str]:
    if check.name in QUANTITIES:
        return QUANTITIES[check.name].word, amount(check.name, check.value), amount(check.name, check.limit)
    return check.name, f"{check.value:.3g}", f"{check.limit:.3g}"


def _shortfall(check: Checked) -> str:
    name, value, limit = _shown(check)
    if check.bound is not None and check.value <= check.limit:
        value += f" on these samples, but may reach {check.bound:.3g} on others"
    return f"the {name} is {value}, over the limit of {limit}"
