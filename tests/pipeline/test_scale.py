"""What large models take: parts, borrowed weights, external data, limits and a cluster."""

import logging
import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from distributed import Client, LocalCluster
from graphs import cnn, inputs_for, mlp, run, sqnr_db, transformer

import onnxmpq
from onnxmpq import InputError, machine, parallel, progress
from onnxmpq.runtime.cluster import on_cluster

OPTIONS = {"target": "raspberry-pi-5", "max_size": "16%", "minimize": "error", "cache": False}


@pytest.mark.parametrize("source", [cnn, transformer])
def test_the_ways_of_a_huge_model_give_the_same_quality(tmp_path, monkeypatch, source):
    options, data, test = OPTIONS | {"max_size": "22%"}, inputs_for(source(), 48), inputs_for(source(), 32, seed=5)
    usual = onnxmpq.quantize(source(), data, **options)
    onnx.save(source(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    for setting in "runtime.borrowing.MAX_COPIED_BYTES", "runtime.borrowing.MIN_BORROWED_BYTES", "memory.SHED_AFTER":
        monkeypatch.setattr(f"onnxmpq.{setting}", 600)
    monkeypatch.setattr("onnxmpq.prepare.rounding.PART_BYTES", 1)
    monkeypatch.setattr("onnxmpq.graph.save.MAX_INLINE_BYTES", 1)
    huge = onnxmpq.quantize(tmp_path / "model.onnx", data, out=tmp_path / "out", **options | {"max_size": "24%"})
    assert huge.report.quantized.bytes == sum(file.stat().st_size for file in (tmp_path / "out").glob("model.onnx*"))
    assert (tmp_path / "out/model.onnx.data").exists()
    assert (
        sqnr_db(run(source(), test), run(huge.model, test)) > sqnr_db(run(source(), test), run(usual.model, test)) - 3
    )


def test_a_containers_limits_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for cpu, memory, workers in ("250000 100000", "max", 3), ("max 100000", "1100000000", 2):
        (tmp_path / "cpu.max").write_text(cpu)
        (tmp_path / "memory.max").write_text(memory)
        assert parallel.workers() == workers
    (tmp_path / "memory.max").write_text("200000000")
    with pytest.raises(InputError, match=r"GB of memory, and there is 0\.2 GB"):
        onnxmpq.quantize(mlp(), iter(lambda: 1 / 0, None))


@pytest.mark.parametrize(("quota", "cores"), [("250000", 3), ("-1", 64)])
def test_so_are_those_of_cgroup_v1(quota, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2**28}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert (machine.cores(), machine.memory_bytes()) == (cores, 2**28)


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_limit_of_the_processs_own_cgroup_and_those_above_counts(version, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    own = "/slurm/job:7/step"
    files = {"self": f"0::{own}\n" if version == 2 else f"5:cpuset:/\n4:memory:{own}\n3:cpu,cpuacct:{own}\n0::/\n"}
    limits = {"slurm": (8, 2**30), "slurm/job:7": (6, 2**28), "slurm/job:7/step": (3, 2**29), "slurm/job:8": (1, 1)}
    for group, (cores, memory) in limits.items():
        if version == 2:
            files |= {f"{group}/cpu.max": f"{cores}000 1000", f"{group}/memory.max": memory}
        else:
            files |= {f"cpu/{group}/cpu.cfs_quota_us": f"{cores}000", f"cpu/{group}/cpu.cfs_period_us": 1000}
            files[f"memory/{group}/memory.limit_in_bytes"] = memory
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    assert (machine.cores(), machine.memory_bytes()) == (3, 2**28)


@pytest.fixture
def dask_processes(tmp_path):
    """A scheduler and one worker, with no nanny to restart it."""
    file, processes = tmp_path / "scheduler.json", {}
    own = {"scheduler": "--port 0", "worker": f"--no-nanny --nthreads 1 --local-directory {tmp_path}"}
    try:
        for role, more in own.items():
            line = f"-m dask {role} --scheduler-file {file} --host 127.0.0.1 --no-dashboard {more}"
            command = [sys.executable, *line.split(), "--dashboard-address", "127.0.0.1:0"]
            processes[role] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        with Client(scheduler_file=str(file), timeout=60) as client:
            address = client.scheduler.address
        yield address, processes
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


@pytest.mark.parametrize(("victim", "cause"), [("scheduler", "scheduler was lost"), ("worker", "lost all its workers")])
def test_a_cluster_that_is_lost_is_named_promptly(victim, cause, dask_processes, monkeypatch, caplog):
    monkeypatch.setattr("onnxmpq.runtime.cluster.RESTART_SECONDS", 1)
    monkeypatch.setattr("onnxmpq.runtime.cluster.CONNECT_SECONDS", 3)
    monkeypatch.setattr(logging.getLogger("distributed"), "handlers", [caplog.handler])
    address, processes = dask_processes
    with pytest.raises(InputError, match=cause), on_cluster(address):
        for _ in parallel.spread(time.sleep, [0.2] * 20, ""):
            processes[victim].kill()
            killed = time.monotonic()
    assert time.monotonic() - killed < 30
    assert "Traceback" not in caplog.text


def test_dasks_memory_manager_leaves_each_worker_its_copy_of_the_model():
    local = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with (
        LocalCluster(n_workers=3, processes=False, **local) as cluster,
        Client(cluster) as client,
        on_cluster(cluster.scheduler_address),
    ):
        results = parallel.spread(abs, range(-20, 0), "")
        assert next(results) == 20
        for _ in range(2):
            time.sleep(0.3)  # the jobs that were sent ahead end, so none needs the model
            client.amm.run_once()
        assert max(len(task.who_has or ()) for task in list(cluster.scheduler.tasks.values())) == 3
        assert list(results) == list(range(19, 0, -1))


def test_two_workers_of_which_one_is_killed_give_the_local_result(monkeypatch):
    data = inputs_for(cnn(), 160)
    monkeypatch.setattr("onnxmpq.prepare.rounding.PART_BYTES", 100_000)
    local = onnxmpq.quantize(cnn(), data, **OPTIONS | {"max_size": "22%"})
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
    ) as cluster:
        victims, ran = [next(iter(cluster.workers.values())).pid], set()

        def kill_on_the_way(items, label, total):
            for item in items:
                ran.add(label)
                if label == "Rounding weights" and victims:
                    os.kill(victims.pop(), signal.SIGKILL)
                yield item

        token = progress.display.set(kill_on_the_way)
        spread = onnxmpq.quantize(cnn(), data, cluster=cluster.scheduler_address, **OPTIONS | {"max_size": "22%"})
        progress.display.reset(token)
        assert cluster.scheduler.n_tasks > 10
    assert not victims
    assert spread.path.with_name("allocation.json").read_text() == local.path.with_name("allocation.json").read_text()
    assert spread.path.read_bytes() == local.path.read_bytes()


def test_a_cluster_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r'pip install "\.\[dask\]"'):
        onnxmpq.quantize(mlp(), np.zeros((8, 128)), cluster="tcp://127.0.0.1:1")
