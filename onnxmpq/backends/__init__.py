"""What differs between runtimes: the graph that suits one, and what that graph costs there."""

from onnxmpq.backends.base import Backend
from onnxmpq.backends.modelled import Modelled
from onnxmpq.backends.onnxruntime import OnnxRuntime
from onnxmpq.backends.openvino import OpenVino
from onnxmpq.backends.tabled import Tabled
from onnxmpq.errors import InputError
from onnxmpq.hardware.target import Target

RUNTIMES: dict[str, type[Backend]] = {"onnxruntime": OnnxRuntime, "openvino": OpenVino}
ESTIMATES: dict[str, type[Backend]] = {"model": Modelled, "table": Tabled}


def backend_for(target: Target) -> Backend:
    """`graph.runtime` picks how the graph is written, and `costs` picks all else."""

    def named(key: str, name: str, table: dict[str, type[Backend]]) -> type[Backend]:
        if name not in table:
            raise InputError(f"The target {target.name} has {key} = {name!r}. Name one of {', '.join(table)}.")
        return table[name]

    costs, runtime = target.costs, named("graph.runtime", target.graph.runtime, RUNTIMES | {"other": Backend})
    backend = named("costs.engine", costs.engine, RUNTIMES) if costs.source == "measured" else ESTIMATES[costs.source]
    return backend(target, runtime.dialect)
