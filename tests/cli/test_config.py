import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from graphs import inputs_for, mlp

from onnxmpq.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnxmpq.toml"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "project").mkdir()
    onnx.save(mlp(), "model.onnx")
    np.savez(folder / "inputs.npz", **inputs_for(mlp(), 48))
    return folder


def quantize(config, *more):
    return CliRunner().invoke(main, ["quantize", "model.onnx", "--config", str(config), *more], catch_exceptions=False)


def test_the_example_job_passes_for_two_targets_and_fails_on_a_missed_budget(project):
    config = shutil.copy(EXAMPLE, project)
    assert quantize(config).exit_code == 0
    assert len(list(project.glob("quantized/*/model.onnx"))) == len(list(project.glob("quantized/*/report.md"))) == 2
    assert quantize(config, "--max-size", "2%").exit_code == 3


def test_lists_and_tables_read_as_the_command_line_does(project):
    text = 'data = "inputs.npz"\nbits = [4, 8]\nno_cache = true\nkeep_float = "make_b"\nshape = {x = [4, 128]}\n'
    (config := project / "a.toml").write_text(f'\ufeff{text}target = "nvidia-t4"\n[sweep]\ndelta = 1', "utf-8")
    assert quantize(config).exit_code == 0
    report = json.loads(Path("onnxmpq-out/report.json").read_text())
    assert report["provenance"]["command"].endswith("--target nvidia-t4 --bits 4,8 --keep-float make_b --shape x=4x128")
    assert CliRunner().invoke(main, report["provenance"]["command"].split()[1:]).exit_code == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [("max_sise = 1", "'max_sise', which is no option"), ("max-size = 15%", "line 1"), ("quantize = 3", "a table")],
)
def test_a_slip_is_named(project, text, cause):
    (config := project / "a.toml").write_text(text)
    result = quantize(config)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_the_shell_completes_targets():
    words = {"_ONNXMPQ_COMPLETE": "bash_complete", "COMP_WORDS": "onnxmpq quantize --target bis", "COMP_CWORD": "3"}
    assert CliRunner().invoke(main, env=words, prog_name="onnxmpq").stdout.split() == [
        "plain,bismo-cloud",
        "plain,bismo-edge",
    ]
