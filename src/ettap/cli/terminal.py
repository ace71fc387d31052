"""Progress, errors, reports and exit codes on a terminal."""

import contextlib
import ctypes
import io
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO

import typer
from rich.console import Console
from rich.text import Text

from ettap._logs import logs_hidden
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
            stack.enter_context(_native_output_hidden())
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(logs_hidden())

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


@contextlib.contextmanager
def _native_output_hidden() -> Iterator[None]:
    """The SDKs' libraries and compilers write straight to the descriptors."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for descriptor in saved:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def stdout() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def show_report(report: "Report", all_rows: bool) -> None:
    from ettap.report.text import report_parts, show

    show(report_parts(report, all_rows=all_rows), stdout())
