"""Options from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

import click

from onnxmpq.cli.terminal import BadInput


def read_config(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """Its values become the command's defaults, so the command line wins. Its paths count from its own folder."""
    if path is None or context.resilient_parsing:
        return
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} cannot be read as TOML in UTF-8: {error}. Correct it and run again.") from error
    commands = getattr(context.find_root().command, "commands", {})
    if not isinstance(own := content.get(context.command.name or "", {}), dict):
        raise BadInput(f"{path} must have a table under that command's name. Write [{context.command.name}].")
    content = {key: x for key, x in content.items() if key not in commands} | own
    known = {name.lstrip("-"): x for x in context.command.params if x is not option for name in x.opts}
    context.default_map = {}
    for key, value in content.items():
        if not (found := known.get(key.replace("_", "-"))):
            raise BadInput(f"{path} sets {key!r}, which is no option of `{context.command.name}`. See its --help.")
        values = [f"{k}={_text(x, 'x')}" for k, x in value.items()] if isinstance(value, dict) else value
        values = [_text(x, ",") for x in (values if isinstance(values, list) and found.multiple else [values])]
        values = [_placed(found, x, path.parent) for x in values]
        context.default_map[found.name] = values if found.multiple else values[0]


def _text(value: Any, between: str) -> str:
    return between.join(map(str, value)) if isinstance(value, list) else str(value)


def _placed(option: click.Parameter, value: str, folder: Path) -> str:
    form = option.metavar or ""
    is_file = form.endswith("|FILE") and ((folder / value).is_file() or "/" in value)
    is_path = form == "PATH" or is_file or (form == "URI" and "://" not in value)
    return str(folder / Path(value).expanduser()) if is_path else value
