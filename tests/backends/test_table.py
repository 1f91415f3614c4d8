"""A new runtime is one entry in the table."""

import pytest
from graphs import in_formats, mlp

from onnxmpq.backends import RUNTIMES, backend_for
from onnxmpq.backends.onnxruntime import OnnxRuntime
from onnxmpq.errors import InputError
from onnxmpq.hardware.target import load_target, target_file
from onnxmpq.quant.emit import Emitter


class Plain(OnnxRuntime):
    dialect = Emitter


def target_for(folder, name):
    text = target_file("cpu").read_text().replace('runtime = "onnxruntime"', f'runtime = "{name}"')
    (path := folder / "own.toml").write_text(text.replace('"measured"', f'"measured"\nengine = "{name}"'))
    return path


def test_a_new_runtime_writes_and_times_its_own_graph(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "plain", Plain)
    path = target_for(tmp_path, "plain")
    assert type(backend_for(load_target(path))) is Plain
    written = {node.op_type for node in in_formats(mlp(), tmp_path, "w8a8", path).model.graph.node}
    assert "Add" in written and "Sum" not in written


def test_an_unknown_runtime_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"'tflight'.*onnxruntime, openvino"):
        backend_for(load_target(target_for(tmp_path, "tflight")))


def test_a_modelled_target_still_gets_its_runtimes_graph():
    backend = backend_for(load_target("raspberry-pi-5"))
    assert backend.emitter is OnnxRuntime.dialect and backend.may_know_energy and not backend.is_timed
