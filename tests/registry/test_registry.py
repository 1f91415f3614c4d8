import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from graphs import inputs_for, mlp, run

import onnxmpq
from onnxmpq.cli import main
from onnxmpq.registry import open_registry

OPTIONS = {"effort": "fast", "target": "nvidia-t4", "max_error": 0.01, "bits": [8]}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    onnx.save(mlp(), "net.onnx", save_as_external_data=True, location="net.bin")
    for name, seed, gain in ("data", 0, 1), ("fresh", 1, 1), ("shifted", 1, 3):
        np.savez(f"{name}.npz", x=gain * inputs_for(mlp(), 256, seed)["x"])


def released(registry="releases", **options):
    return onnxmpq.quantize("net.onnx", "data.npz", registry=registry, **OPTIONS | options)


def call(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def tamper(path):
    Path(path).chmod(0o644)
    Path(path).write_bytes(Path(path).read_bytes()[:-1] + b"?")


def test_versions_count_up_and_come_back_whole():
    first, second = released(), released(seed=1)
    assert released(max_size="1kB").release is None
    assert (
        [str(x) for x in onnxmpq.list_releases("releases")]
        == [str(first.release), str(second.release)]
        == ["net:1", "net:2"]
    )
    shown = json.loads(call("registry show net:1 --registry releases").stdout)
    assert shown["model_sha256"] == hashlib.sha256(first.path.read_bytes()).hexdigest()
    assert (shown["criteria"][0]["name"], shown["criteria"][0]["limit"]) == ("error", 0.01)
    assert call("registry get net --registry releases --out got").exit_code == 0
    assert Path("got/model.onnx").read_bytes() == second.path.read_bytes()
    assert "net:2" in call("registry get nett --registry releases").stderr
    assert call("registry get net:1 --registry releases --out releases/net/1").exit_code == 2
    assert call("registry get net:1 --registry releases --out releases/net/2").exit_code == 2
    assert onnxmpq.audit("releases", "fresh.npz")["status"] == "ok"


def test_many_writers_each_get_their_own_version():
    release = released().release

    def add(writer):
        def fill(stage):
            (stage / "release.json").write_text(release.model_dump_json())
            (stage / "writer").write_text(str(writer))
            return release

        return open_registry("releases", writing=True).add("net", fill).version

    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(add, range(40)))
    assert sorted(versions) == list(range(2, 42))
    assert [int(Path(f"releases/net/{version}/writer").read_text()) for version in versions] == list(range(40))


def test_a_writer_that_is_killed_leaves_no_version():
    released()
    code = "import os; from onnxmpq.registry import open_registry; "
    code += "open_registry('releases').add('net', lambda stage: ((stage / 'release.json').touch(), os._exit(9)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert [release.version for release in onnxmpq.list_releases("releases")] == [1]
    assert released().release.version == 2
    assert sorted(x.name for x in Path("releases/net").iterdir()) == ["1", "2"]


def statuses(registry="releases"):
    return {f"{x['name']}:{x['version']}": x["status"] for x in onnxmpq.audit(registry, "fresh.npz")["models"]}


@pytest.mark.parametrize(("gone", "left"), [("net/1", [2]), ("net/2", [1]), ("net", [])])
def test_a_deleted_version_is_an_alert_until_it_is_retired_and_its_number_stays_taken(gone, left):
    released(), released()
    shutil.rmtree(f"releases/{gone}")
    assert statuses() == {f"net:{number}": "ok" if number in left else "changed" for number in (1, 2)}
    assert [release.version for release in onnxmpq.list_releases("releases")] == left
    assert call("registry get net --registry releases").exit_code == (0 if 2 in left else 2)
    for number in {1, 2} - {*left}:
        assert call(f"registry retire net:{number} --registry releases").exit_code == 0
    assert released().release.version == 3
    assert statuses() == {f"net:{number}": "ok" for number in (*left, 3)}


