import os
import subprocess

import onnx
import pytest
from graphs import inputs_for, mlp

import onnxmpq
from onnxmpq.report.shell import command_line

NAMES = ["it's $(touch ran)\u00a0`touch ran`", "two\nlines '$(touch ran)' \\ \x1b[2J", "\u202e\udcff7"]


def words_in(shell, command, folder):
    return subprocess.check_output([shell, "-c", f"printf '%s\\0' {command}"], cwd=folder).split(b"\0")[:-1]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_a_shell_reads_any_name_back_and_runs_nothing(name, tmp_path):
    command = command_line(["a", name])
    assert words_in("bash", command, tmp_path) == [b"a", os.fsencode(name)]
    assert (len(words_in("sh", command, tmp_path)), list(tmp_path.iterdir())) == (2, [])
    assert command.replace("\u00a0", "").isprintable()


def test_the_command_in_a_report_can_be_pasted(tmp_path):
    onnx.save(mlp(), path := tmp_path / f"{NAMES[0]}.onnx")
    onnxmpq.quantize(path, inputs_for(mlp(), 16), target="nvidia-t4", effort="fast", out=tmp_path / "out")
    lines = (tmp_path / "out" / "report.md").read_text("utf-8").splitlines()
    assert words_in("sh", next(x for x in lines if x.startswith("    onnxmpq")), tmp_path)[2] == bytes(path)
