import random

import pytest

from onnxmpq.report import folder

NAMES = ["model.onnx.data", "report.json", "allocation.json", "ticket.md"]


def everything(out):
    return {file.read_bytes() for file in out.rglob("*") if file.is_file()}


@pytest.mark.parametrize("seed", range(10))
def test_in_any_order_of_runs_and_edits_no_byte_of_the_users_is_lost(seed, tmp_path):
    rng, users = random.Random(seed), {}
    for _ in range(40):
        if rng.random() < 0.5:
            path = tmp_path / rng.choice(["", "previous", "kept-2"]) / rng.choice(folder.RESULT_FILES)
            path.parent.mkdir(exist_ok=True)
            if path.exists():
                users.pop(path.read_bytes(), None)
            path.write_bytes(content := rng.randbytes(16))
            users[content] = path
        elif rng.random() < 0.1:
            (tmp_path / folder.LEDGER).unlink(missing_ok=True)
        else:
            names = [rng.choice(["model.onnx", "closest.onnx"]), *rng.sample(NAMES, 2)]
            folder.write_result(tmp_path, result := {name: rng.randbytes(16) for name in names})
            assert {x.name: x.read_bytes() for x in tmp_path.glob("[!.]*") if x.is_file()} == result
            assert everything(tmp_path) >= users.keys()


def test_its_own_files_are_replaced_without_a_trace(tmp_path, caplog):
    for number, model in enumerate(["model.onnx", "model.onnx", "closest.onnx"] * 2):
        folder.write_result(tmp_path, {model: bytes(number), "report.json": bytes(number)})
    assert (list(tmp_path.rglob("kept*")), caplog.text) == ([], "")
    assert (tmp_path / "previous/model.onnx").read_bytes() == bytes(4)


def test_an_edited_model_is_kept_with_its_weights(tmp_path):
    folder.write_result(tmp_path, {"model.onnx": b"graph", "model.onnx.data": b"weights"})
    (tmp_path / "model.onnx").write_bytes(b"edited")
    folder.write_result(tmp_path, {"model.onnx": b"new"})
    assert everything(tmp_path / "kept-1") == {b"edited", b"weights"}


def test_links_and_folders_in_the_way_are_kept(tmp_path):
    folder.write_result(out := tmp_path / "out", {"model.onnx": b"model"})
    (tmp_path / "notes").write_bytes(b"notes")
    (out / "report.md").symlink_to(tmp_path / "notes")
    (out / "report.json").mkdir()
    (out / "report.json/inner").write_bytes(b"inner")
    (out / "previous").write_bytes(b"a file")
    for model in "closest.onnx", "model.onnx", "closest.onnx":
        folder.write_result(out, dict.fromkeys([model, "report.md", "report.json"], b"new"))
    assert everything(out) >= {b"notes", b"inner", b"a file"}
    assert (tmp_path / "notes").read_bytes() == b"notes"
