"""Read an ONNX file into a `Model`: functions inlined, constants as weights, every node named and in order."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from mmap import mmap
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from onnxmpq import memory
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Array
from onnxmpq.graph.model import Model, walk
from onnxmpq.graph.overrides import with_overrides

FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, every weight had to be an input too
_BODY = ("node", "initializer", "value_info", "input")


@dataclass(frozen=True)
class Source:
    """The user's model, and the files that hold it."""

    model: Model
    path: Path
    parts: Mapping[str, Path]  # the model's file and its external data, by the names that they need beside each other
    frozen: Sequence[str]  # the weights that the file lists as inputs too, and the model does not

    @property
    def files(self) -> frozenset[Path]:
        """Where the parts really lie."""
        return frozenset(part.resolve() for part in self.parts.values())

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def load(path: Path) -> Source:
    shell, source = _parse(path)
    try:
        ir.passes.Sequential(
            passes.InlinePass(),
            passes.TopologicalSortPass(),
            passes.RemoveInitializersFromInputsPass(),
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            passes.NameFixPass(),
            passes.LiftSubgraphInitializersToMainGraphPass(),
            passes.NameFixPass(),
        )(source)
    except (ir.passes.PassError, ValueError) as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"{path} is not a valid ONNX model: {cause}. Export it again.") from error

    tensors = {name: v.const_value for name, v in source.graph.initializers.items() if v.const_value is not None}
    locations = {os.fspath(tensor.location) for tensor in tensors.values() if isinstance(tensor, ir.ExternalTensor)}
    parts = {path.name: path} | dict(_checked_part(location, path) for location in sorted(locations))
    try:
        maps = {location: memory.mapped(path.parent / location) for location in locations}
        weights = {name: _array(tensor, maps) for name, tensor in tensors.items()}
    except (ValueError, TypeError) as error:
        raise InputError(f"The weights of {path} cannot be read: {first_line(error)}. Copy them again.") from error
    for value in source.graph.initializers.values():
        value.const_value = ir.tensor([0])  # the arrays are in hand, so do not serialise them
    plain = ir.to_proto(source)
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in plain.graph.node]
    del shell.opset_import[:]
    shell.opset_import.extend(plain.opset_import)  # inlined functions bring their own
    shell.ir_version = max(shell.ir_version, FIRST_IR_WITH_PLAIN_WEIGHTS)
    model, frozen = with_overrides(Model(shell, nodes, weights))
    return Source(model, path, parts, frozen)


def _parse(path: Path) -> tuple[onnx.ModelProto, ir.Model]:
    """The model's interface and metadata, exactly as they are, and the model itself."""
    if not path.is_file():
        raise InputError(f"There is no model file at {path}. Give the path of an .onnx file.")
    invalid = f"{path} is not a valid ONNX model"
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(
            f"{invalid}: it is truncated, corrupt or in another format. Export or copy it again."
        ) from error
    if not proto.graph.output:
        raise InputError(f"{invalid}: it has no outputs. Export it again.")

    _spell_standard_domain_as_empty(proto)
    overridable = proto.ir_version >= FIRST_IR_WITH_PLAIN_WEIGHTS
    constants = set() if overridable else {tensor.name for tensor in proto.graph.initializer}
    fields = {field.name: value for field, value in proto.ListFields() if field.name not in ("graph", "functions")}
    shell = onnx.ModelProto(**fields)
    kept = {field.name: value for field, value in proto.graph.ListFields() if field.name not in _BODY}
    shell.graph.MergeFrom(onnx.GraphProto(input=[x for x in proto.graph.input if x.name not in constants], **kept))

    # Other declared shapes may be stale. These cannot be inferred, and without them coded weights would not fold.
    compressed = {node.output[0] for node in proto.graph.node if node.op_type == "Compress"}
    shell.graph.value_info.extend(value for value in proto.graph.value_info if value.name in compressed)
    del proto.graph.value_info[:]
    for value in (*proto.graph.input, *proto.graph.output):
        if not value.type.HasField("tensor_type"):  # onnx-ir has no type for maps, which scikit-learn exports return
            value.ClearField("type")
    try:
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        raise InputError(f"{invalid}: {first_line(error)}. Export it again.") from error
    ir.external_data.set_base_dir(model.graph, path.parent)
    return shell, model


def _spell_standard_domain_as_empty(proto: onnx.ModelProto) -> None:
    imports = [*proto.opset_import, *(entry for function in proto.functions for entry in function.opset_import)]
    nodes = walk([*proto.graph.node, *(node for function in proto.functions for node in function.node)])
    entries: list[onnx.OperatorSetIdProto | onnx.NodeProto] = [*imports, *nodes]
    for entry in entries:
        if entry.domain == "ai.onnx":
            entry.domain = ""


def _array(tensor: ir.TensorProtocol, maps: Mapping[str, mmap]) -> Array:
    """Large weights stay on disk, in the user's file or in a temporary one."""
    if not isinstance(tensor, ir.ExternalTensor):
        return memory.spilled(tensor.numpy())
    map_, dtype, offset = maps[os.fspath(tensor.location)], tensor.dtype.numpy(), tensor.offset or 0
    if tensor.dtype.bitwidth < 8:
        raw = map_[offset : offset + tensor.nbytes]
        packed = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=tensor.dtype.value, raw_data=raw)
        return memory.spilled(onnx.numpy_helper.to_array(packed))
    array = memory.view(map_, tensor.shape.numpy(), dtype, offset)
    return memory.spilled(array.copy()) if offset % dtype.itemsize else array


def _checked_part(location: str, model: Path) -> tuple[str, Path]:
    """A link may lead to where the model's own link leads, as both do in Hugging Face's cache."""
    file, folders = model.parent / location, (model.parent.resolve(), model.resolve().parent)
    name = Path(os.path.relpath(file, model.parent))
    if os.pardir in name.parts or not any(map(file.resolve().is_relative_to, folders)):
        raise InputError(
            f"The model's external data {location} lies outside its folder, so it is not read. "
            "Save the model with its weights beside it, as files and not links."
        )
    if not file.is_file():
        raise InputError(f"The model's external data file {location} is missing. Put it beside {model.name}.")
    return name.as_posix(), file
