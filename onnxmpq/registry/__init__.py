"""Released models: immutable versions, in a folder or in MLflow."""

from onnxmpq.registry.releases import Registry, Release
from onnxmpq.registry.store import checked_name, default_name, find, open_registry, release

__all__ = ["Registry", "Release", "checked_name", "default_name", "find", "open_registry", "release"]
