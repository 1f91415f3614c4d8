"""Read an ONNX file into a `Model`: functions inlined, constants as weights, every node named and in order."""

from collections.abc import Mapping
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
from onnxmpq.graph.model import Model

FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, every weight had to be an input too
_BODY = ("node", "initializer", "value_info", "input")


@dataclass(frozen=True)
class Source:
    """The user's model, and the files that hold it."""

    model: Model
    path: Path
    files: frozenset[Path]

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
    external = {_checked_file(tensor, path) for tensor in tensors.values() if isinstance(tensor, ir.ExternalTensor)}
    try:
        maps = {file: memory.mapped(file) for file in external}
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
    return Source(Model(shell, nodes, weights), path, frozenset({path.resolve(), *external}))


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

    constants = {tensor.name for tensor in proto.graph.initializer}
    shell = onnx.ModelProto(
        **{field.name: value for field, value in proto.ListFields() if field.name not in ("graph", "functions")}
    )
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


def _array(tensor: ir.TensorProtocol, maps: Mapping[Path, mmap]) -> Array:
    """Large weights stay on disk, in the user's file or in a temporary one."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        dtype, offset = tensor.dtype.numpy(), tensor.offset or 0
        array = memory.view(maps[Path(tensor.path).resolve()], tensor.shape.numpy(), dtype, offset)
        return memory.spilled(array.copy()) if offset % dtype.itemsize else array
    return memory.spilled(tensor.numpy())


def _checked_file(tensor: ir.ExternalTensor, model: Path) -> Path:
    file = Path(tensor.path).resolve()
    if not file.is_relative_to(model.parent.resolve()):
        raise InputError(
            f"The model's external data {tensor.location} lies outside its folder, so it is not read. "
            "Save the model with its weights beside it, as files and not links."
        )
    if not file.is_file():
        raise InputError(f"The model's external data file {tensor.location} is missing. Put it beside {model.name}.")
    return file
