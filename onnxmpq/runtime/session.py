"""Sessions on one thread each. `parallel.pmap` runs several samples through one session at once."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import parser
from onnxruntime.capi import onnxruntime_pybind11_state as state

from onnxmpq import memory, scratch
from onnxmpq.errors import InputError, first_line
from onnxmpq.formats import Array, Feed
from onnxmpq.graph.model import Model, Seen
from onnxmpq.graph.save import save
from onnxmpq.graph.surgery import cut
from onnxmpq.names import readable
from onnxmpq.runtime.borrowing import is_too_large_to_copy, with_weights_as_inputs

CPU = "CPUExecutionProvider"
CPUS = CPU, "XnnpackExecutionProvider", "DnnlExecutionProvider", "ACLExecutionProvider"
GPUS = "CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider"
_FAILURES = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException)


class RuntimeRefusal(InputError):
    """onnxruntime cannot load a model, or run it on a feed."""


class Session:
    """A file in stock onnxruntime, or a `Model`. It pickles, to be opened anew on another machine."""

    def __init__(
        self,
        model: Model | Path,
        *,
        optimise: bool = True,
        fuse_qdq: bool = True,
        provider: str = CPU,
        threads: int = 1,
        profile_to: Path | None = None,
        borrow: bool = True,
    ) -> None:
        """With `borrow`, a large `Model`'s weights are fed to each run. That is slower, but nothing is copied."""
        self._reopen = model, {"optimise": optimise, "fuse_qdq": fuse_qdq, "borrow": borrow}
        self._borrowed: Feed = {}
        if provider not in ort.get_available_providers():
            installed = ", ".join(ort.get_available_providers())
            raise InputError(f"onnxruntime has no {provider} here. Install its package, or choose one of {installed}.")
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session must leave the cores
        if not fuse_qdq:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.log_severity_level = 4
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        if isinstance(model, Model):
            options.enable_mem_pattern = bool(profile_to)  # its one block would come on top of the first run's many
            if borrow and (not optimise or is_too_large_to_copy(model)):
                model, self._borrowed = with_weights_as_inputs(model)
            save(model, model := self._own_folder() / "model.onnx", external=True)
        memory.make_room()
        try:
            self.native = ort.InferenceSession(_loadable(model, options), options, [provider], enable_fallback=False)
        except _FAILURES as error:
            raise RuntimeRefusal(
                f"onnxruntime {ort.__version__} cannot load the model: {first_line(error)} "
                "Export it again with operators that onnxruntime runs."
            ) from error
        memory.make_room()
        if provider not in self.native.get_providers():
            raise InputError(f"onnxruntime could not start its {provider}. Check the device and its drivers.")
        self.on_cpu = provider in CPUS
        self.inputs = [value.name for value in self.native.get_inputs() if value.name not in self._borrowed]
        self.outputs = [value.name for value in self.native.get_outputs()]

    def run(self, feed: Mapping[str, Array]) -> Feed:
        given = {name: feed[name] for name in self.inputs} | self._borrowed
        try:
            results = self.native.run(None, given)
        except _FAILURES as error:
            raise RuntimeRefusal(
                f"The model does not run on this data: {first_line(error)} Check the inputs' shapes and values."
            ) from error
        # Some versions return an input that is also an output as a view, which does not keep its memory alive.
        return {name: _as_array(given.get(name, y)) for name, y in zip(self.outputs, results, strict=True)}

    def __getstate__(self) -> tuple[Model | dict[str, bytes], dict[str, bool]]:
        model, settings = self._reopen
        if isinstance(model, Model):
            return model, settings
        return {file.name: file.read_bytes() for file in (model, *model.parent.glob(f"{model.name}.data"))}, settings

    def __setstate__(self, state: tuple[Model | dict[str, bytes], dict[str, Any]]) -> None:
        model, settings = state
        if isinstance(model, Model):
            Session.__init__(self, model, **settings)
            return
        folder = self._own_folder()
        for name, content in model.items():
            (folder / name).write_bytes(content)
        Session.__init__(self, folder / next(iter(model)), **settings)

    def _own_folder(self) -> Path:
        """It lasts as long as the session, since onnxruntime maps the weights that it does not repack."""
        self._folder = scratch.Folder()
        return self._folder.path


@cache
def accelerator() -> str:
    """A GPU's provider, if one is installed and starts; else the CPU's."""
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) { y = Relu (x) }'
    proto = parser.parse_model(text)
    for provider in filter(ort.get_available_providers().__contains__, GPUS):
        with suppress(InputError, RuntimeError):
            Session(Model(proto, [], {}), provider=provider)
            return provider
    return CPU


def trace(model: Model, feed: Feed) -> dict[str, Seen]:
    """Each tensor's shape and type in one real run. Static inference gives up on ordinary exports."""
    session = Session(cut(model, model.producer), optimise=False)
    tensors = {value.name for value in session.native.get_outputs() if value.type.startswith(("tensor", "seq(map"))}
    values = {**model.weights, **feed, **{name: x for name, x in session.run(feed).items() if name in tensors}}
    return {name: Seen(value.shape, value.dtype) for name, value in values.items()}


def _loadable(path: Path, options: ort.SessionOptions) -> str | bytes:
    """onnxruntime takes only paths in UTF-8. Any other file is handed over as bytes, with the folder of its weights."""
    if readable(str(path)) == str(path):
        return str(path)
    folder = os.fsencode(path.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return path.read_bytes()


def _as_array(result: Any) -> Array:
    """A sequence of maps, as from ZipMap, becomes a table; a sequence of tensors, their values end to end."""
    if not isinstance(result, list):
        return np.asarray(result)
    if result and isinstance(result[0], dict):
        return np.array([[row[key] for key in sorted(row)] for row in result], np.float32)
    return np.concatenate([np.ravel(item) for item in result] or [np.zeros(0, np.float32)])
