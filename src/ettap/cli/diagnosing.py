"""The commands that give a report, or read one."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text
from typer import Argument, Option

import ettap
from ettap.cli import options as o
from ettap.cli.devices import require_one_run
from ettap.cli.given import given_model
from ettap.cli.saving import Forms
from ettap.cli.terminal import (
    EXIT_CODES,
    errors_reported,
    show_report,
    stdout,
    working,
)

if TYPE_CHECKING:
    from ettap.report.report import Report


@o.with_flags()
def diagnose(
    context: typer.Context,
    model: o.Model = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    all_rows: o.AllRows = False,
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Lower a model with taps, run it, and name the layer at fault."""
    with errors_reported(verbose):
        forms = Forms(force, json=json, html=html, csv=csv, markdown=markdown)
        given = given_model(context, model, flags)
    with working(verbose) as progress:
        arguments = given.arguments()
        report = ettap.diagnose(**arguments, progress=progress)
        given.check(report.verdict == "faulty")
    _finish(report, all_rows, forms, verbose, given.in_advice)


@o.with_flags()
def analyze(
    etrecord: Annotated[Path, Argument(help="What ettap.save_etrecord or ettap lower wrote.")],
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    all_rows: o.AllRows = False,
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Name the layer at fault in a run that was made elsewhere."""
    with errors_reported(verbose):
        require_one_run(flags)
        forms = Forms(force, json=json, html=html, csv=csv, markdown=markdown)
    with working(verbose) as progress:
        from ettap.cli.loading import load_flags

        progress("Comparing each layer with PyTorch")
        report = ettap.analyze(etrecord, **load_flags(flags))
    _finish(report, all_rows, forms, verbose)


def show(
    report: Annotated[Path, Argument(help="What --json wrote.")],
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    all_rows: o.AllRows = False,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Print a stored report, or write it in another form. The exit code is its verdict's."""
    with working(verbose):
        forms = Forms(force, html=html, csv=csv, markdown=markdown)
        loaded = ettap.Report.load(report)
    _finish(loaded, all_rows, forms, verbose)


@o.with_flags("inputs", "method", "runner", "device", "timeout", "trust")
def diff(
    before: Annotated[Path, Argument(help="A report that --json wrote, a recording or a .pte.")],
    after: Annotated[Path, Argument(help="Another of the same model.")],
    threshold: Annotated[float, Option(help="How many dB the outputs or a layer may lose.")] = 3.0,
    max_drop: Annotated[
        float | None, Option(help="How far the score may fall. By default, as chance would.")
    ] = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Say what got worse: the score, the outputs, a layer, the share delegated or the size.

    Exit 1 if anything did, 3 if that cannot be told.
    """
    with working(verbose):
        from ettap.report import text

        forms = Forms(force, csv=csv, markdown=markdown)
        if paths := flags.pop("inputs"):
            from ettap.cli.loading import load_inputs

            flags["inputs"] = load_inputs(paths)
        found = ettap.diff(before, after, threshold=threshold, max_drop=max_drop, **flags)
    text.show(found.parts(), stdout())
    with errors_reported(verbose):
        forms.write(found)
    raise typer.Exit(
        EXIT_CODES["faulty" if found.is_worse else "inconclusive" if found.is_unsure else "healthy"]
    )


def demo(html: o.Html = None, force: o.Force = False, verbose: o.Verbose = False) -> None:
    """Find a real fault of XNNPACK in a small model. Nothing is downloaded."""
    with working(verbose) as progress:
        forms = Forms(force, html=html)
        from ettap import demo as story

        report = ettap.diagnose(*story.build(), progress=progress)
    stdout().print(Text(story.introduction(report)), end="\n\n")
    show_report(report, all_rows=True)
    with errors_reported(verbose):
        forms.write(report)


def _finish(
    report: "Report",
    all_rows: bool,
    forms: Forms,
    verbose: bool,
    in_advice: Callable[[str], str] = str,
) -> None:
    """The verdict comes first, so that a file that cannot be written does not cost it."""
    show_report(report, all_rows, in_advice)
    with errors_reported(verbose):
        forms.write(report)
    raise typer.Exit(EXIT_CODES[report.verdict])
