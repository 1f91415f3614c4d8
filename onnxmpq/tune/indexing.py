"""QuIDE's index, for a model and its measured quality."""

from onnxmpq.metrics import Quality
from onnxmpq.metrics.losses import Divergence
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.search.index import Index


def performance_of(quality: Quality) -> float:
    """QuIDE's P: accuracy; without labels, agreement with the float model; without classes, 1 − error."""
    percent = quality.agreement if quality.accuracy is None else quality.accuracy
    return max(1 - quality.error, 0.0) if percent is None else percent / 100


def index_for(given: ModelAndData, delta: float, quality: Quality | None = None) -> Index:
    metric = given.metric
    chance = 1 / given.seen[loss.output].shape[loss.axis or 0] if isinstance(loss := metric.loss, Divergence) else 0.0
    baseline = quality.float_accuracy / 100 if quality and quality.float_accuracy is not None else 1.0
    return Index(given.package.bytes, max(chance, baseline - delta))
