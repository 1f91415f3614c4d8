import pytest

from onnxmpq.goals import Budget


@pytest.mark.parametrize(
    ("text", "size"), [("6M", 6e6), ("6 MB", 6e6), ("512k", 512e3), ("2Mi", 2**21), ("1GiB", 2**30)]
)
def test_a_size_as_people_type_it(text, size):
    assert Budget.parse(text, "bytes").of(0) == size
