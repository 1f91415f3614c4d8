"""The main job, from its options to the files in place."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

import onnx

from onnxmpq import names
from onnxmpq.api.arguments import prepared, scratch_folder
from onnxmpq.api.request import request_for
from onnxmpq.data.dataset import Data
from onnxmpq.errors import InputError, first_line
from onnxmpq.hardware.target import TargetLike
from onnxmpq.metrics import UserMetric
from onnxmpq.options import PathLike, QuantizeOptions, read
from onnxmpq.pipeline.run import Outcome, Run
from onnxmpq.prepare.given import ModelLike, open_model
from onnxmpq.registry import Release, checked_name, default_name, open_registry, release
from onnxmpq.report import folder, pages, verdict
from onnxmpq.report.document import Document
from onnxmpq.report.records import Report, document, to_json
from onnxmpq.report.text import comparison
from onnxmpq.resources import bundled
from onnxmpq.runtime.cluster import on_cluster
from onnxmpq.scratch import Folder

COMPARED = ("target", "status", "task", "latency_source", "float", "quantized")

log = logging.getLogger(__name__)


class Options(QuantizeOptions, total=False):
    """Those of `onnxmpq quantize`, which `--help` describes, and `metric`."""

    metric: UserMetric | None


@dataclass(frozen=True)
class Result:
    """What a run made for one target. Without `out`, its files last as long as this object does."""

    report: Report
    path: Path  # of model.onnx; of closest.onnx if the run missed
    release: Release | None = None  # in the registry, if one was given and the run met its goals
    release_error: str | None = None  # why the registry did not take it after all
    _keep: object = field(default=None, repr=False)

    @property
    def met(self) -> bool:
        return self.report.status == "met"

    @property
    def model(self) -> onnx.ModelProto:
        """The verified model. After a miss there is none, and this raises `InputError`."""
        if not self.met:
            raise InputError(verdict.miss(self.report))
        return onnx.load(self.path)

    def __str__(self) -> str:
        return verdict.summary(self.report)

    def _repr_html_(self) -> str:
        return pages.framed(pages.render("report", self.report))


def quantize(model: ModelLike, data: Data, *, target: TargetLike = "cpu", **options: Unpack[Options]) -> Result:
    """Measure, search, recover, rewrite and verify.

    `model` is a path or a `ModelProto`. `data` is a path, an array, a dict of arrays, or an iterable of feeds or texts.
    The options are those of `onnxmpq quantize`, as in `max_size="15%"`. Bad input raises `InputError`; a missed budget
    or goal gives a result whose `met` is false.
    """
    if not isinstance(target, str | os.PathLike):
        raise InputError("quantize takes one target. For several, call quantize_many(model, data, targets).")
    return quantize_many(model, data, [target], **options)[0]


def quantize_many(
    model: ModelLike, data: Data, targets: Sequence[TargetLike], **options: Unpack[Options]
) -> list[Result]:
    """`quantize` for each target, in a folder each. They share the calibration, the rounding and the prices."""
    if not isinstance(metric := options.pop("metric", None), UserMetric | None):
        raise InputError("metric is not a UserMetric. Give onnxmpq.UserMetric(name, function).")
    asked = read(QuantizeOptions, options)
    request, out, several = request_for(model, data, targets, asked, metric is not None), asked.out, len(targets) > 1
    if recipe := request.replay and request.replay.recipe:
        asked.task, asked.samples, asked.seed = asked.task or recipe.task, request.samples, request.seed
    keep = None if out is not None else Folder()
    root = keep.path if keep else Path(out or ".")
    folders = [root / target.name if several else root for target in request.targets]
    registry = open_registry(asked.registry, writing=True) if asked.registry else None
    name = checked_name(asked.name or default_name(model)) if registry else ""
    release_names = [f"{name}-{target.name}" if several else name for target in request.targets]

    with scratch_folder(out) as scratch, on_cluster(asked.cluster):
        package, results = open_model(model, scratch, asked.shape), []
        for path, name in zip(folders, release_names, strict=True):
            folder.check_folder(path, package.files)
            if registry:
                registry.check_writable(name)
        run = Run(prepared(package, data, asked, metric), request, scratch)
        for index, (target, path, name) in enumerate(zip(request.targets, folders, release_names, strict=True)):
            outcome = run.outcome(index)
            texts = _texts(outcome, paged=out is not None or bool(registry))
            result = Result(outcome.report, folder.write_result(path, _model_files(outcome) | texts), _keep=keep)
            if registry and result.met:
                fused = not target.needs_unfused_reference
                result = _released(
                    result, partial(release, registry, name, outcome.model, package.source, texts, fused)
                )
            results.append(result)
    if several and out is not None:
        found = compared(results)
        table = pages.drawn("comparison.md", lambda: comparison(found, markdown=True) + "\n")
        folder.write(root, found.files() | {"comparison.md": table})
    return results


def demo(out: PathLike | None = None) -> Result:
    """The main job on the bundled digit classifier, to 12% of its size."""
    files = bundled("models") / "demo"
    given = files / "model.onnx", files / "digits.npz"
    return quantize(*given, labels=files / "labels.npy", max_size="12%", out=out, cache=False)


def compared(results: Sequence[Result]) -> Document:
    """The contents of comparison.json."""
    rows = [{key: value for key, value in x.report.to_dict().items() if key in COMPARED} for x in results]
    return Document("comparison", document({"targets": rows}))


def _model_files(outcome: Outcome) -> dict[str, Path]:
    """Any external data keeps the name that the model knows it by."""
    name = names.MODEL if outcome.report.status == "met" else names.CLOSEST
    return {name if file == outcome.model else file.name: file for file in outcome.model.parent.iterdir()}


def _texts(outcome: Outcome, paged: bool) -> dict[str, bytes]:
    """Drawing the page takes a second or two, which is not spent on a folder that nobody asked for."""
    report = outcome.report
    views: dict[str, Callable[[Report], str]] = {} if report.status == "met" else {names.TICKET: verdict.ticket}
    views |= {names.PAGE: partial(pages.render, "report"), names.SUMMARY: verdict.markdown} if paged else {}
    texts = {name: text for name, view in views.items() if (text := pages.drawn(name, partial(view, report)))}
    return texts | {names.REPORT: to_json(report.to_dict()).encode(), names.ALLOCATION: outcome.allocation.encode()}


def _released(result: Result, add: Callable[[], Release]) -> Result:
    """A registry's client may raise anything, and the finished model must still reach the caller."""
    try:
        return replace(result, release=add())
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else first_line(error)
        log.warning("The result for %s was not released: %s", result.report.target, cause)
        return replace(result, release_error=cause)
