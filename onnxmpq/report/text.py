"""What the commands other than `quantize` print."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from onnxmpq.hardware.target import Target
from onnxmpq.metrics import ERROR_NAMES, MEASURE_NAMES
from onnxmpq.report.wording import SOURCES, amount, plain, speed_up, table

Found = Mapping[str, Any]
Rows = tuple[list[Sequence[Any]], Sequence[str]]  # and their headings
USUAL_FORMATS = "float", "fp16", "fp8", "w8a16", "w8a8", "w4a8", "w4a4", "w2a2", "w8a8d", "w4b128a32"
LISTED = 12


def comparison_rows(found: Found) -> Rows:
    rows: list[Sequence[Any]] = [
        (
            x["target"],
            x["status"],
            amount("bytes", x["quantized"]["bytes"]),
            amount("latency_ms", x["quantized"]["latency_ms"]),
            speed_up(x["float"]["latency_ms"], x["quantized"]["latency_ms"]),
            amount("energy_mj", x["quantized"]["energy_mj"]),
            x["quantized"]["error"],
            SOURCES[x["latency_source"]],
        )
        for x in found["targets"]
    ]
    return rows, ["target", "status", "size", "latency", "speed-up", "energy", "error", "costs"]


def comparison(found: Found, markdown: bool = False) -> str:
    return table(*comparison_rows(found), markdown)


def inspection(found: Found) -> str:
    """The usual formats alone; the JSON has them all."""
    offered = list(dict.fromkeys(name for layer in found["layers"] for name in layer["costs"]))
    shown = [name for name in USUAL_FORMATS if name in offered]

    def row(x: Found) -> Sequence[Any]:
        latencies = (x["costs"].get(name, {}).get("latency_ms") for name in shown)
        return x["name"], x["op"], f"{x['params']:,}", f"{x['macs']:,}", *latencies

    rows = list(map(row, found["layers"]))
    shapes = ", ".join(f"{plain(name)}={'x'.join(map(str, shape))}" for name, shape in found["shapes"].items())
    heading = f"Latency in ms on {found['target']} ({SOURCES[found['latency_source']]}), for {shapes}"
    size, latency = (amount(quantity, found["float"][quantity]) for quantity in ("bytes", "latency_ms"))
    whole = f"The whole float model: {size}, {latency}"
    return "\n\n".join([heading, table(rows, ["layer", "op", "params", "MACs", *shown]), whole])


def findings(found: Sequence[Found], markdown: bool = False) -> str:
    """The first few of each kind."""
    parts = []
    for kind, remedy in dict.fromkeys((x["kind"], x["remedy"]) for x in found):
        alike = [x for x in found if x["remedy"] == remedy]
        lines = [f"- {plain(x['layer'], markdown)}: {x['detail']}" for x in alike[:LISTED]]
        lines += [f"- and {len(alike) - LISTED} more"] * (len(alike) > LISTED)
        parts.append(f"{kind.capitalize()}. Remedy: {remedy}.\n\n" + "\n".join(lines))
    return "\n\n".join(parts) or "No layer is critical, and none has outliers or unusual weights."


def diagnosis(found: Found) -> str:
    columns = list(dict.fromkeys(name for layer in found["layers"] for name in layer["sensitivity"]))
    rows = [(x["name"], x["op"], *map(x["sensitivity"].get, columns), x["class"]) for x in found["layers"]]
    heading = f"{found['metric']} with one change at a time ({found['method']}, {found['samples']} samples)"
    return "\n\n".join(
        [heading, table(rows, ["layer", "op", *columns, "class"]), findings(found["findings"]), *_notes(found)]
    )


def sweep_rows(found: Found) -> Rows:
    def row(label: str, x: Found) -> Sequence[Any]:
        sizes = amount("bytes", x["bytes"]), amount("latency_ms", x["latency_ms"])
        return label, *sizes, x["error"], x["performance"], x["index"]["raw"], x["index"]["gated"]

    rows = [row(f"{x['bits']} bits{' ← knee' * (x['bits'] == found['knee_bits'])}", x) for x in found["uniform"]]
    return rows + [row("mixed", x) for x in found["mixed"]], ["weights", "size", "latency", "error", "P", "I", "I′"]


def sweep(found: Found) -> str:
    return "\n\n".join([table(*sweep_rows(found)), *_notes(found)])


def difference(found: Found) -> str:
    before, after = found["float"], found["quantized"]
    agreement, accuracy = MEASURE_NAMES[found["task"]]
    low, high = (plain(end) or "∞" for end in found["intervals"]["error"])
    rows = [
        ("size", *(amount("bytes", x["bytes"]) for x in (before, after)), f"{after['bytes'] / before['bytes']:.1%}"),
        (
            "latency (measured)",
            *(amount("latency_ms", x["latency_ms"]) for x in (before, after)),
            speed_up(before["latency_ms"], after["latency_ms"]),
        ),
        (f"error ({ERROR_NAMES[found['task']]})", "", after["error"], f"{low} to {high}"),
        ("SQNR in dB, worst output", "", after["sqnr_db"], ""),
        *[(f"{agreement} in %", "", after["agreement"], "")] * (after["agreement"] is not None),
        *[(f"{accuracy} in %", before["accuracy"], after["accuracy"], "")] * (after["accuracy"] is not None),
    ]
    worst = [(x["name"], ", ".join(x["with"][:3]), f"{x['share']:.0%}", x["sqnr_db"]) for x in found["layers"][:LISTED]]
    parts = [
        f"Task {found['task']}, judged on {found['samples']} samples",
        table(rows, ["", "float", "other", ""]),
        table(worst, ["the error enters at", "or at", "share (estimate)", "own SQNR in dB"], words=2) if worst else "",
        *_notes(found),
    ]
    return "\n\n".join(filter(None, parts))


def releases(found: Iterable[Found]) -> str:
    rows = [
        (x["name"], x["version"], x["created"], x["target"], amount("bytes", x["bytes"]), x["quality"]["error"])
        for x in found
    ]
    return table(rows, ["name", "version", "released", "target", "size", "error"])


def audit(found: Found) -> str:
    rows = [(f"{x['name']}:{x['version']}", x["status"], x["detail"]) for x in found["models"]]
    return table(rows, ["release", "status", ""], words=3)


def targets(found: Iterable[Target]) -> str:
    def row(target: Target) -> Sequence[str]:
        has_energy = target.costs.source == "model" and target.costs.energy
        return target.name, target.costs.source, "yes" if has_energy else "no", target.description

    return tabulate(map(row, found), ["target", "costs", "energy", ""], maxcolwidths=[None, None, None, 80])


def _notes(found: Found) -> list[str]:
    return ["\n".join(f"- {plain(note)}" for note in found["notes"])] if found["notes"] else []