def test_a_registry_with_no_record_of_its_numbers_shows_its_gaps_and_gains_a_record():
    released(), released()
    for gone in ".issued", "net/1":
        shutil.rmtree(f"releases/{gone}")
    assert statuses() == {"net:1": "changed", "net:2": "ok"}
    released(name="other")
    shutil.rmtree("releases/net")
    assert statuses() == {"net:1": "changed", "net:2": "changed", "other:1": "ok"}


def test_a_copy_under_a_date_does_not_stand_for_millions_of_deleted_versions():
    released()
    shutil.copytree("releases/net/1", "releases/net/20240101")
    assert statuses() == {"net:1": "ok", "net:20240101": "ok"}


def test_added_files_are_an_alert_and_are_not_handed_out():
    released()
    for name in "model.onnx.data", "source/.more":
        Path("releases/net/1", name).write_text("added")
    result = call("audit --registry releases --data fresh.npz")
    assert (result.exit_code, "added: model.onnx.data, source/.more" in result.stdout) == (3, True)
    assert "not copied" in call("registry get net --registry releases --out got").stderr
    assert [file.name for file in Path("got").glob("model*")] == ["model.onnx"]


@pytest.mark.parametrize("damage", [os.unlink, tamper])
def test_one_bad_manifest_leaves_the_other_versions_listed(damage):
    released(), released()
    damage("releases/net/1/release.json")
    result = call("registry list --registry releases --json")
    assert [x["version"] for x in json.loads(result.stdout)["releases"]] == [2]
    assert "release.json of net:1" in result.stderr


def test_a_registry_that_breaks_during_the_work_does_not_hide_the_result():
    def samples():
        Path("releases").write_text("now a file")
        yield from ({"x": x[None]} for x in np.load("data.npz")["x"])

    with pytest.raises(onnxmpq.InputError, match=r"not released.*releases/net") as refusal:
        onnxmpq.quantize("net.onnx", samples(), registry="releases", **OPTIONS)
    (result,) = refusal.value.results
    assert (result.met, result.path.exists(), result.release) == (True, True, None)


def test_the_command_then_names_the_model_and_exits_2(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    result = call("quantize net.onnx --data data.npz --effort fast --target nvidia-t4 --registry releases")
    assert (result.exit_code, "Wrote onnxmpq-out" in result.stdout, "not released" in result.stderr) == (2, True, True)


def test_weights_behind_a_link_are_released_under_the_links_name():
    Path("net.bin").rename("blob")
    Path("net.bin").symlink_to("blob")
    assert "source/net.bin" in released().release.files
    assert statuses() == {"net:1": "ok"}


def test_a_webhook_that_redirects_is_never_called_sent():
    released()
    tamper("releases/net/1/model.onnx")

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(int(self.path[1:]))
            self.send_header("Location", "/200")
            self.end_headers()

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for code in 301, 302, 303, 307, 308:
            found = onnxmpq.audit("releases", "fresh.npz", webhook=f"http://127.0.0.1:{server.server_port}/{code}")
            assert found["webhook"].startswith(f"failed: it answered {code}, a redirect")
        server.shutdown()


def test_fresh_samples_pass_and_shifted_ones_raise_the_alert_and_the_webhook():
    released()
    for seed in range(10, 18):
        assert onnxmpq.audit("releases", inputs_for(mlp(), 128, seed))["status"] == "ok"
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posts) == 1 else 500)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        audit = f"audit --registry releases --webhook http://127.0.0.1:{server.server_port}/secret --data"
        results = [
            call(f"{audit} {data}")
            for data in ("fresh.npz", "shifted.npz --max-drift 99", "shifted.npz", "shifted.npz --json")
        ]
        server.shutdown()
    assert [result.exit_code for result in results] == [0, 0, 3, 3]
    assert [post["text"] for post in posts] == ["onnxmpq audit: net:1 drifted"] * 2
    assert "webhook failed" in results[3].stderr
    assert "secret" not in results[3].output


def test_a_fall_in_accuracy_is_a_drift_though_the_models_agree():
    released(labels=run(mlp(), dict(np.load("data.npz"))).argmax(1))
    labels = run(mlp(), dict(np.load("fresh.npz"))).argmax(1)
    assert onnxmpq.audit("releases", "fresh.npz", labels=labels)["status"] == "ok"
    labels[::3] = 0
    assert "accuracy went from" in onnxmpq.audit("releases", "fresh.npz", labels=labels)["models"][0]["detail"]


