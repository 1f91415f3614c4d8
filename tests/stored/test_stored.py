"""What users stored with an earlier release still opens whole.

The archive was written by 0.3.0 (commit d8f42f3), from a tiny model and its data. It is never written anew.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import onnxmpq
from onnxmpq.cli import main

RESULTS = ["plain", "integer", "coded", "learned", "trained", "missed"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0.3.0.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read(*path):
    return json.loads(Path(*path).read_text("utf-8"))


def call(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def keys(value, above=""):
    """Without the keys that depend on what a run chose."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, above)}
    if not isinstance(value, dict) or above.endswith((".prices", ".gmacs_per_s", ".would_do")):
        return {above}
    return {above, *(key for name, item in value.items() for key in keys(item, f"{above}.{name}"))}


@pytest.mark.parametrize("name", RESULTS)
def test_an_allocation_replays_to_its_formats_and_its_recipe(name):
    old = read(name, "allocation.json")
    options = {"target": old["target"], "allocation": f"{name}/allocation.json", "max_error": 1}
    assert onnxmpq.quantize("model.onnx", "data.npz", out="new", **options).met
    new = read("new/allocation.json")
    assert (new["layers"], new["integer_ops"]) == (old["layers"], old["integer_ops"])
    assert new["recipe"].items() >= old["recipe"].items()


def test_an_allocation_written_by_hand_replays():
    result = onnxmpq.quantize("model.onnx", "data.npz", target="raspberry-pi-5", allocation="plain.json", max_error=1)
    assert {x["name"]: x["format"] for x in result.report.to_dict()["layers"]} == read("plain.json")["layers"]


@pytest.mark.parametrize("name", ["written", "listed", "profiled"])
def test_a_target_file_costs_what_it_did(name):
    old, new = read("targets", f"{name}.json"), onnxmpq.inspect("model.onnx", target=f"targets/{name}.toml")
    for before, after in zip(old["layers"], new["layers"], strict=True):
        for format, costs in before["costs"].items():
            for quantity in "latency_ms", "energy_mj":
                assert after["costs"][format][quantity] == pytest.approx(costs[quantity])


@pytest.mark.parametrize("name", ["integer", "coded", "missed"])
def test_a_reports_command_runs_into_its_folder_and_no_key_is_lost(name):
    old = read(name, "report.json")
    result = call(f"{old['provenance']['command'].removeprefix('onnxmpq')} --out {name}")
    new = read(name, "report.json")
    assert (result.exit_code, new["status"]) == (3 * (name == "missed"), old["status"])
    assert keys(old) - keys(new) == set()
    assert read(name, "kept-1", "report.json") == old


def test_a_registry_lists_shows_and_hands_out_its_versions():
    assert [x["version"] for x in json.loads(call("registry list --registry registry --json").stdout)["releases"]] == [
        1,
        2,
    ]
    for version, name in (1, "integer"), (2, "coded"):
        shown = json.loads(call(f"registry show tiny:{version} --registry registry").stdout)
        assert keys(shown) >= keys(old := read(f"registry/tiny/{version}/release.json"))
        assert (shown["files"], shown["quality"]["error"]) == (old["files"], old["quality"]["error"])
        assert call(f"registry get tiny:{version} --registry registry --out got").exit_code == 0
        assert Path("got/model.onnx").read_bytes() == Path(name, "model.onnx").read_bytes()


def test_a_registry_takes_a_new_version_and_passes_its_audit():
    options = {"target": "ethos-u", "effort": "fast", "max_error": 0.5, "registry": "registry", "name": "tiny"}
    assert onnxmpq.quantize("model.onnx", "data.npz", **options).release.version == 3
    found = onnxmpq.audit("registry", "data.npz", max_drift=20)
    assert [model["status"] for model in found["models"]] == ["ok"] * 3
