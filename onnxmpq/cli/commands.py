"""The commands. Each imports the numerical libraries only when it runs, so that `--help` answers at once."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import onnxmpq
from onnxmpq.cli import options, releases
from onnxmpq.cli.terminal import MISSED, BadInput, Commands, show, worded
from onnxmpq.names import PAGE, REPORT, TICKET
from onnxmpq.options import (
    TARGETS,
    CompareOptions,
    DiagnoseOptions,
    Output,
    QuantizeOptions,
    SweepOptions,
    TargetOptions,
)

if TYPE_CHECKING:
    from onnxmpq.api import Result


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="onnxmpq")
def main() -> None:
    """Quantize an ONNX model to a budget, and verify the file that ships.

    \b
    onnxmpq demo
    onnxmpq quantize model.onnx --data inputs.npz --max-size 15%
    onnxmpq quantize model.onnx --data photos --preprocess imagenet --max-drop 1

    Exit status: 0 if every budget and goal is met, 2 for bad input, 3 for a miss.

    \b
    Shell completion, with bash, zsh or fish:
    eval "$(_ONNXMPQ_COMPLETE=bash_source onnxmpq)"
    """


@main.command()
@options.of(Output)
def demo(out: Path) -> None:
    """Quantize the bundled digit classifier, offline."""
    _show([onnxmpq.demo(out)])


@main.command()
@options.model
@options.data
@options.one("targets", TARGETS)
@options.of(QuantizeOptions)
@options.no_cache
@options.config
def quantize(**given: Any) -> None:
    """Measure, search, recover, rewrite and verify.

    \b
    onnxmpq quantize model.onnx --data inputs.npz
    onnxmpq quantize model.onnx --data inputs.npz --max-size 12% --minimize error
    onnxmpq quantize model.onnx --data inputs.npz --target cpu --target jetson-orin --max-latency 70%
    onnxmpq quantize model.onnx --data texts.txt --tokenizer tokenizer.json --max-error 0.05 --minimize size
    onnxmpq quantize model.onnx --data photos --preprocess imagenet --max-size 10% --effort max --time-budget 30m
    """
    _show(onnxmpq.quantize_many(**options.with_cache(given)))


@main.command()
@options.model
@options.of(TargetOptions)
@options.as_json
@options.config
def inspect(as_json: bool, **given: Any) -> None:
    """List the layers and their costs on a target. Needs no data.

    \b
    onnxmpq inspect model.onnx --target jetson-orin --shape image=8x3x224x224
    """
    show(onnxmpq.inspect(**given), as_json)


@main.command()
@options.model
@options.data
@options.of(DiagnoseOptions)
@options.config
def diagnose(**given: Any) -> None:
    """Show what each layer tolerates, and what makes it hard.

    \b
    onnxmpq diagnose model.onnx --data inputs.npz --bits 4,8
    """
    show(onnxmpq.diagnose(**given))


@main.command()
@options.model
@options.data
@options.of(SweepOptions)
@options.no_cache
@options.config
def sweep(**given: Any) -> None:
    """Compare uniform widths with the mixed Pareto front.

    \b
    onnxmpq sweep model.onnx --data inputs.npz --labels labels.npy
    """
    show(onnxmpq.sweep(**options.with_cache(given)))


@main.command()
@click.argument("model", metavar="FLOAT", type=options.PATH)
@click.argument("other", type=options.PATH)
@options.data
@options.of(CompareOptions)
@options.as_json
@options.config
def compare(as_json: bool, **given: Any) -> None:
    """Judge any quantized file against its source, and name the layers where its error enters.

    \b
    onnxmpq compare model.onnx model_int8.onnx --data inputs.npz
    """
    show(onnxmpq.compare(**given), as_json)


main.add_command(releases.registry)
main.add_command(releases.audit)


@main.group()
def targets() -> None:
    """List, show and make targets.

    \b
    onnxmpq targets show jetson-orin > mine.toml
    onnxmpq targets profile a.onnx b.onnx --out board.toml
    """


@targets.command("list")
def list_() -> None:
    """List the built-in targets."""
    from onnxmpq.report import text

    click.echo(text.targets(onnxmpq.list_targets()))


@targets.command("show")
@click.argument("target", metavar="NAME|FILE", shell_complete=options.complete_target)
def show_(target: str) -> None:
    """Check a target and print its file, which is a start for one of your own."""
    from onnxmpq.hardware.target import load_target, target_file

    load_target(target)
    click.echo(target_file(target).read_text("utf-8-sig"), nl=False)


@targets.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=options.PATH)
@click.option("--out", type=options.PATH, required=True, metavar="FILE", help="The target file to write.")
@options.of(TargetOptions)
def profile(**given: Any) -> None:
    """Time models on this machine, into a target file to carry back."""
    click.echo(f"Wrote {onnxmpq.profile(**given)}")


def _show(results: Sequence["Result"]) -> None:
    from onnxmpq.api.quantization import compared
    from onnxmpq.report import verdict

    for result in results:
        page = f"The report is {path}\n" if (path := result.path.with_name(PAGE)).exists() else ""
        released = f"Released {result.release}\n" if result.release else ""
        click.echo(f"{worded(result.__str__)}\n\nWrote {result.path}\n{page}{released}")
    if len(results) > 1:
        show(compared(results))
    for result in (missed := [result for result in results if not result.met]):
        ticket = result.path.with_name(TICKET)
        details = ticket if ticket.exists() else ticket.with_name(REPORT)
        click.echo(f"Missed. {worded(partial(verdict.miss, result.report))} See {details}.", err=True)
    if unreleased := [str(result.path) for result in results if result.release_error]:
        raise BadInput(f"Written, but not released: {', '.join(unreleased)}. Mend the registry, and run again.")
    if missed:
        raise SystemExit(MISSED)
