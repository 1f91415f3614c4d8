"""The exception that is the user's to fix, and one that is nobody's fault."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """A model, data set or option cannot be used. The message names the cause and the fix."""

    @classmethod
    def invalid(cls, path: Path, error: "ValidationError") -> Self:
        """For a file that breaks its schema: names each key at fault."""
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'file'}: {fault['msg']}" for fault in error.errors()[:5]]
        return cls(f"{path} needs correcting. {'; '.join(faults)}.")

    @classmethod
    def missing_extra(cls, purpose: str, extra: str) -> Self:
        """Installed from a wheel or a git URL, there is no clone; so the extra's own packages are named too."""
        from importlib.metadata import requires  # slow to import

        listed = (line.partition(";") for line in requires("onnxmpq") or ())
        packages = " ".join(f'"{package.strip()}"' for package, _, marker in listed if extra in marker)
        return cls(
            f"{purpose} needs the {extra} extra. Install it with `pip install {packages}`, "
            f'or in a clone with `pip install ".[{extra}]"`.'
        )


class Declined(Exception):
    """A rule or a step does not apply here. The message says why, and goes into the report."""


def first_line(error: BaseException) -> str:
    """What a library had to say, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
