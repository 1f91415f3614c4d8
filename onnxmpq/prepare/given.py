"""The model and the data that a command works on, checked and ready."""

import hashlib
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import EncodeError

from onnxmpq.cache import Cache
from onnxmpq.data.dataset import Data, Dataset, Reading
from onnxmpq.data.feeds import Input
from onnxmpq.data.samples import MIN_SAMPLES, Sample, Split
from onnxmpq.data.survey import DataSummary, divide
from onnxmpq.errors import InputError
from onnxmpq.formats import Feed
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.load import Source, load
from onnxmpq.graph.model import Model, Seen
from onnxmpq.graph.package import Package, Shapes
from onnxmpq.hashing import files_sha256
from onnxmpq.metrics import Metric, Quality, Tally, Task, UserMetric
from onnxmpq.ops import find_layers
from onnxmpq.parallel import pmap
from onnxmpq.prepare.faithful import faithfully_normalised
from onnxmpq.prepare.limits import check_limits
from onnxmpq.prepare.reference import Case, Reference
from onnxmpq.prepare.task import task_metric, task_notes
from onnxmpq.prepare.truth import check_above_chance, with_truth
from onnxmpq.runtime.session import Session, trace

ModelLike = str | os.PathLike[str] | onnx.ModelProto

DEFAULT_SAMPLES = 1024
REFERENCE_BYTES = 400_000_000  # of float outputs kept for tuning, and again for validation
MIN_TUNING = 8
MAX_NAMED = 8  # in one note


class _Size(NamedTuple):
    values: int
    empty_inputs: int


@dataclass(frozen=True, eq=False)
class ModelAndData:
    package: Package
    reference: Reference
    model: Model  # normalised
    layers: list[Layer]
    samples: Split
    summary: DataSummary
    example: Feed  # a sample of middling size
    seen: dict[str, Seen]  # in the run on `example`
    run_seconds: float  # of the float model on `example`
    metric: Metric
    own_metric: UserMetric | None
    tuning: list[Case]
    validation: list[Case]
    source_sha256: str
    data_sha256: str
    cache: Cache  # for stages that follow from this model and these samples
    notes: list[str]  # for the user, on how the model and the data were understood

    def weighing_noise(self, weight: float) -> "ModelAndData":
        """With the noise in class scores counting for this much in the prices."""
        return replace(self, metric=replace(self.metric, noise_weight=weight), cache=self.cache.under(weight))

    def simulated_quality(self, session: Session, settings: Feed, samples: int | None = None) -> Quality:
        """Of a simulated model, which takes `settings` beside each sample."""

        def compare(case: Case) -> Tally:
            return self.metric.compare(case.expected.load(), session.run(case.sample.load() | settings))

        return self.metric.total(pmap(compare, self.tuning[:samples]))


def open_model(model: ModelLike, scratch: Path, shapes: Shapes | None = None) -> Package:
    if isinstance(model, onnx.ModelProto):
        path = Path(tempfile.mkdtemp(dir=scratch)) / "source.onnx"
        try:
            onnx.save(model, path)
        except (ValueError, EncodeError) as error:
            raise InputError("The model is over 2 GB. Save it with external data, and give its path.") from error
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
    else:
        raise InputError(f"A model cannot be a {type(model).__name__}. Give a path or an onnx.ModelProto.")
    source = load(path)
    check_limits(source, scratch)
    return Package.of(source, shapes)


def _read_samples(reference: Reference, dataset: Dataset, limit: int | None, seed: int) -> Reading:
    if limit is not None and limit < MIN_SAMPLES:
        raise InputError(f"--samples {limit} is too few. Allow at least {MIN_SAMPLES}.")
    if not (inputs := [Input.of(value) for value in reference.source.model.declared_inputs]):
        raise InputError("The model has no inputs, so there is nothing to calibrate. Export it with its inputs.")
    samples, notes = dataset.read(inputs, reference.source.path, reference.run, limit or DEFAULT_SAMPLES, seed)
    return Reading(reference.with_draws(samples), notes)


