"""The options that several commands share."""

import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import click

from onnxmpq.cli.config import read_config
from onnxmpq.resources import bundled
from onnxmpq.task_names import Task

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path, readable=False)  # the API says what is wrong with a path


def _widths(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\s*\d+([\s,]+\d+)*[\s,]*", text):
        raise click.BadParameter("give widths with commas between them, such as 2,4,8.")
    return None if text is None else [int(word) for word in re.findall(r"\d+", text)]


def _shapes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=\s*(\d+(?:\s*[xX×,]\s*\d+)*)\s*", text)):
            raise click.BadParameter(f"write it like input=1x3x224x224, not {text!r}.")
        shapes[match[1]] = [int(size) for size in re.findall(r"\d+", match[2])]
    return shapes


def points(text: str | float) -> float:
    return float(str(text).strip().removesuffix("%"))


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def complete_target(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    return sorted(file.stem for file in bundled("hw_targets").glob("*.toml") if file.stem.startswith(start))


model = click.argument("model", type=PATH)


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


data = _together(
    click.option(
        "--data",
        type=PATH,
        required=True,
        help="Unlabelled inputs: an .npz or .npy, a text file, or a folder of feeds, photos or texts.",
    ),
    click.option(
        "--preprocess",
        metavar="PRESET|FILE",
        help="For photos: imagenet, inception, caffe, clip, yolo, unit, raw, "
        "or a preprocessor_config.json. Default: the one beside the model.",
    ),
    click.option("--tokenizer", type=PATH, help="For text: a tokenizer.json. Default: the one beside the model."),
)
out = click.option("--out", type=PATH, default="onnxmpq-out", show_default=True, help="The folder for the results.")
val_data = click.option("--val-data", type=PATH, help="Inputs that judge the result. Default: a quarter of --data.")
labels = click.option("--labels", type=PATH, help="Classes (.npy or CSV) for --val-data, or else for --data.")
task = click.option(
    "--task",
    type=choice(*get_args(Task)),
    help="How outputs are compared. Default: inferred from the graph.",
)
target = click.option(
    "--target",
    default="cpu",
    show_default=True,
    metavar="NAME|FILE",
    shell_complete=complete_target,
    help="The device to ship to.",
)
shape = click.option(
    "--shape", multiple=True, callback=_shapes, metavar="NAME=1x3x224x224", help="An input's deployed shape."
)
provider = click.option("--provider", metavar="NAME", help="The execution provider that a measured target is timed on.")
threads = click.option("--threads", type=click.IntRange(1), help="The threads that a measured target is timed on.")
bits = click.option("--bits", callback=_widths, metavar="2,4,8", help="Use only these fixed weight widths.")
delta = click.option(
    "--delta", type=float, default=0.15, show_default=True, help="The loss of accuracy, as a share, at which I′ is 0."
)
seed = click.option("--seed", type=click.IntRange(0), default=0, help="Decides how the samples are divided.")
samples = click.option("--samples", type=int, help="Use at most this many samples.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print all the findings as JSON.")
cluster = click.option("--cluster", metavar="ADDRESS", help="Spread the work over this Dask scheduler's workers.")
cache = _together(
    click.option(
        "--cache",
        type=PATH,
        help="Where finished stages are kept. Default: $ONNXMPQ_CACHE, or the user's cache folder.",
    ),
    click.option(
        "--cache-size", metavar="10GB", help="The most that it may hold. Default: $ONNXMPQ_CACHE_SIZE, or 10GB."
    ),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
)
config = click.option(
    "--config",
    type=PATH,
    is_eager=True,
    expose_value=False,
    callback=read_config,
    help="A TOML file of options. The command line wins.",
)


def with_cache(given: dict[str, Any]) -> dict[str, Any]:
    """The API has one argument for --cache and --no-cache."""
    cache = False if given.pop("no_cache") else given["cache"] or True
    return given | {"cache": cache}
