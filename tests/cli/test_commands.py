import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from graphs import inputs_for, mlp

from onnxmpq.cli import main
from onnxmpq.resources import bundled

ROOT = Path(__file__).parents[2]
QUANTIZE = "quantize model.onnx --data data.npz --out out --effort fast --target nvidia-t4"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    model.graph.node[0].name = "<b>a|b</b>\x1b[2J"
    onnx.save(model, "model.onnx")
    np.savez("data.npz", **inputs_for(model, 48))


def call(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def test_the_demo_meets_its_budget():
    result = call("demo --out out")
    report = json.loads(Path("out/report.json").read_text())
    assert (result.exit_code, result.stderr, report["format"], report["status"]) == (0, "", 1, "met")
    assert report["quantized"]["bytes"] == Path("out/model.onnx").stat().st_size <= 0.12 * report["float"]["bytes"]
    assert report["quantized"]["accuracy"] > 95
    assert sum(file.stat().st_size for file in (bundled("models") / "demo").iterdir()) < 2e6


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("quantize absent.onnx --data data.npz", "no model file"),
        ("quantize data.npz --data data.npz", "not a valid ONNX model"),
        (f"{QUANTIZE} --max-size 15", "with its unit"),
        (f"{QUANTIZE} --max-error nan", "not a goal"),
        (f"{QUANTIZE} --bits 9", "2 to 8"),
        (f"{QUANTIZE} --bits 3", "Choose from 4,8,16,32"),
        (f"{QUANTIZE} --max-drop 1 --task embed", "needs class scores"),
        (f"{QUANTIZE} --target gpu", "no target 'gpu'"),
        (f"{QUANTIZE} --target nvidia-t4", "different name"),
        (f"{QUANTIZE} --keep-float head", "matches no layer"),
        (f"{QUANTIZE} --shape x=1x5", r"takes \[any, 128\]"),
        (f"{QUANTIZE} --shape x=99999999x128", "too many"),
        (f"{QUANTIZE} --samples 2", "too few"),
        (f"{QUANTIZE} --allocation data.npz", "cannot be read as JSON"),
        (f"{QUANTIZE} --out data.npz/out", "not a writable folder"),
        (f"{QUANTIZE} --out .", "is the source model"),
        ("quantize model.onnx --data data.npz --max-energy 1mJ", "no energy figures"),
    ],
)
def test_bad_input_exits_2_with_one_message(line, cause):
    before, result = contents("."), call(line)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert re.search(cause, result.stderr)
    assert contents(".") == before
    assert not Path("out").exists()


def test_a_miss_exits_3_and_sets_the_earlier_result_aside():
    assert call(QUANTIZE).exit_code == 0
    earlier, result = contents("out"), call(f"{QUANTIZE} --max-size 1%")
    assert result.exit_code == 3
    assert "smallest size that can be reached" in result.stderr
    assert contents("out").keys() == {
        "closest.onnx",
        "ticket.md",
        "report.json",
        "allocation.json",
        "report.html",
        "report.md",
    }
    assert contents("out/previous") == earlier
    assert r"\<b\>a\|b\</b\>\\x1b" in Path("out/ticket.md").read_text("utf-8")
    assert call(QUANTIZE).exit_code == 0
    assert contents("out").keys() == earlier.keys()


def test_a_full_disk_leaves_the_earlier_result_whole(monkeypatch):
    def half_a_copy(source, destination):
        Path(destination).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    call(QUANTIZE)
    earlier = contents("out")
    monkeypatch.setattr(shutil, "copyfile", half_a_copy)
    assert call(f"{QUANTIZE} --max-size 20%").exit_code == 2
    assert (contents("out"), len(list(Path("out").iterdir()))) == (earlier, 5)


def test_someone_elses_model_is_not_replaced():
    Path("out").mkdir()
    Path("out/model.onnx").write_text("precious")
    assert call(QUANTIZE).exit_code == 2
    assert contents("out") == {"model.onnx": b"precious"}


def test_inspect_prints_names_as_text_and_json_as_data():
    assert r"<b>a|b</b>\x1b[2J" in call("inspect model.onnx").stdout
    layer = json.loads(call("inspect model.onnx --json --shape x=4x128").stdout)["layers"][0]
    assert (layer["op"], layer["params"], layer["macs"]) == ("Gemm", 128 * 256, 4 * 128 * 256)
    assert layer["costs"]["w8a8"].keys() == {"latency_ms", "energy_mj", "bytes"}


def test_help_loads_no_numerical_library():
    code = "import sys, onnxmpq.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_the_docs_examples_run(page):
    """On the demo model, which stands in for the reader's."""
    for source, name in ("model.onnx", "model.onnx"), ("digits.npz", "inputs.npz"), ("labels.npy", "labels.npy"):
        shutil.copy(bundled("models") / "demo" / source, name)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "toml":
            Path("my-npu.toml").write_text(block, "utf-8")
        elif language == "python":
            exec(block, {})
        for line in re.findall(r"^onnxmpq (.*)", block, re.MULTILINE) if language == "sh" else ():
            assert call(line.split("#")[0]).exit_code == 0, line


def test_a_pipe_in_a_narrow_encoding_still_gets_the_result():
    result = CliRunner(charset="cp1252").invoke(main, shlex.split("sweep model.onnx --data data.npz --effort fast"))
    assert result.exit_code == 0
    assert result.stdout.split("\n")[0].endswith("I?")
