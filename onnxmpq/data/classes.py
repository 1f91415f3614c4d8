"""Turn the names of classes into their indices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnxmpq.data.files import beside, read_settings
from onnxmpq.data.samples import Sample
from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed

CHECKED_SAMPLES = 32


def model_config(model: Path | None) -> dict[str, Any]:
    """The config.json beside the model. The user did not name it, so one that cannot be read is passed over."""
    with suppress(InputError):
        return read_settings(beside(model, "config.json"))
    return {}


def class_indices(model: Path | None) -> dict[str, int]:
    """By lower-case name, from the config's id2label."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        names = model_config(model)["id2label"]
        return {key(form): int(i) for i, name in names.items() for form in (*name.split(","), name)}
    return {}


def key(name: str) -> str:
    return name.strip().lower().replace("_", " ")


def from_subfolders(
    folders: Sequence[str], samples: Sequence[Sample], model: Path | None, run: Callable[[Feed], Feed]
) -> Array | None:
    """The label that each file's folder stands for: by the model's names, as a number, or by its sorted place.

    Folders may mean something else, such as dates. So a reading counts only if the float model bears it out.
    """
    names, batch = sorted(set(folders)), len(folders) // len(samples)
    if len(names) < 2 or "" in names:
        return None
    picks = np.unique(np.linspace(0, len(samples) - 1, CHECKED_SAMPLES).astype(int))
    scores = [next((y for y in run(samples[i].load()).values() if y.dtype.kind == "f"), np.zeros(0)) for i in picks]
    if scores[0].ndim != 2 or len(scores[0]) != batch:
        return None
    classes, known = scores[0].shape[1], class_indices(model)
    readings = [
        {name: known[key(name)] for name in names if key(name) in known},
        {name: int(name) for name in names if name.isdecimal() and int(name) < classes},
        {name: place for place, name in enumerate(names) if len(names) == classes},
    ]
    for reading in (reading for reading in readings if len(reading) == len(names)):
        labels = np.array([reading[name] for name in folders])
        if np.mean(labels[picks * batch] == [y[0].argmax() for y in scores]) >= min(0.2 + 1 / classes, 0.7):
            return labels
    return None
