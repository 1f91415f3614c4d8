"""The commands for released models."""

from typing import Any

import click

import onnxmpq
from onnxmpq.cli import options
from onnxmpq.cli.terminal import MISSED, BadInput, show
from onnxmpq.options import AuditOptions, Output

place = click.option(
    "--registry",
    required=True,
    envvar="ONNXMPQ_REGISTRY",
    show_envvar=True,
    metavar="URI",
    help="A folder, or an MLflow server's address.",
)
release = click.argument("name", metavar="NAME[:VERSION]")


@click.group()
def registry() -> None:
    """List, show, fetch and retire released models.

    \b
    onnxmpq quantize model.onnx --data inputs.npz --registry releases --name digits
    onnxmpq registry get digits:1 --registry releases --out deploy
    """


@registry.command("list")
@place
@options.as_json
def list_(as_json: bool, **given: Any) -> None:
    """List every version of every model."""
    from onnxmpq.report import records, text

    found = [release.model_dump() for release in onnxmpq.list_releases(**given)]
    click.echo(records.to_json(records.document({"releases": found})).rstrip() if as_json else text.releases(found))


@registry.command("show")
@release
@place
def show_(**given: Any) -> None:
    """Print a release's criteria, quality and hashes as JSON. Without a version, the latest's."""
    click.echo(onnxmpq.show_release(**given).model_dump_json(indent=1))


@registry.command()
@release
@place
@options.of(Output)
def get(**given: Any) -> None:
    """Copy a release out, once its hashes are checked. Without a version, the latest."""
    click.echo(f"Wrote {onnxmpq.get_release(**given)}")


@registry.command()
@release
@place
def retire(**given: Any) -> None:
    """Take a version out of the list and the audits. Without a version, all of them. No file is deleted."""
    click.echo(f"Retired {', '.join(onnxmpq.retire_release(**given))}")


@click.command()
@place
@options.data
@options.of(AuditOptions)
@options.as_json
@options.config
def audit(as_json: bool, **given: Any) -> None:
    """Check every released model again, on fresh data. Exits with 3 on a drift, or a changed or deleted release.

    \b
    onnxmpq audit --registry releases --data fresh.npz
    """
    show(found := onnxmpq.audit(**given), as_json)
    if found["webhook"] not in (None, "sent"):
        click.echo(f"The webhook {found['webhook']}. Check its address.", err=True)
    if found["status"] == "alert":
        raise SystemExit(MISSED)
    if found["status"] != "ok":
        raise BadInput("The data does not suit every model. Use --name, or a --data folder with an entry for each.")
