"""The contents of report.json. docs/reference.md explains every key."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

FORMAT = 1
_KEYS = {"float_model": "float", "class_": "class"}  # names that Python has taken


@dataclass(frozen=True)
class Side:
    bytes: int
    latency_ms: float
    energy_mj: float | None
    accuracy: float | None


@dataclass(frozen=True)
class Quantized(Side):
    error: float
    standard_error: float
    agreement: float | None
    sqnr_db: float


@dataclass(frozen=True)
class Predicted:
    latency_ms: float
    error: float


@dataclass(frozen=True)
class Checked:
    name: str
    value: float
    limit: float
    met: bool
    confirmed: bool  # the whole confidence interval is inside the limit
    upper: float | None  # the upper end of the value's confidence interval; None for a budget
    bound: float | None  # what fresh data will seldom pass; to be met, it is inside the limit too
    samples_to_confirm: int | None  # about how many validation samples would bring `upper` inside the limit


@dataclass(frozen=True)
class LayerRecord:
    name: str
    op: str
    format: str
    weight_bits: float
    activation_bits: int
    params: int
    bytes: int
    latency_ms: float
    float_latency_ms: float
    energy_mj: float | None
    sensitivity: float
    reason: str
    kind: str
    class_: str  # "critical", "moderate" or "low"
    prices: dict[str, float]  # of each weight width that was on offer, such as "w4" or "w~3.5", and of "a8"
    float_bytes: int
    macs: int
    moved_bytes: int  # weights, inputs and outputs, in one run
    float_moved_bytes: int


@dataclass(frozen=True)
class SearchRecord:
    method: str
    evaluations: int
    seconds: float
    front: list[dict[str, float]]  # predicted "error", "bytes" and "latency_ms"
    front_cost: str  # the one of those that the front trades against error


@dataclass(frozen=True)
class Recovery:
    step: str
    error_before: float
    error_after: float
    seconds: float
    kept: bool


@dataclass(frozen=True)
class Decision:
    step: str
    tried: bool
    reason: str


@dataclass(frozen=True)
class Attempt:
    """A file that was written and run on the tuning samples."""

    step: str  # "baseline", "search", "adaround", ...
    bytes: int
    latency_ms: float | None  # predicted
    error: float
    guide: float  # the error in the prices' units, as `Recovery` has it
    chosen: bool


@dataclass(frozen=True)
class Finding:
    kind: str  # "critical layer", "activation outliers", "bimodal weights" or "heavy-tailed weights"
    layer: str
    detail: str
    remedy: str


@dataclass(frozen=True)
class OwnMetric:
    """The user's metric, on the validation samples."""

    name: str
    float_value: float
    quantized_value: float


@dataclass(frozen=True)
class Roofline:
    gmacs_per_s: dict[str, float]  # the peak, by format
    gb_per_s: float


@dataclass(frozen=True)
class Memory:
    """An estimate of what a run holds, without the runtime's own overhead."""

    float_weight_bytes: int
    weight_bytes: int
    activation_bytes: int  # the most that is live at once, in float


@dataclass(frozen=True)
class WorstSample:
    name: str  # its file, or its place in the data
    error: float


@dataclass(frozen=True)
class Data:
    """What the samples amount to."""

    ranges: dict[str, list[float | None]]  # of each input's values
    samples: int
    distinct: int  # with near-duplicates counted once
    variety: float  # 0 if all samples are the same, 1 if they share nothing
    distinct_answers: int | None  # the classes that the float model gave the validation samples
    varying_share: float | None  # of the power of its first float output: what differs between them
    worst: list[WorstSample]  # of the validation samples


@dataclass(frozen=True)
class Provenance:
    command: str
    source: str  # the float model's file name
    source_sha256: str
    data_sha256: str  # of the samples used, as fed
    model_sha256: str


@dataclass(frozen=True)
class Indices:
    raw: float
    gated: float


@dataclass(frozen=True)
class Report:
    status: str
    target: str
    task: str
    latency_source: str
    float_model: Side
    quantized: Quantized
    predicted: Predicted
    checks: list[Checked]
    default_goal_relaxed: bool
    would_do: dict[str, float]  # by "bytes", "latency_ms" or "energy_mj", or by goal: "error" or "drop"
    would_do_together: bool  # only all of those at once were met, and not each alone
    out_of_reach: str | None  # a budget that the least costly of all the allocations on offer misses
    layers: list[LayerRecord]
    search: SearchRecord
    recovery: list[Recovery]
    index: Indices
    samples: dict[str, int]
    data: Data
    shapes: dict[str, list[int]]
    notes: list[str]
    versions: dict[str, str]
    intervals: dict[str, list[float]]  # at 95%: of "error", and of "drop" where there is one
    own_metric: OwnMetric | None
    decisions: list[Decision]
    attempts: list[Attempt]
    findings: list[Finding]
    opset: int
    roofline: Roofline | None  # where the target states its peaks
    memory: Memory
    provenance: Provenance

    def to_dict(self) -> dict[str, Any]:
        return document(asdict(self, dict_factory=lambda items: {_KEYS.get(key, key): value for key, value in items}))


def document(content: dict[str, Any]) -> dict[str, Any]:
    """`content` with its format version, and null for the numbers that JSON lacks."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {"format": FORMAT, **plain(content)}


def to_json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"