@pytest.mark.parametrize("name", ["model.onnx", "source/net.bin", "report.json", "release.json"])
def test_a_changed_file_fails_the_audit_and_is_not_handed_out(name):
    released()
    tamper(f"releases/net/1/{name}")
    result = call("audit --registry releases --data fresh.npz")
    assert (result.exit_code, "changed" in result.stdout, name in result.stdout) == (3, True, True)
    assert call("registry get net --registry releases --out got").exit_code == 2
    assert not Path("got").exists()


def test_each_model_takes_its_own_data_and_none_passes_unchecked():
    released()
    released(name="other")
    Path("week").mkdir()
    Path("fresh.npz").rename("week/net.npz")
    np.savez("week/other.npz", x=np.ones((8, 5)))
    assert [model["status"] for model in onnxmpq.audit("releases", "week")["models"]] == ["ok", "unchecked"]
    assert [call(f"audit --registry releases --data week {more}").exit_code for more in ("", "--name net")] == [2, 0]


@pytest.fixture
def mlflow_server(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"-m mlflow server --backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port {port} --workers 1"
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(
        [sys.executable, *command.split()], env=os.environ | quiet, start_new_session=True, **output
    )
    try:
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            assert server.poll() is None
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, 9)
        server.wait()


def test_mlflow_holds_releases_as_a_folder_does(mlflow_server, capfd):
    first, second = released(mlflow_server), released(mlflow_server, seed=1)
    assert onnxmpq.list_releases(mlflow_server) == [first.release, second.release]
    assert onnxmpq.get_release(mlflow_server, "net:1", "got").read_bytes() == first.path.read_bytes()
    assert onnxmpq.audit(mlflow_server, "fresh.npz")["status"] == "ok"
    tamper(next(Path("mlartifacts").rglob("model.onnx")))
    assert {model["status"] for model in onnxmpq.audit(mlflow_server, "shifted.npz")["models"]} == {
        "changed",
        "drifted",
    }
    assert capfd.readouterr() == ("", "")


def test_mlflow_remembers_what_was_deleted_and_says_before_the_work_what_it_cannot_take(mlflow_server):
    released(mlflow_server), released(mlflow_server)
    from mlflow import MlflowClient  # now that its telemetry is off

    client = MlflowClient(mlflow_server, mlflow_server)
    client.delete_model_version("net", "2")
    assert statuses(mlflow_server) == {"net:1": "ok", "net:2": "changed"}
    client.delete_registered_model("net")
    assert [released(mlflow_server).release.version for _ in range(2)] == [3, 4]
    client.delete_model_version_tag("net", "3", "onnxmpq.release")
    assert [release.version for release in onnxmpq.list_releases(mlflow_server)] == [4]
    run_id = client.get_model_version("net", "4").run_id
    client.log_text(run_id, "added", "model/model.onnx.data")
    onnxmpq.retire_release(mlflow_server, "net:1")
    assert statuses(mlflow_server) == dict.fromkeys(["net:2", "net:3", "net:4"], "changed")

    def refusal():
        with pytest.raises(onnxmpq.InputError) as caught:
            onnxmpq.quantize("net.onnx", iter(lambda: 1 / 0, None), registry=mlflow_server)
        return str(caught.value)

    experiment = client.get_experiment_by_name("onnxmpq").experiment_id
    client.delete_experiment(experiment)
    assert f"mlflow experiments restore --experiment-id {experiment}" in refusal()
    client.restore_experiment(experiment)
    shutil.rmtree("mlartifacts")
    Path("mlartifacts").touch()
    assert "cannot write to its artifact store" in refusal()
    client.rename_experiment(experiment, "earlier")
    client.create_experiment("onnxmpq", str(Path("mlartifacts/local").absolute()))
    assert re.search("artifact store.*Not a directory", refusal())
