"""The versions of the code that decides a result."""

from importlib import import_module
from importlib.metadata import version


def versions() -> dict[str, str]:
    """Libraries are asked themselves, since onnxruntime is installed under many names, such as onnxruntime-gpu."""
    return {"onnxmpq": version("onnxmpq")} | {x: import_module(x).__version__ for x in ("onnx", "onnxruntime", "numpy")}
