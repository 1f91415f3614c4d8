"""Mixed-precision quantization of ONNX models, to a budget, verified on the file that ships."""

import gc
import os
from typing import TYPE_CHECKING, Any

from onnxmpq.errors import InputError

# onnxruntime reads this once, as it starts. Users' models are nobody else's business.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from onnxmpq.api import *  # noqa: F403

__all__ = [
    "Document",
    "InputError",
    "Options",
    "Release",
    "Report",
    "Result",
    "UserMetric",
    "audit",
    "compare",
    "demo",
    "diagnose",
    "get_release",
    "inspect",
    "list_releases",
    "list_targets",
    "profile",
    "quantize",
    "quantize_many",
    "retire_release",
    "show_release",
    "show_target",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """Import the numerical libraries on first use, so that `--help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'onnxmpq' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # the collector would take a fifth of the imports' time
    try:
        from onnxmpq import api
    finally:
        if collecting:
            gc.enable()
    return getattr(api, name)
