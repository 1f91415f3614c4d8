"""Progress and warnings on standard error, and exit codes."""

import io
import json
import logging
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import click

from onnxmpq import progress
from onnxmpq.errors import InputError

MISSED, INTERRUPTED, SIGNALLED = 3, 130, 128
ENDINGS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]


class BadInput(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """Shows progress, and turns what is the user's to fix into one message."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no σ, nor most names in a model
        undo, log = ExitStack(), logging.getLogger("onnxmpq")
        undo.callback(progress.display.reset, progress.display.set(_bar if sys.stderr.isatty() else None))
        log.addHandler(handler := logging.StreamHandler())
        undo.callback(log.removeHandler, handler)
        for ending in ENDINGS:  # an orderly exit removes the temporary files
            if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
                undo.callback(signal.signal, ending, signal.signal(ending, lambda x, _: sys.exit(SIGNALLED + x)))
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
            undo.close()


def show(found: Mapping[str, Any], as_json: bool = False) -> None:
    click.echo(json.dumps(found, indent=1) if as_json else worded(found.__str__) or json.dumps(found, indent=1))


def worded(describe: Callable[[], str]) -> str:
    """Empty if it cannot be put in words, which must not hide what was written or change the exit status."""
    from onnxmpq.report.pages import drawn

    return (drawn("The summary", describe) or b"").decode()


def _bar(items: Iterable[Any], label: str, total: int) -> Iterator[Any]:
    with click.progressbar(items, total, f"{label:<24}", file=sys.stderr, fill_char="━", empty_char=" ") as bar:
        yield from bar
