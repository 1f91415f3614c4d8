"""Look at a model without releasing one: its layers, what they tolerate, and what they cost."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from onnxmpq.api.arguments import WIDTHS, PathLike, check_choices, checked_widths, open_cache, scratch_folder
from onnxmpq.commands import diagnose as diagnosis
from onnxmpq.commands import inspect as inspection
from onnxmpq.commands.compare import compare as run_compare
from onnxmpq.commands.diagnose import DiagnosisMethod, DiagnosisMetric
from onnxmpq.commands.sweep import sweep as run_sweep
from onnxmpq.data.dataset import Data, Dataset
from onnxmpq.data.labels import Labels
from onnxmpq.errors import InputError
from onnxmpq.goals import Goals
from onnxmpq.graph.package import Shapes
from onnxmpq.hardware.schema import Tabled
from onnxmpq.hardware.target import TargetLike, load_target
from onnxmpq.metrics import Task
from onnxmpq.names import named_after
from onnxmpq.prepare.given import ModelLike, open_model, prepare
from onnxmpq.problem.allowed import Restrictions
from onnxmpq.problem.request import Request
from onnxmpq.report import folder
from onnxmpq.report.document import Document
from onnxmpq.runtime.cluster import on_cluster
from onnxmpq.search.index import DEFAULT_DELTA

SweepEffort = Literal["fast", "default"]
DIAGNOSIS_SAMPLES, COMPARED_SAMPLES = 64, 256


def inspect(
    model: ModelLike,
    *,
    target: TargetLike = "cpu",
    shape: Shapes | None = None,
    provider: str | None = None,
    threads: int | None = None,
) -> Document:
    """The layers, and what each costs in each format of the target. Needs no data."""
    with scratch_folder() as scratch:
        found = inspection.inspect(open_model(model, scratch, shape), load_target(target, provider, threads))
    return Document("inspection", found)


def diagnose(
    model: ModelLike,
    data: Data,
    *,
    out: PathLike | None = None,
    preprocess: PathLike | None = None,
    tokenizer: PathLike | None = None,
    task: Task | None = None,
    method: DiagnosisMethod = "gradient",
    metric: DiagnosisMetric | None = None,
    bits: Collection[int] | None = None,
    samples: int | None = None,
    seed: int = 0,
    cluster: str | None = None,
) -> Document:
    """The error that each layer's weights cost alone at each width, and its input alone at 8 bits."""
    check_choices(task=(task, Task), method=(method, DiagnosisMethod), metric=(metric, DiagnosisMetric))
    widths = checked_widths(bits) or WIDTHS
    if max(widths) > 8:
        raise InputError("A diagnosis is of widths from 2 to 8. Leave the others out of --bits.")
    with scratch_folder(out) as scratch, on_cluster(cluster):
        limit = DIAGNOSIS_SAMPLES if samples is None else samples
        dataset = Dataset(data, None, preprocess, tokenizer)
        given = prepare(open_model(model, scratch), dataset, task=task, samples=limit, seed=seed, hold_out=False)
        return _saved(Document("diagnosis", diagnosis.diagnose(given, method, metric, widths)), out)


def sweep(
    model: ModelLike,
    data: Data,
    *,
    out: PathLike | None = None,
    val_data: Data | None = None,
    labels: Labels | None = None,
    preprocess: PathLike | None = None,
    tokenizer: PathLike | None = None,
    task: Task | None = None,
    target: TargetLike = "cpu",
    effort: SweepEffort = "default",
    delta: float = DEFAULT_DELTA,
    shape: Shapes | None = None,
    provider: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    samples: int | None = None,
    cluster: str | None = None,
    cache: bool | PathLike = True,
    cache_size: str | int | None = None,
) -> Document:
    """Every uniform width beside the mixed Pareto front, with QuIDE's index and the knee."""
    check_choices(task=(task, Task), effort=(effort, SweepEffort))
    targets, goals = [load_target(target, provider, threads)], Goals(minimize="error", rewards_size=True)
    request = Request(targets, goals, Restrictions(both_storages=True), effort, task_given=True, delta=delta, seed=seed)
    with scratch_folder(out) as scratch, on_cluster(cluster):
        given = prepare(
            open_model(model, scratch, shape),
            Dataset(data, labels, preprocess, tokenizer),
            val_data=val_data,
            task=task,
            samples=samples,
            seed=seed,
            cache=open_cache(cache, cache_size),
        )
        return _saved(Document("sweep", run_sweep(given, request, scratch)), out)


def compare(
    model: ModelLike,
    other: ModelLike,
    data: Data,
    *,
    labels: Labels | None = None,
    preprocess: PathLike | None = None,
    tokenizer: PathLike | None = None,
    task: Task | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Document:
    """Judge `other`, a quantized form of `model` from any tool, and name the layers where its error enters."""
    check_choices(task=(task, Task))
    with scratch_folder() as scratch:
        source, rival = open_model(model, scratch), open_model(other, scratch).source
        dataset, limit = Dataset(data, labels, preprocess, tokenizer), COMPARED_SAMPLES if samples is None else samples
        given = prepare(source, dataset, task=task, samples=limit, seed=seed, hold_out=False)
        return Document("difference", run_compare(given, rival))


def profile(
    models: Sequence[ModelLike],
    out: PathLike,
    *,
    target: TargetLike = "cpu",
    shape: Shapes | None = None,
    provider: str | None = None,
    threads: int | None = None,
) -> Path:
    """Time `models` on this machine, and write a target file that predicts other models' latency on it."""
    path, base = Path(out), load_target(target, provider, threads)
    if path.suffix != ".toml" or path.is_dir() or not models:
        raise InputError(
            "Profiling takes one or more models, and writes a target file. Give --out a name that ends in .toml."
        )
    if path.exists() and not (isinstance(costs := load_target(path).costs, Tabled) and costs.timings):
        raise InputError(f"{path} is not from an earlier profile, and would be replaced. Choose another --out.")
    with scratch_folder(path.parent) as scratch:
        name = named_after(path)
        profiled = inspection.profile((open_model(model, scratch).source for model in models), base, shape or {}, name)
    folder.write(path.parent, {path.name: profiled.to_toml().encode()})
    return path


def _saved(found: Document, out: PathLike | None) -> Document:
    if out is not None:
        folder.write(Path(out), found.files())
    return found