def prepare(
    package: Package,
    dataset: Dataset,
    *,
    val_data: Data | None = None,
    task: Task | None = None,
    own_metric: UserMetric | None = None,
    samples: int | None = None,
    seed: int = 0,
    noise_weight: float = 0.0,
    hold_out: bool = True,
    cache: Cache | None = None,
) -> ModelAndData:
    """Without `hold_out`, all the samples are for tuning."""
    source = package.source
    reference, notes = Reference(source), _interface_notes(source)

    def read(dataset: Dataset) -> list[Sample]:
        reading = _read_samples(reference, dataset, samples, seed)
        notes.extend(reading.notes)
        return reading.samples

    calibration = read(dataset if val_data is None else replace(dataset, labels=None))
    held_out = None if val_data is None else read(replace(dataset, data=val_data))
    parts, summary, remarks = divide(calibration, held_out, [x.name for x in source.model.declared_inputs], hold_out)
    notes += remarks
    sizes, data_sha256 = _survey(list(parts))
    middling = _middling(parts.calibration, sizes)
    example = middling.load()
    source_sha256 = files_sha256(source.parts.values())
    cache = (cache or Cache(None)).under(source_sha256, data_sha256, len(parts.tune), len(parts.validation))

    outputs, run_seconds = cache.stage("example", lambda: _timed_run(reference, example))
    room = max(REFERENCE_BYTES // max(sum(y.nbytes for y in outputs.values()), 1), MIN_TUNING)
    parts = parts.tuning_on(room) if hold_out else parts
    kept = [*parts.tune[:room], *parts.validation[:room]]
    found = dict(zip(kept, cache.stage("references", lambda: reference.outputs(kept)), strict=True))
    reference.make_room()
    fullest = min(parts.tune[:room], key=lambda sample: _count_empty(found[sample]))
    if _count_empty(found[fullest]) < _count_empty(outputs):  # as when a detector finds nothing in the first choice
        middling, example, outputs = fullest, fullest.load(), found[fullest]

    checked = [reference.case(middling, outputs), reference.case(kept[0], found[kept[0]])]
    normal, fallbacks = faithfully_normalised(source, checked, cache)
    notes += fallbacks
    layers = find_layers(normal)
    seen, has_labels = cache.stage("shapes", lambda: trace(steadied(normal), example)), dataset.labels is not None
    labels = [x.labels for x in parts.validation or parts.tune if has_labels and x.labels is not None]
    references = {sample: found[sample] for sample in parts.tune[:room]}
    metric = task_metric(task, normal, layers, seen, source.path, references, labels, noise_weight)
    tuning, validation = (
        with_truth([reference.case(x, found.get(x)) for x in part], metric, has_labels)
        for part in (parts.tune, parts.validation)
    )
    if has_labels and metric.measure:
        check_above_chance(validation if val_data is not None else [*validation, *tuning], metric.measure)
    notes += task_notes(metric)
    return ModelAndData(
        package=package,
        reference=reference,
        model=normal,
        layers=layers,
        samples=parts,
        summary=summary,
        example=example,
        seen=seen,
        run_seconds=run_seconds,
        metric=metric,
        own_metric=own_metric,
        tuning=tuning,
        validation=validation,
        source_sha256=source_sha256,
        data_sha256=data_sha256,
        cache=cache.under(metric.task, metric.guard, noise_weight),
        notes=notes,
    )


def _interface_notes(source: Source) -> list[str]:
    def listed(names: Sequence[str]) -> str:
        more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        return ", ".join(map(repr, names[:MAX_NAMED])) + more

    notes = []
    if source.frozen:
        notes.append(f"The model lists its weights as inputs. These are now constants: {listed(source.frozen)}.")
    if optional := source.model.optional_inputs:
        notes.append(f"These inputs can be overridden, but only their defaults were calibrated: {listed(optional)}.")
    return notes


def _middling(samples: Sequence[Sample], sizes: Mapping[Sample, _Size]) -> Sample:
    """Of those with the fewest empty inputs, which would leave layers with nothing to do."""
    fewest = min(sizes[sample].empty_inputs for sample in samples)
    full = sorted((sample for sample in samples if sizes[sample].empty_inputs == fewest), key=sizes.__getitem__)
    return full[len(full) // 2]


def _count_empty(feed: Feed) -> int:
    return sum(not array.size for array in feed.values())


def _survey(samples: Sequence[Sample]) -> tuple[dict[Sample, _Size], str]:
    """Reads, and so checks, every sample. Returns each one's size, and the hash of them all."""

    def read(sample: Sample) -> tuple[_Size, bytes]:
        feed, digest = sample.load(), hashlib.sha256()
        for array in *feed.values(), *([] if sample.labels is None else [sample.labels]):
            digest.update(repr((sample.index, array.shape, array.tolist() if array.dtype.hasobject else "")).encode())
            digest.update(b"" if array.dtype.hasobject else array.tobytes())
        return _Size(sum(array.size for array in feed.values()), _count_empty(feed)), digest.digest()

    sizes, digests = zip(*pmap(read, samples, "Reading the data"), strict=True)
    return dict(zip(samples, sizes, strict=True)), hashlib.sha256(b"".join(digests)).hexdigest()


def _timed_run(reference: Reference, feed: Feed) -> tuple[Feed, float]:
    session, start = reference.session(), time.perf_counter()
    return session.run(feed), time.perf_counter() - start
