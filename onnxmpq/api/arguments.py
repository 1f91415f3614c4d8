"""What the API's functions share: the samples, the cache, and a place to work in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import platformdirs

from onnxmpq import scratch
from onnxmpq.cache import DEFAULT_BYTES, Cache
from onnxmpq.data.dataset import Data, Dataset
from onnxmpq.errors import InputError
from onnxmpq.goals import Budget
from onnxmpq.graph.package import Package
from onnxmpq.metrics import UserMetric
from onnxmpq.options import PathLike
from onnxmpq.prepare.given import ModelAndData, prepare
from onnxmpq.prepare.reach import check_reached
from onnxmpq.report import folder


@contextmanager
def scratch_folder(out: PathLike | None = None) -> Iterator[Path]:
    if out is not None:
        folder.check_folder(Path(out))
    with scratch.Folder() as path:
        yield path


def prepared(
    package: Package, data: Data, asked: SimpleNamespace, own_metric: UserMetric | None = None
) -> ModelAndData:
    """Only a command that has --val-data holds samples out, and only one that has --cache keeps anything."""
    values = vars(asked)
    given = prepare(
        package,
        Dataset(data, values.get("labels"), asked.preprocess, asked.tokenizer),
        val_data=values.get("val_data"),
        task=asked.task,
        own_metric=own_metric,
        samples=asked.samples,
        seed=asked.seed,
        hold_out="val_data" in values,
        cache=_open_cache(values.get("cache", False), values.get("cache_size")),
    )
    check_reached(package.source.model, given.summary, package.scenario.shapes)
    return given


def _open_cache(cache: bool | PathLike | None, size: str | int | None) -> Cache:
    if cache is False:
        return Cache(None)
    usual = os.environ.get("ONNXMPQ_CACHE") or platformdirs.user_cache_path("onnxmpq")
    limit = Budget.parse(size or os.environ.get("ONNXMPQ_CACHE_SIZE") or DEFAULT_BYTES, "bytes", "--cache-size")
    if limit.relative:
        raise InputError("--cache-size cannot be a percentage. Give an amount, such as 10GB.")
    return Cache(Path(usual if cache is True or cache is None else cache), limit.amount)
