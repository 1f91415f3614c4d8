import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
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
        ".onnxmpq.sha256",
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
    assert (contents("out"), len(list(Path("out").iterdir()))) == (earlier, 6)


def test_someone_elses_model_is_not_replaced():
    Path("out").mkdir()
    Path("out/model.onnx").write_text("precious")
    assert call(QUANTIZE).exit_code == 2
    assert contents("out") == {"model.onnx": b"precious"}


def test_an_edited_allocation_is_replayed_into_its_own_folder_and_kept():
    call(QUANTIZE)
    allocation = json.loads((path := Path("out/allocation.json")).read_text())
    allocation["layers"] = dict.fromkeys(allocation["layers"], "float")
    path.write_text(edit := json.dumps(allocation))
    result = call(f"{QUANTIZE} --allocation {path}")
    assert (result.exit_code, contents("out/kept-1")) == (0, {"allocation.json": edit.encode()})
    assert "kept-1" in result.stderr
    assert json.loads(path.read_text())["layers"] == allocation["layers"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{QUANTIZE} --target jetson-orin", "comparison.md"),
        ("diagnose model.onnx --data data.npz --out out --bits 8", "diagnosis.json"),
    ],
)
def test_other_commands_keep_the_users_files_too(line, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert call(line).exit_code == 0
    assert contents("out/kept-1") == {name: b"mine"}


@pytest.mark.parametrize(
    ("line", "status", "written"),
    [
        (QUANTIZE, 0, {"model.onnx", "report.json", "allocation.json"}),
        (f"{QUANTIZE} --max-size 1%", 3, {"closest.onnx", "report.json", "allocation.json"}),
        (f"{QUANTIZE} --target jetson-orin", 0, {"comparison.json"}),
        ("diagnose model.onnx --data data.npz --out out --bits 8", 0, {"diagnosis.json"}),
    ],
)
def test_no_fault_in_drawing_costs_the_result(line, status, written, monkeypatch):
    views = "pages.render verdict.markdown verdict.ticket verdict.summary verdict.miss text.diagnosis text.table"
    for view in views.split():
        monkeypatch.setattr(f"onnxmpq.report.{view}", lambda *_, **__: 1 / 0)
    result = call(line)
    assert (result.exit_code, contents("out").keys() - {".onnxmpq.sha256"}) == (status, written)
    assert ".html could not be drawn (ZeroDivisionError" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
@pytest.mark.parametrize("target", ["nvidia-t4", "cpu"])
def test_names_that_are_not_utf_8_work_throughout(target):
    odd = os.fsdecode(b"caf\xe9")
    onnx.save(mlp(), "net.onnx", save_as_external_data=True, location="net.bin")
    Path(odd).mkdir()
    for file, name in ("net.onnx", f"{odd}.onnx"), ("net.bin", "net.bin"), ("data.npz", f"{odd}.npz"):
        Path(file).rename(Path(odd, name))
    model, data, registry = f"{odd}/{odd}.onnx", f"--data {odd}/{odd}.npz", f"--registry {odd}/releases"
    for line in (
        f"quantize {model} {data} {registry} --out {odd}/out --effort fast --target {target}",
        f"audit {registry} {data} --max-drift 50",
        f"registry get caf_ {registry} --out got",
        f"compare {model} {odd}/out/model.onnx {data}",
    ):
        result = call(line)
        assert (result.exit_code, result.stderr) == (0, ""), line
    assert "caf" in Path("got/report.html").read_text("utf-8")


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


def test_options_as_people_type_them():
    assert call(f"{QUANTIZE} --max-drop 20% --max-size 1M --task Classify --minimize Latency").exit_code == 0
    assert [check["limit"] for check in json.loads(Path("out/report.json").read_text())["checks"][:2]] == [1e6, 20]


def test_onnxruntime_may_be_installed_under_another_name(monkeypatch):
    find = importlib.metadata.Distribution.from_name
    monkeypatch.setattr(
        importlib.metadata.Distribution, "from_name", lambda x: find(x.replace("onnxruntime", "absent"))
    )
    assert call(QUANTIZE).exit_code == 0
    assert json.loads(Path("out/report.json").read_text())["versions"]["onnxruntime"] == onnxruntime.__version__
