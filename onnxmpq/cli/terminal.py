"""Progress on standard error, and exit codes."""

import io
import json
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from onnxmpq import progress
from onnxmpq.errors import InputError

MISSED, INTERRUPTED, TERMINATED = 3, 130, 143


class BadInput(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """Shows progress, and turns what is the user's to fix into one message."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no σ, nor most names in a model
        token = progress.display.set(_bar if sys.stderr.isatty() else None)
        earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # so that temporary files go too
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise BadInput(" ".join(str(error).splitlines())) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. The same command resumes from the stages that are finished.", err=True)
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f": {error.filename}" if error.filename else ""
            raise BadInput(
                f"{error.strerror or error}{place}. Check the path, its permissions and the free space."
            ) from error
        except MemoryError as error:
            raise BadInput("This machine ran out of memory. Use smaller inputs, or a machine with more.") from error
        finally:
            progress.display.reset(token)
            signal.signal(signal.SIGTERM, earlier)


def show(found: Mapping[str, Any], as_json: bool = False) -> None:
    click.echo(json.dumps(found, indent=1) if as_json else str(found))


def _bar(items: Iterable[Any], label: str, total: int) -> Iterator[Any]:
    with click.progressbar(items, total, f"{label:<24}", file=sys.stderr, fill_char="━", empty_char=" ") as bar:
        yield from bar
