"""The tables of a target file. docs/targets.md explains every key."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from onnxmpq.formats import LayerKind

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1)]
IntegerOp = Literal[
    "Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool",
    "Identity", "MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Resize", "Slice",
]  # fmt: skip


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Conventions(Table):
    """How the runtime wants a quantized graph written."""

    runtime: str = "other"  # or a name in `backends.RUNTIMES`
    quantize: Literal["inputs", "conv-outputs", "outputs"] = "inputs"
    activations: Literal["unsigned", "signed", "symmetric"] = "unsigned"
    bias: Literal["int32", "float"] = "int32"
    weights: Literal["native", "packed", "coded"] = "native"
    integer_ops: list[IntegerOp] = []
    float_layers: bool = True
    max_opset: Annotated[int, Field(ge=13)] | None = None


class Kernel(Table):
    layers: list[LayerKind]
    activations: Literal["static", "dynamic", "float", "float16", "float8"]
    weight_bits: list[Literal[2, 3, 4, 5, 6, 7, 8, 12]] = [8]
    activation_bits: list[Literal[2, 3, 4, 5, 6, 7, 8, 16]] = [8]
    weight_limit: Annotated[int, Field(ge=1, le=127)] = 127
    block: Literal[0, 16, 32, 64, 128, 256] = 0
    tops: Positive | None = None

    @model_validator(mode="after")
    def _can_be_written(self) -> Self:
        if self.activations != "float" and not set(self.layers) <= {"conv", "depthwise", "dense"}:
            raise ValueError(f"{self.activations} activations are for conv, depthwise and dense layers")
        if (self.activations == "dynamic" or self.block) and self.layers != ["dense"]:
            raise ValueError("dynamic activations and blocks are for dense layers")
        if self.block and (self.activations != "float" or not set(self.weight_bits) <= {2, 4, 8}):
            raise ValueError("a block needs float activations and weight_bits of 2, 4 or 8")
        if 12 in self.weight_bits and (self.activations != "float" or "embedding" in self.layers):
            raise ValueError("12-bit weights need float activations, and are not for embeddings")
        if self.activations != "static" and self.activation_bits != [8]:
            raise ValueError("activation_bits is for static activations")
        return self


class Measured(Table):
    source: Literal["measured"]
    engine: str = "onnxruntime"  # a name in `backends.RUNTIMES`
    provider: str = "CPUExecutionProvider"
    threads: Count = 1


class ProfiledOperator(Table):
    """One profiled operator: its size, and its time in each format."""

    op: str
    macs: NonNegative
    weights: NonNegative
    reads: NonNegative
    writes: NonNegative
    latency_ms: dict[str, NonNegative]


class Tabled(Table):
    source: Literal["table"]
    csv: str | None = None
    timings: list[ProfiledOperator] = []

    @model_validator(mode="after")
    def _has_one_table(self) -> Self:
        if bool(self.csv) == bool(self.timings):
            raise ValueError("give either csv or timings")
        return self


class Energy(Table):
    mac_pj: NonNegative  # at 8 × 8 bits
    float_mac_pj: NonNegative
    memory_pj_per_byte: NonNegative
    on_chip_pj_per_byte: NonNegative = 0
    idle_watts: NonNegative = 0


class Modelled(Table):
    source: Literal["model"]
    float_tops: Positive
    float_bits: Literal[16, 32] = 32
    scaling: Literal["fixed", "bit-serial", "bit-fusion"] = "fixed"
    memory_gbps: Positive
    on_chip_mb: NonNegative = 0
    on_chip_gbps: Positive | None = None
    overlap: bool = True
    units: Count = 1
    tile: tuple[Count, Count, Count] = (1, 1, 1)
    utilisation: Share = 1
    depthwise_utilisation: Share | None = None
    kernel_overhead_us: NonNegative = 0
    call_overhead_us: NonNegative = 0
    fused_ops: list[str] = []
    energy: Energy | None = None
