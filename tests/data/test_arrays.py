import numpy as np
import onnx
import pytest
from graphs import normal

from onnxmpq import InputError
from onnxmpq.data.dataset import Dataset
from onnxmpq.data.feeds import Input
from onnxmpq.data.samples import Sample, split

X = normal(8, 3)
ONE = [Input("x", np.dtype(np.float32), (None, 3))]


def read(data, inputs):
    return sorted(Dataset(data).read(inputs, None, dict, 8, 0).samples, key=lambda sample: sample.index)


def stacked(data, tmp_path, inputs=ONE):
    return np.concatenate([sample.load()["x"] for sample in read(data, inputs)])


def saved(path, writer, *arrays, **named):
    writer(path, *arrays, **named)
    return path


def as_folder(path):
    for index, row in enumerate(X):
        np.savez(path / f"{index * 3}.npz", x=row[None])
    for stray in "notes.txt", "._0.npz":
        (path / stray).write_text("not a sample")
    return path


def as_test_data_sets(path):
    for index, row in enumerate(X):
        (folder := path / f"test_data_set_{index * 3}").mkdir()
        onnx.save_tensor(onnx.numpy_helper.from_array(row[None]), folder / "input_0.pb")
        (folder / "output_0.pb").write_text("never read")
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda _: X,
        lambda _: {"x": X.astype(np.float64), "labels": np.arange(8)},
        lambda _: X[:, None],
        lambda _: ({"x": row[None]} for row in X),
        lambda _: list(X),
        lambda path: saved(path / "a.npy", np.save, np.asfortranarray(X)),
        lambda path: saved(path / "a.npz", np.savez, X.astype(">f4")),
        lambda path: str(saved(path / "a.npz", np.savez_compressed, x=X, spare=np.array([None]))),
        as_folder,
        as_test_data_sets,
    ],
)
def test_every_form_gives_the_same_samples(tmp_path, make):
    np.testing.assert_array_equal(stacked(make(tmp_path), tmp_path), X)


def test_a_fixed_batch_takes_that_many_rows(tmp_path):
    samples = read(X, [Input("x", np.dtype(np.float32), (3, 3))])
    assert [sample.load()["x"].tolist() for sample in samples] == [X[:3].tolist(), X[3:6].tolist()]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: X[:, :2], r"shape \[1, 2\].*\[any, 3\]"),
        (lambda _: X[:0], "empty"),
        (lambda _: np.where(X > 1, np.nan, X), "NaN"),
        (lambda _: X.astype(np.float64) * 1e300, "NaN or infinity"),
        (lambda _: {"a": X, "b": X}, "no array for the model's input 'x'"),
        (lambda _: X.astype(str), "takes float32"),
        (lambda _: 5, "cannot be a int"),
        (lambda path: path / "absent.npz", "no data at"),
        (lambda path: saved(path / "a.npy", np.save, X.astype(object)), "pickled"),
        (lambda path: saved(path / "a.npz", type(path).write_text, "text"), "not a readable file"),
    ],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        stacked(make(tmp_path), tmp_path)


def test_fractions_are_not_truncated_to_token_ids(tmp_path):
    with pytest.raises(InputError, match="int64 cannot hold"):
        stacked(X, tmp_path, [Input("x", np.dtype(np.int64), (None, 3))])


def test_no_sample_serves_two_purposes():
    parts = split([Sample(index, dict) for index in range(100)], None)
    assert sorted(sample.index for sample in parts) == list(range(100))
    assert (len(parts.fit), len(parts.tune), len(parts.validation)) == (50, 25, 25)


def labels_in(text, tmp_path):
    (path := tmp_path / "labels.csv").write_text(text, "utf-8", newline="")
    samples = Dataset(X[:3], path).read(ONE, None, dict, 8, 0).samples
    return [int(sample.labels[0]) for sample in sorted(samples, key=lambda sample: sample.index)]


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1",
        "digit\r\n2\r\n0\r\n1\r\n\r\n",
        "\ufeffMy labels;\nid;Label\n7;2\n8;0\n;\n9;1.0\n",
        'a.jpg, 2\n"b,c.jpg", 0\nd.jpg, 1',
        "My labels\n\nlabel\n2\n0\n1\n",
        ",0\n0,2\n1,0\n2,1\n",  # pandas, with its index
        ",digit\n5,2\n3,0\n4,1\n",
        ",label\n0,2\n1,0\n2,1\n",
        ",Unnamed: 0,digit\n0,0,2\n1,1,0\n2,2,1\n",
    ],
)
def test_labels_as_spreadsheets_save_them(tmp_path, text):
    assert labels_in(text, tmp_path) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label\n2\ncat\n1", "line 3"),
        (",digit\n0,\n1,\n2,", "0 columns of numbers"),
        ("file,label\na,2\nb,1,0\nc,1", "line 3"),
        ("1\n2", "2 labels for 3"),
        ("1\n2\ninf", "whole"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        labels_in(text, tmp_path)
