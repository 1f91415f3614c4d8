import shlex
from typing import get_args, get_type_hints

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from graphs import inputs_for, mlp

import onnxmpq
from onnxmpq import metrics, options
from onnxmpq.cli import main
from onnxmpq.quantities import QUANTITIES


def test_the_static_types_keep_step_with_the_tables():
    hints, words = get_type_hints(onnxmpq.Options), {quantity.word for quantity in QUANTITIES.values()}
    assert {name[4:] for name in hints if name.startswith("max_")} == {*words, "drop", "error"}
    assert set(get_args(hints["minimize"])) == {*words, "error"}
    assert options.Task == metrics.Task


@pytest.mark.parametrize("function", [onnxmpq.quantize, onnxmpq.sweep, onnxmpq.diagnose, onnxmpq.audit])
def test_an_unknown_keyword_is_a_type_error(function):
    with pytest.raises(TypeError, match="max_sise"):
        function("absent", "absent", max_sise=1)


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({"task": "sing"}, "Choose one of classify"),
        ({"max_drop": "a bit"}, "--max-drop cannot be 'a bit'. Give a number"),
        ({"seed": -1}, "whole number from 0"),
        ({"threads": 0.5}, "whole number from 1"),
        ({"bits": 4}, "such as 2,4,8"),
        ({"shape": "1x3"}, "input=1x3x224x224"),
    ],
)
def test_a_bad_value_is_named_with_its_fix(given, fix):
    with pytest.raises(onnxmpq.InputError, match=fix):
        onnxmpq.quantize("absent", "absent", **given)


def test_python_takes_what_people_type_and_the_reports_command_repeats_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    np.savez("data.npz", **inputs_for(mlp(), 48))
    typed = {"max_drop": "20%", "task": "Classify", "bits": "4, 8", "shape": "x=2×128", "effort": "FAST", "seed": "1"}
    result = onnxmpq.quantize("model.onnx", "data.npz", target="nvidia-t4", max_size=10**6, time_budget=600, **typed)
    command = result.report.to_dict()["provenance"]["command"]
    assert command == (
        "onnxmpq quantize model.onnx --data data.npz --target nvidia-t4 --max-size 1000000B --max-drop 20.0 "
        "--effort fast --time-budget 600s --bits 4,8 --task classify --seed 1 --shape x=2x128"
    )
    assert CliRunner().invoke(main, shlex.split(command)[1:]).exit_code == 0
    assert (tmp_path / "onnxmpq-out" / "model.onnx").read_bytes() == result.path.read_bytes()
