"""The declared options, as click's. Their values go to the API as they were typed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnxmpq.cli.config import read_config
from onnxmpq.options import DATA, Option, declared, flag
from onnxmpq.resources import bundled

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path, readable=False)  # the API says what is wrong with a path


def complete_target(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    return sorted(file.stem for file in bundled("hw_targets").glob("*.toml") if file.stem.startswith(start))


def one(name: str, option: Option, required: bool = False) -> Decorator:
    default = "onnxmpq-out" if name == "out" else option.default  # the API writes no folder unless it is asked to
    shown: dict[str, Any] = {"default": default, "show_default": True} if default else {}
    choices = click.Choice(option.choices, case_sensitive=False) if option.choices else None
    return click.option(
        option.flag or flag(name),
        name,
        help=option.help + " Repeatable." * option.many,
        metavar=option.form or None,
        type=PATH if option.form == "PATH" else choices or (bool if default is False else str),
        is_flag=default is False,
        multiple=option.many,
        required=required,
        envvar=option.variable,
        show_envvar=True,
        shell_complete=complete_target if option.flag == "--target" else None,
        **shown,
    )


def of(keywords: type) -> Decorator:
    def decorate(command: Any) -> Any:
        for name, option in reversed(declared(keywords).items()):
            command = one(name, option)(command)
        return command

    return decorate


model = click.argument("model", type=PATH)
data = one("data", DATA, required=True)
as_json = click.option("--json", "as_json", is_flag=True, help="Print all the findings as JSON.")
no_cache = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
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
    is_off = given.pop("no_cache")
    return given | {"cache": False} if is_off else given
