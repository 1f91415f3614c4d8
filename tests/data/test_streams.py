import itertools

import numpy as np
import pytest

from onnxmpq import InputError
from onnxmpq.data import streams
from onnxmpq.data.dataset import Dataset
from onnxmpq.data.feeds import Input

INPUTS = [Input("x", np.dtype(np.float32), (None, 2))]


def read(data, labels=None, seed=0):
    return Dataset(data, labels).read(INPUTS, None, dict, 100, seed)


def counting(count=None):
    """In one buffer, which it writes again and again."""
    buffer = np.zeros((1, 2), np.float32)
    for number in itertools.islice(itertools.count(), count):
        buffer[:] = number
        yield buffer


def numbers(reading):
    assert all(x.load()["x"][0, 0] == x.index and x.name == f"row {x.index}" for x in reading.samples)
    return [x.index for x in reading.samples]


def test_a_long_iterable_is_sampled_throughout_by_the_seed():
    first, again, other = (numbers(read(counting(4000), seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) == 100
    assert np.histogram(first, 4, (0, 4000))[0].min() > 12


def test_of_a_sequence_only_the_chosen_items_are_read():
    class Huge:
        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            asked.append(index)
            return np.full(2, index)

    asked = []
    assert max(numbers(read(Huge()))) > 9e6
    assert len(asked) <= 101


@pytest.mark.parametrize(("limit", "value"), [("MAX_ITEMS", 500), ("MAX_BYTES", 4000)])
def test_an_endless_iterable_is_read_so_far_and_the_notes_say_so(monkeypatch, limit, value):
    monkeypatch.setattr(streams, limit, value)
    reading = read(counting())
    assert 400 < max(numbers(reading)) < 500
    assert "first 500 items" in reading.notes[0]


@pytest.mark.parametrize("container", [iter, list])
def test_labels_stay_with_their_rows(container):
    batches = np.split(np.arange(1200).repeat(2).reshape(-1, 2), np.cumsum([1, 2, 3] * 200)[:-1])
    samples = read(container(batches), np.arange(1200)).samples
    assert all(np.array_equal(x.labels, x.load()["x"][:, 0]) for x in samples)
    assert (len(samples), max(x.index for x in samples) > 500) == (100, True)


@pytest.mark.parametrize("count", [100, 300])
def test_an_endless_iterable_is_read_as_far_as_its_labels_go(count):
    reading = read(counting(), np.arange(count))
    assert [x.labels[0] for x in reading.samples] == numbers(reading)


def test_a_list_with_too_few_labels_is_refused():
    with pytest.raises(InputError, match="299 labels for 300"):
        read([x.copy() for x in counting(300)], np.arange(299))


def test_a_folders_samples_are_named_after_their_files(tmp_path):
    for number in range(4):
        np.save(tmp_path / f"take {number}.npy", np.full((1, 2), number))
    assert all(x.name == f"take {x.load()['x'][0, 0]:g}.npy" for x in read(tmp_path).samples)
