import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from onnxmpq import scratch

COMMAND = """if True:
    import pathlib, sys, onnxmpq
    from onnxmpq import cli, scratch

    def work(out):
        with scratch.Folder() as temporary, scratch.Folder(inside=out) as stage:
            print(temporary, stage, flush=True)
            sys.exit(sys.stdin.read() or 0)

    onnxmpq.demo = work
    cli.main(["demo", "--out", sys.argv[1]])
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a command that waits with a folder in the temporary folder, and one in --out. Both are `tmp_path`."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def started(on_hangup=signal.SIG_DFL):
        process = subprocess.Popen(
            [sys.executable, "-c", COMMAND, tmp_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup),
        )
        return process, process.stdout.readline().split()

    return started


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_leaves_nothing(ending, start, tmp_path):
    process, folders = start()
    process.send_signal(ending)
    assert (len(folders), process.wait(), list(tmp_path.iterdir())) == (2, 128 + ending, [])


def test_under_nohup_a_hangup_ends_nothing(start):
    process, _ = start(signal.SIG_IGN)
    process.send_signal(signal.SIGHUP)
    process.communicate()
    assert process.returncode == 0


def test_a_later_run_sweeps_what_dead_runs_left_and_nothing_else(start, tmp_path):
    live, _ = start()
    (tmp_path / "onnxmpq-out").mkdir()
    shutil.copytree(next(tmp_path.glob(".staging-*")), tmp_path / ".staging-copy")
    to_stay = set(tmp_path.iterdir())
    dead, _ = start()
    dead.kill()
    dead.wait()
    assert len(set(tmp_path.iterdir()) - to_stay) == 2
    with scratch.Folder(), scratch.Folder(inside=tmp_path):
        pass
    assert set(tmp_path.iterdir()) == to_stay
    live.communicate()
