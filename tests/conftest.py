import pytest
from graphs import inputs_for

from onnxmpq.data.dataset import Dataset
from onnxmpq.prepare.given import open_model, prepare
from onnxmpq.runtime import timing


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """No test depends on a time, so none waits for a steady one."""
    monkeypatch.setattr(timing, "MAX_ROUNDS", timing.MIN_ROUNDS)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ONNXMPQ_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def given_of(tmp_path):
    def make(model, count=96, **options):
        return prepare(open_model(model, tmp_path), Dataset(inputs_for(model, count)), **options)

    return make
