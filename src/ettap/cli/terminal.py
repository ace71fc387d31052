"""Progress, errors, reports and exit codes on a terminal."""

import contextlib
import io
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TextIO

import typer
from rich.console import Console
from rich.text import Text

from ettap._logs import output_hidden
from ettap.cli.ending import BAD_INPUT, own_stream, stop_if_signalled
from ettap.errors import EttapError, first_line

if TYPE_CHECKING:
    from ettap.report.report import Report

EXIT_CODES = {"healthy": 0, "faulty": 1, "inconclusive": 3}
_PIPE_WIDTH = 140
_LONG_WORK = 30.0
"""After this many seconds, progress is shown in a log too, where no spinner can turn."""


@contextlib.contextmanager
def errors_reported(verbose: bool) -> Iterator[None]:
    """Turn any error into a message and exit code 2. Python's own code, 1, would mean "faulty"."""
    try:
        yield
    except Exception as error:
        stop_if_signalled()
        if verbose:
            traceback.print_exc()
        message = str(error)
        if not isinstance(error, EttapError):
            message = f"ettap failed unexpectedly ({first_line(error)}). --verbose shows where."
        Console(stderr=True).print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)
        raise typer.Exit(BAD_INPUT) from error


@contextlib.contextmanager
def working(verbose: bool) -> Iterator[Callable[[str], None]]:
    """Show progress, keep upstream quiet, and report errors."""
    console, start = Console(file=_own_stderr()), time.monotonic()
    with errors_reported(verbose), contextlib.ExitStack() as stack:
        spinner = stack.enter_context(console.status("")) if console.is_terminal else None
        # What a model or a backend prints must not come before the verdict.
        stack.enter_context(contextlib.redirect_stdout(console.file if verbose else io.StringIO()))
        if not verbose:
            stack.enter_context(output_hidden())

        def progress(step: str) -> None:
            stop_if_signalled()
            if spinner:
                spinner.update(Text(step))
            elif verbose or time.monotonic() - start > _LONG_WORK:
                console.print(Text(f"{step} ..."))

        progress("Loading")
        yield progress


def _own_stderr() -> TextIO:
    """A stream to standard error that stays open while the descriptor itself is turned away."""
    if sys.stderr is not sys.__stderr__:
        return sys.stderr
    return own_stream(os.dup(2), getattr(sys.stderr, "encoding", "utf-8"))


def stdout() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def show_report(report: "Report", all_rows: bool, in_advice: Callable[[str], str] = str) -> None:
    """`in_advice` fills the commands that it advises. Stored reports never have a command line."""
    from ettap.report.text import report_parts, show

    culprits = [replace(each, advice=in_advice(each.advice)) for each in report.culprits]
    show(report_parts(replace(report, culprits=culprits), all_rows=all_rows), stdout())
