"""Look at a model without releasing one: its layers, what they tolerate, and what they cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from onnxmpq.api.arguments import prepared, scratch_folder
from onnxmpq.commands import diagnose as diagnosis
from onnxmpq.commands import inspect as inspection
from onnxmpq.commands.compare import compare as run_compare
from onnxmpq.commands.sweep import sweep as run_sweep
from onnxmpq.data.dataset import Data
from onnxmpq.errors import InputError
from onnxmpq.goals import Goals
from onnxmpq.hardware.target import load_target
from onnxmpq.names import named_after
from onnxmpq.options import WIDTHS, CompareOptions, DiagnoseOptions, PathLike, SweepOptions, TargetOptions, read
from onnxmpq.prepare.given import ModelLike, open_model
from onnxmpq.problem.allowed import Restrictions
from onnxmpq.problem.request import Request
from onnxmpq.report import folder
from onnxmpq.report.document import Document
from onnxmpq.runtime.cluster import on_cluster

DIAGNOSIS_SAMPLES, COMPARED_SAMPLES = 64, 256


def inspect(model: ModelLike, **options: Unpack[TargetOptions]) -> Document:
    """The layers, and what each costs in each format of the target. Needs no data."""
    asked = read(TargetOptions, options)
    target = load_target(asked.target, asked.provider, asked.threads)
    with scratch_folder() as scratch:
        return Document("inspection", inspection.inspect(open_model(model, scratch, asked.shape), target))


def diagnose(model: ModelLike, data: Data, **options: Unpack[DiagnoseOptions]) -> Document:
    """The error that each layer's weights cost alone at each width, and its input alone at 8 bits."""
    asked = read(DiagnoseOptions, options, samples=DIAGNOSIS_SAMPLES, bits=WIDTHS)
    if max(asked.bits) > 8:
        raise InputError("A diagnosis is of widths from 2 to 8. Leave the others out of --bits.")
    with scratch_folder(asked.out) as scratch, on_cluster(asked.cluster):
        given = prepared(open_model(model, scratch), data, asked)
        found = diagnosis.diagnose(given, asked.method, asked.metric, asked.bits)
        return _saved(Document("diagnosis", found), asked.out)


def sweep(model: ModelLike, data: Data, **options: Unpack[SweepOptions]) -> Document:
    """Every uniform width beside the mixed Pareto front, with QuIDE's index and the knee."""
    asked = read(SweepOptions, options)
    targets, goals = (
        [load_target(asked.target, asked.provider, asked.threads)],
        Goals(minimize="error", rewards_size=True),
    )
    restrictions = Restrictions(both_storages=True)
    request = Request(targets, goals, restrictions, asked.effort, task_given=True, delta=asked.delta, seed=asked.seed)
    with scratch_folder(asked.out) as scratch, on_cluster(asked.cluster):
        given = prepared(open_model(model, scratch, asked.shape), data, asked)
        return _saved(Document("sweep", run_sweep(given, request, scratch)), asked.out)


def compare(model: ModelLike, other: ModelLike, data: Data, **options: Unpack[CompareOptions]) -> Document:
    """Judge `other`, a quantized form of `model` from any tool, and name the layers where its error enters."""
    asked = read(CompareOptions, options, samples=COMPARED_SAMPLES)
    with scratch_folder() as scratch:
        source, rival = open_model(model, scratch), open_model(other, scratch).source
        return Document("difference", run_compare(prepared(source, data, asked), rival))


def profile(models: Sequence[ModelLike], out: PathLike, **options: Unpack[TargetOptions]) -> Path:
    """Time `models` on this machine, and write a target file that predicts other models' latency on it."""
    asked = read(TargetOptions, options)
    path, base = Path(out), load_target(asked.target, asked.provider, asked.threads)
    if path.suffix != ".toml" or path.is_dir() or not models:
        raise InputError(
            "Profiling takes one or more models, and writes a target file. Give --out a name that ends in .toml."
        )
    if path.exists() and not ((costs := load_target(path).costs).source == "table" and costs.timings):
        raise InputError(f"{path} is not from an earlier profile, and would be replaced. Choose another --out.")
    with scratch_folder(path.parent) as scratch:
        name = named_after(path)
        profiled = inspection.profile((open_model(model, scratch).source for model in models), base, asked.shape, name)
    folder.write(path.parent, {path.name: profiled.to_toml().encode()})
    return path


def _saved(found: Document, out: PathLike | None) -> Document:
    if out is not None:
        folder.write(Path(out), found.files())
    return found
