"""Fit a stored or hand-edited allocation to a model."""

from collections.abc import Sequence

from onnxmpq.costs.costs import AllowedFormats
from onnxmpq.errors import InputError
from onnxmpq.formats import FLOAT, Format
from onnxmpq.graph.layers import by_store
from onnxmpq.graph.model import Model
from onnxmpq.graph.opset import CONVERTED
from onnxmpq.graph.steps import Step
from onnxmpq.quant.allocation import AllocationFile


def replayed(file: AllocationFile, model: Model, steps: Sequence[Step], allowed: AllowedFormats) -> AllowedFormats:
    """The offer, narrowed to the allocation's format for each step."""
    layers = [step.layer for step in steps if step.layer]
    names = {layer.name for layer in layers}
    # A node whose weights a caller may override is no layer, though version 0.3.0 took it for one.
    passed_over = {node.name for node in model.nodes} - allowed.keys() if model.optional_inputs else set()
    ops = {name: bits for name, bits in file.integer_ops.items() if name not in passed_over}
    if bits := ops.pop("", None):  # version 0.3.0's one name for all the nodes that opset conversion adds
        ops |= {name: bits for name in allowed.keys() - names if CONVERTED in name and Format(8, bits) in allowed[name]}
    if strangers := [*(file.layers.keys() - names - passed_over), *(ops.keys() - (allowed.keys() - names))]:
        raise InputError(f"The allocation names {min(strangers)!r}, which this model and target lack. Use their own.")
    if missing := names - file.layers.keys():
        raise InputError(f'The allocation gives no format for {min(missing)!r}. Add it, or set it to "float".')
    formats = dict.fromkeys(allowed, FLOAT) | {name: Format(8, bits) for name, bits in ops.items()}
    formats |= {name: Format.parse(text) for name, text in file.layers.items() if name in names}
    for name, format_ in formats.items():
        if format_ not in allowed[name]:
            listed = ", ".join(str(f) for f in allowed[name] if not f.coded)
            raise InputError(f"The allocation gives {name!r} the format {format_}, but it can only take {listed}.")
    for first, *others in by_store(layers).values():
        for other in others:
            if formats[other.name].storage != formats[first.name].storage:
                raise InputError(f"{first.name!r} and {other.name!r} share their weights. Give them the same width.")
    return {name: [format_] for name, format_ in formats.items()}
