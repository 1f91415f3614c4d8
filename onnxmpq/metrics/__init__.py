"""How far a model's outputs are from the float model's, and the curvature of that distance."""

from onnxmpq.metrics.fitting import fit_metric
from onnxmpq.metrics.metric import Metric
from onnxmpq.metrics.outputs import Output
from onnxmpq.metrics.own import UserMetric
from onnxmpq.metrics.quality import Quality, Tally
from onnxmpq.metrics.tasks import ERROR_NAMES, MEASURE_NAMES
from onnxmpq.task_names import Task

__all__ = ["ERROR_NAMES", "MEASURE_NAMES", "Metric", "Output", "Quality", "Tally", "Task", "UserMetric", "fit_metric"]
