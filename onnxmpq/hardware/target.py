"""A target is a TOML file: the kernels of a runtime, its conventions for Q/DQ, and where its costs come from."""

import itertools
import os
import tomllib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

import tomli_w
from pydantic import Field, ValidationError, model_validator

from onnxmpq.errors import InputError
from onnxmpq.formats import CODED_LIMIT, CODED_WIDTHS, FLOAT, FLOAT_BITS, Format, Grid, LayerKind, Levels
from onnxmpq.hardware.schema import Conventions, Kernel, Measured, Modelled, Table, Tabled
from onnxmpq.resources import bundled

TargetLike = str | os.PathLike[str]
SAFE_WEIGHT_LIMIT = 64  # no integer kernel of onnxruntime saturates within this


class Target(Table):
    format: Literal[1]
    name: Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]  # it names a folder
    description: str = ""
    needs: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    graph: Conventions = Conventions()
    kernels: Annotated[list[Kernel], Field(min_length=1)]
    costs: Annotated[Measured | Tabled | Modelled, Field(discriminator="source")]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for index, kernel in enumerate(self.kernels):
            if self.costs.source == "model" and kernel.activations != "float" and not kernel.tops:
                raise ValueError(f"kernels.{index}.tops is needed to model its cost")
            native = {8} if "embedding" in kernel.layers else {2, 4, 8}
            if self.graph.weights == "native" and not native.issuperset(kernel.weight_bits):
                raise ValueError(f'kernels.{index}.weight_bits has a width that needs graph.weights = "packed"')
        return self

    @cached_property
    def _kernels(self) -> dict[LayerKind, dict[Format, Kernel]]:
        return {
            kind: {f: kernel for kernel in self.kernels if kind in kernel.layers for f in self._formats_of(kernel)}
            for kind in get_args(LayerKind)
        }

    def _formats_of(self, kernel: Kernel) -> Iterator[Format]:
        if kernel.activations in ("float8", "float16"):
            yield Format.parse(kernel.activations.replace("float", "fp"))
            return
        dynamic = kernel.activations == "dynamic"
        inputs = [FLOAT_BITS] if kernel.activations == "float" else kernel.activation_bits
        for weight_bits, input_bits in itertools.product(kernel.weight_bits, inputs):
            yield Format(weight_bits, input_bits, dynamic, kernel.block)
            if self.graph.weights == "coded" and weight_bits == 8 and not kernel.block:
                yield from (Format(average, input_bits, dynamic, coded=True) for average in CODED_WIDTHS)

    def formats(self, kind: LayerKind) -> list[Format]:
        """The formats that a layer of this kind may take."""
        offered = list(self._kernels[kind])
        may_float = self.graph.float_layers or not any(format_.is_static for format_ in offered)
        return [*offered, FLOAT] if may_float else offered

    def kernel(self, kind: LayerKind, format_: Format) -> Kernel | None:
        return self._kernels[kind].get(format_)

    def grid(self, kind: LayerKind, format_: Format) -> Grid | None:
        """The grid of the weights in this format; None for float."""
        if not (kernel := self.kernel(kind, format_)):
            return None
        limit = CODED_LIMIT if format_.coded else 2 ** (max(int(format_.weight_bits), 8) - 1) - 1
        grid = Grid(format_.weight_bits, format_.block, limit, format_.coded, format_.floating)
        return grid.within(kernel.weight_limit)

    def levels(self, format_: Format) -> Levels:
        """The grid of the activations in this static format."""
        kind = "symmetric" if format_.floating else self.graph.activations
        return Levels(format_.activation_bits, kind != "unsigned", kind == "symmetric", format_.floating)

    def runs_as(self, format_: Format) -> Format:
        """The format whose timing stands for this one's. Packed weights have 8 bits again once they are loaded."""
        if format_.block or format_.floating or self.graph.weights == "native":
            return format_
        return Format(8, format_.activation_bits, format_.dynamic) if format_.has_own_kernel else FLOAT

    @property
    def needs_unfused_reference(self) -> bool:
        """Whether onnxruntime's fused kernels could give other results than the device does."""
        integer = [k for k in self.kernels if k.activations in ("static", "dynamic") and k.layers != ["depthwise"]]
        return any(kernel.weight_limit > SAFE_WEIGHT_LIMIT and 8 in kernel.weight_bits for kernel in integer)

    @property
    def timing_options(self) -> tuple[str, ...]:
        """The keys of `costs` that a command's options can replace."""
        if self.costs.source != "measured":
            return ()
        return ("provider", "threads") if self.costs.engine == "onnxruntime" else ("threads",)

    def with_costs(self, **keys: object) -> "Target":
        try:
            return self.model_copy(update={"costs": self.costs.model_validate(self.costs.model_dump() | keys)})
        except ValidationError as error:
            raise InputError.invalid(Path(self.name), error) from error

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_defaults=True))


def built_in_targets() -> dict[str, Path]:
    return {file.stem: file for file in sorted(bundled("hw_targets").glob("*.toml"))}


def list_targets() -> list[Target]:
    """The built-in ones."""
    return [load_target(name) for name in built_in_targets()]


def target_file(name: TargetLike) -> Path:
    """A built-in target by name, or the user's own by path."""
    path = built_in_targets().get(str(name), Path(name))
    if not path.is_file():
        path = built_in_targets().get(str(name).strip().lower().replace("_", "-"), path)
    if not path.is_file():
        raise InputError(
            f"There is no target {str(name)!r}. Name one of {', '.join(built_in_targets())}, or a TOML file."
        )
    return path


def load_targets(names: Sequence[TargetLike], provider: str | None = None, threads: int | None = None) -> list[Target]:
    """`provider` and `threads` replace those of the targets that are timed with them. Some target must be."""
    targets = [_read(name) for name in names]
    for key, value in ("provider", provider), ("threads", threads):
        if value is None:
            continue
        if not any(key in x.timing_options for x in targets):
            raise InputError(
                f"--{key} is for a target that is timed here{' in onnxruntime' * (key == 'provider')}, and "
                f"{' and '.join(x.name for x in targets)} is not. Leave it out, or use --target cpu."
            )
        targets = [x.with_costs(**{key: value}) if key in x.timing_options else x for x in targets]
    return targets


def load_target(name: TargetLike, provider: str | None = None, threads: int | None = None) -> Target:
    """`provider` and `threads` replace those of a measured target."""
    return load_targets([name], provider, threads)[0]


def _read(name: TargetLike) -> Target:
    path = target_file(name)
    try:
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it and run again.") from error
    if isinstance(costs := data.get("costs"), dict) and isinstance(costs.get("csv"), str):
        costs["csv"] = str(path.parent / costs["csv"])
    try:
        return Target.model_validate(data)
    except ValidationError as error:
        raise InputError.invalid(path, error) from error
