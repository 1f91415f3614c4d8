import tomllib
from pathlib import Path

import pytest

from onnxmpq.errors import InputError

EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_a_missing_extra_names_a_command_that_needs_no_clone(extra):
    (package,) = EXTRAS[extra]
    assert f'`pip install "{package}"`' in str(InputError.missing_extra("This", extra))
