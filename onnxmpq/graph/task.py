"""Tell from a graph's structure what its outputs mean."""

from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, op
from onnxmpq.metrics.tasks import TASKS
from onnxmpq.task_names import Task

_RESHAPES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "GlobalAveragePool", "ai.onnx.ml.ZipMap"}
_POOLS = {"Div", "LpNormalization", "ReduceMean", "ReduceSum", "Gather", "LayerNormalization"}


def origin(model: Model, tensor: str) -> str:
    """The tensor that `tensor` is a reshaped or pooled form of."""
    while op(node := model.producer.get(tensor)) in _RESHAPES and node:
        tensor = node.input[0]
    return tensor


def infer_task(model: Model, layers: list[Layer], output: str, shape: tuple[int, ...]) -> Task:
    """The task that a float output of this shape serves; "tensor" unless the graph makes another plain."""
    source = origin(model, output)
    maker = op(model.producer.get(source))
    tables = [layer.rows for layer in layers if layer.looks_up and layer.rows > layer.array.shape[1]]
    clues = {
        "rows": len(shape) == 2 and shape[-1] >= 2,
        "tokens": len(shape) == 3 and shape[-1] in tables,
        "pooled": "embed" in output.lower() or (maker in _POOLS and shape[-1:] >= (64,)),
        "scores": maker in ("Softmax", "LogSoftmax") or any(layer.output == source for layer in layers),
    }
    return next(name for name, rule in TASKS.items() if all(clues[clue] for clue in rule.clues))
