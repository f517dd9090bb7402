"""The `graphferry` command: parsing and printing only.

Each command imports what it needs when it runs, so that `--help` waits for nothing but click.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from typing import Any

import click

from graphferry.cli.advice import ARGUMENTS
from graphferry.cli.bench import bench
from graphferry.cli.convert import convert
from graphferry.cli.inspect import inspect
from graphferry.cli.ops import ops
from graphferry.cli.options import DEBUG, debug_option
from graphferry.cli.printing import tell
from graphferry.cli.run import run
from graphferry.cli.verify import verify
from graphferry.errors import GraphFerryError, InternalError, is_bug


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does, so that unfinished files are removed."""


def _terminate(*_: Any) -> None:
    raise _Terminated


class _Commands(click.Group):
    """Turns every failure into a message and an exit status."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        ctx.meta[ARGUMENTS] = args[1:]
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, _terminate)
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, before))
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BrokenPipeError:
            # Python flushes standard output once more on the way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except (Exception, KeyboardInterrupt) as error:
            if ctx.meta.get(DEBUG):
                tell(traceback.format_exc())
            message, status = _explained(error)
            tell(f"error: {message}")
            ctx.exit(status)


def _explained(error: BaseException) -> tuple[str, int]:
    """The message and the exit status. 70 is EX_SOFTWARE in sysexits.h."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", 143 if isinstance(error, _Terminated) else 130
    if isinstance(error, MemoryError):
        return "out of memory", 2
    if isinstance(error, GraphFerryError | OSError):
        return str(error), 70 if is_bug(error) else 2
    # Bad data has become a refusal by now, so even a ValueError is our own fault.
    return str(InternalError.from_exception(error)), 70


@click.group(
    cls=_Commands,
    commands=[inspect, convert, run, verify, bench, ops],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="graphferry")
@debug_option
def main() -> None:
    """Run, convert and check TensorFlow, Keras, TFLite and ONNX models, without TensorFlow.

    Start with `graphferry inspect MODEL`.
    Exit status: 0 done, 1 results differ, 2 refused or misused, 70 a bug in graphferry.
    """
