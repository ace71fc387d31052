"""The commands that give a report, or read one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text
from typer import Argument, Option

import ettap
from ettap._processes import line_of
from ettap.cli import options as o
from ettap.cli.commands import command_of, given_model
from ettap.cli.devices import require_one_run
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

_ABOUT_THE_MODEL = {
    *("backend", "inputs", "method", "quantize", "calibration", "reference", "metric"),
    *("min_score", "atol", "rtol", "precision", "runner", "device", "timeout"),
    *("chip", "lowering", "prompt", "tokenizer", "new_tokens", "samples", "evaluate", "max_drop"),
}


def diagnose(
    context: typer.Context,
    model: o.Model = None,
    backend: o.BackendName = None,
    chip: o.Chip = None,
    inputs: o.Inputs = None,
    method: o.Method = None,
    lowering: o.Lowering = None,
    prompt: o.Prompt = None,
    tokenizer: o.Tokenizer = None,
    new_tokens: o.NewTokens = None,
    quantize: o.Quantize = None,
    calibration: o.Calibration = None,
    reference: o.Reference = None,
    check_fidelity: Annotated[
        bool | None, Option(help="Also build without taps, and compare. On by default.")
    ] = None,
    tap_budget: o.TapBudget = None,
    metric: o.Metric = None,
    min_score: o.MinScore = None,
    samples: o.Samples = None,
    evaluate: o.Evaluate = None,
    max_drop: o.MaxDrop = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    precision: o.Precision = None,
    runner: o.Runner = None,
    device: o.Device = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    repeat: Annotated[
        int | None, Option(help="How often each program is run. Twice by default.")
    ] = None,
    shipped: Annotated[
        Path | None, Option(help="Your own untapped .pte, to be judged too.")
    ] = None,
    device_outputs: Annotated[
        o.Files, Option(help="What a device gave for these inputs. Repeatable.")
    ] = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    overlay: o.Overlay = None,
    all_rows: o.AllRows = False,
    force: o.Force = False,
    cache: o.Cache = None,
    verbose: o.Verbose = False,
) -> None:
    """Lower a model with taps, run it, and name the layer at fault."""
    with errors_reported(verbose):
        forms = Forms(force, json=json, html=html, csv=csv, markdown=markdown)
        given = given_model(context)
    with working(verbose) as progress:
        case = given.case(context, "json", "html", "csv", "markdown", "all_rows", "force")
        report = _with_commands(ettap.diagnose(**case, progress=progress), context)
        given.check(report.verdict == "faulty")
    _finish(report, all_rows, forms, verbose)


def _with_commands(report: "Report", context: typer.Context) -> "Report":
    """The commands that it advises, with this one's model and those flags that each takes."""
    commands = context.find_root().command.commands  # type: ignore[attr-defined]

    def filled(found: re.Match[str]) -> str:
        words = ["ettap", found[1], *filter(None, [context.params["model"]])]
        for option in commands[found[1]].params:
            value = context.params.get(option.name)
            if option.name in ("simulate", "cache") and value is not None:
                words.append((option.opts if value else option.secondary_opts)[0])
            elif option.name in _ABOUT_THE_MODEL and value is not None:
                values = value if isinstance(value, list | tuple) else [value]
                words += (word for each in values for word in (option.opts[0], str(each)))
        return line_of([*words, "--", *command] if (command := command_of(context)) else words)

    advised = (re.sub(r"ettap (\w+) MODEL", filled, c.advice) for c in report.culprits)
    culprits = [replace(c, advice=a) for c, a in zip(report.culprits, advised, strict=True)]
    return replace(report, culprits=culprits)


def analyze(
    etrecord: Annotated[Path, Argument(help="What ettap.save_etrecord or ettap lower wrote.")],
    etdump: o.Etdump = None,
    debug_buffer: o.DebugBuffer = None,
    outputs: o.RunFile = None,
    reference: o.Reference = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    precision: o.Precision = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    overlay: o.Overlay = None,
    all_rows: o.AllRows = False,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Name the layer at fault in a run that was made elsewhere."""
    with errors_reported(verbose):
        require_one_run(etdump, debug_buffer, outputs)
        forms = Forms(force, json=json, html=html, csv=csv, markdown=markdown)
    with working(verbose) as progress:
        from ettap.cli.loading import load_model

        progress("Comparing each layer with PyTorch")
        report = ettap.analyze(
            etrecord,
            etdump=etdump,
            debug_buffer=debug_buffer,
            outputs=outputs,
            reference=load_model(reference)[0] if reference else None,
            atol=atol,
            rtol=rtol,
            precision=precision,
            overlay=overlay,
        )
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


def diff(
    before: Annotated[Path, Argument(help="A report that --json wrote.")],
    after: Annotated[Path, Argument(help="Another of the same model.")],
    threshold: Annotated[float, Option(help="How many dB a layer may lose.")] = 3.0,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
) -> None:
    """Say which layers got worse. Exit 1 if any did, 3 if the second report is inconclusive."""
    with working(verbose):
        from ettap.report import text

        forms = Forms(force, csv=csv, markdown=markdown)
        found = ettap.diff(before, after, threshold=threshold)
    text.show(found.parts(), stdout())
    with errors_reported(verbose):
        forms.write(found)
    is_unsure = found.verdicts[1] == "inconclusive"
    raise typer.Exit(
        EXIT_CODES["faulty" if found.is_worse else "inconclusive" if is_unsure else "healthy"]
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


def _finish(report: "Report", all_rows: bool, forms: Forms, verbose: bool) -> None:
    """The verdict comes first, so that a file that cannot be written does not cost it."""
    show_report(report, all_rows)
    with errors_reported(verbose):
        forms.write(report)
    raise typer.Exit(EXIT_CODES[report.verdict])
