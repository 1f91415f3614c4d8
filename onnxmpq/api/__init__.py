"""The Python API. It mirrors the commands, and never prints or exits."""

from onnxmpq.api.analysis import compare, diagnose, inspect, profile, sweep
from onnxmpq.api.quantization import Options, Result, demo, quantize, quantize_many
from onnxmpq.api.releases import audit, get_release, list_releases, retire_release, show_release
from onnxmpq.hardware.target import list_targets
from onnxmpq.hardware.target import load_target as show_target
from onnxmpq.metrics import UserMetric
from onnxmpq.registry import Release
from onnxmpq.report.document import Document
from onnxmpq.report.records import Report
