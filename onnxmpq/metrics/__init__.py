"""How far a model's outputs are from the float model's, and the curvature of that distance."""

from onnxmpq.metrics.metric import ERROR_NAMES, Metric, Task, fit_metric
from onnxmpq.metrics.outputs import Output
from onnxmpq.metrics.own import UserMetric
from onnxmpq.metrics.quality import Quality, Tally

__all__ = ["ERROR_NAMES", "Metric", "Output", "Quality", "Tally", "Task", "UserMetric", "fit_metric"]
