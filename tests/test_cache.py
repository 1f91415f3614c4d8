import mmap
import os
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import onnx
from graphs import cnn, inputs_for, normal

import onnxmpq
from onnxmpq import progress
from onnxmpq.cache import Cache
from onnxmpq.formats import Grid
from onnxmpq.quant.encoding import Encoding

OPTIONS = {"target": "raspberry-pi-5", "minimize": "error"}
STUDY = {"Calibrating", "Rounding weights", "Pricing formats"}


def loops_of(model, data, **options):
    """The result, and the long loops that had anything to do."""
    labels = set()
    token = progress.display.set(lambda items, label, total: (total and labels.add(label), items)[1])
    try:
        return onnxmpq.quantize(model, data, **OPTIONS | options), labels
    finally:
        progress.display.reset(token)


def test_values_come_back_as_they_were(tmp_path):
    arrays = [normal(3, 5).T, np.zeros((0, 2), int), np.array(True), normal(4).astype(ml_dtypes.float8_e4m3fn)]
    arrays += [np.array([["a", "é"]], object)]
    value = {("x", Grid(3)): Encoding(Grid(2.5, coded=True), *arrays[:2]), "more": (arrays, None, np.inf)}
    Cache(tmp_path).write("stage", value)
    found = Cache(tmp_path).read("stage")
    assert (found["x", Grid(3)].grid, found["more"][1:]) == (Grid(2.5, coded=True), (None, np.inf))
    for got, want in zip(found["more"][0], arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert Cache(tmp_path).under("other").read("stage") is None


def test_the_cache_is_private_and_bounded_and_keeps_what_was_used_last(tmp_path):
    cache = Cache(folder := tmp_path / "cache", limit=35_000)
    for name in "abcad":
        cache.stage(name, lambda: np.zeros(10_000, np.uint8))
        (folder / "users.txt").write_text("x" * 99_000)
        time.sleep(0.02)  # file times are coarse
    assert [cache.read(name) is not None for name in "abcd"] == [True, False, True, True]
    assert (folder / "users.txt").exists()
    assert os.name == "nt" or all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.glob("*.stage")))


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path):
    Cache(tmp_path).write("stage", np.arange(99))
    (file,) = tmp_path.iterdir()
    for length in 500, 0:
        file.write_bytes(file.read_bytes()[:length])
        assert Cache(tmp_path).stage("stage", lambda: [7]) == [7]
    assert Cache(file / "below a file").stage("stage", lambda: [8]) == [8]


def test_a_change_to_any_byte_of_an_entry_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxmpq.cache.BLOCK_BYTES", 50)
    Cache(tmp_path).write("stage", [normal(30), 1.5])
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for place in range(len(whole)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert Cache(tmp_path).read("stage") is None
    file.write_bytes(whole)
    assert isinstance(Cache(tmp_path).read("stage")[0].base, mmap.mmap)


def test_a_second_budget_repeats_no_study_and_gives_what_a_fresh_run_does():
    data = inputs_for(cnn(), 48)
    assert loops_of(cnn(), data, max_size="25%")[1] >= STUDY
    second, loops = loops_of(cnn(), data, max_size="20%")
    fresh, all_loops = loops_of(cnn(), data, max_size="20%", cache=False)
    assert (loops & STUDY, all_loops & STUDY) == (set(), STUDY)
    assert second.path.read_bytes() == fresh.path.read_bytes()

    data["x"][5, 0, 0, 0] += 1
    assert loops_of(cnn(), data, max_size="20%")[1] >= STUDY
    (model := cnn()).graph.initializer[-1].raw_data = bytes(40)
    assert loops_of(model, data, max_size="20%")[1] >= STUDY


def test_a_killed_run_leaves_no_model_and_resumes(tmp_path):
    onnx.save(cnn(), model := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", **inputs_for(cnn(), 48))
    code = f"""if True:
        import os, onnxmpq
        from onnxmpq import progress
        progress.display.set(lambda items, label, total: os._exit(9) if label == "Pricing formats" else items)
        onnxmpq.quantize({str(model)!r}, {str(data)!r}, max_size="25%", out={str(tmp_path / "out")!r}, **{OPTIONS})
    """
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == 9
    assert not (tmp_path / "out").exists()
    result, loops = loops_of(model, data, max_size="25%")
    assert (result.met, loops & STUDY) == (True, {"Pricing formats"})
