import zlib
from dataclasses import replace

from graphs import mlp

from onnxmpq.goals import Budget, Goals
from onnxmpq.hardware.target import load_target
from onnxmpq.pipeline.run import Run
from onnxmpq.problem.request import Request
from onnxmpq.quantities import QUANTITIES, SIZE
from onnxmpq.report import verdict


def zipped(files):
    return sum(len(zlib.compress(file.read_bytes())) for file in files)


def test_a_new_budget_is_one_entry(given_of, tmp_path, monkeypatch):
    monkeypatch.setitem(QUANTITIES, "zip_bytes", replace(SIZE, name="zip_bytes", word="zip", of_files=zipped))
    request = Request([load_target("raspberry-pi-5")], Goals({"zip_bytes": Budget(25_000, False)}, minimize="error"))
    outcome = Run(given_of(mlp()), request, tmp_path).outcome(0)
    assert 22_000 < zipped([outcome.model]) == outcome.report.checks[0].value <= 25_000
    assert verdict.checks(outcome.report)[0][0][::3] == ("zip", "25.00 kB")
