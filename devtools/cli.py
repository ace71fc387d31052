"""The `ettap` command. torch is imported only once there is work to do."""

import contextlib
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

import ettap
from ettap._files import writable
from ettap.errors import EttapError, first_line

if TYPE_CHECKING:
    from ettap.devtools.report.report import Report

EXIT_CODES = {"healthy": 0, "faulty": 1, "inconclusive": 3}
BAD_INPUT = 2
_PIPE_WIDTH = 140

app = typer.Typer(
    help="The numerical debugger for ExecuTorch. Exit codes: 0 healthy, 1 faulty, "
    "2 bad input or usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Json = Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")]
Atol = Annotated[float | None, typer.Option(help="Absolute tolerance that the outputs must meet.")]
Rtol = Annotated[float | None, typer.Option(help="Relative tolerance that the outputs must meet.")]
Reference = Annotated[
    str | None, typer.Option(help="The float model of a quantized one, as a .pt2 or a factory.")
]
AllRows = Annotated[bool, typer.Option("--all-rows", help="Print every observed value.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show upstream's warnings, and tracebacks.")
]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"ettap {ettap.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def diagnose(
    model: Annotated[
        str,
        typer.Argument(
            help="A .pt2, or package.module:factory for a function that returns (model, inputs)."
        ),
    ],
    backend: Annotated[str, typer.Option(help="The backend to lower to.")] = "xnnpack",
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            help="A .pt, .npy, .npz or .safetensors file. Repeat it for more inputs or more calls."
        ),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="Quantize first: int8, dynamic_int8 or 8da4w.")
    ] = None,
    calibration: Annotated[
        list[Path] | None, typer.Option(help="Inputs that calibrate --quantize, as for --inputs.")
    ] = None,
    reference: Reference = None,
    check_fidelity: Annotated[
        bool, typer.Option(help="Also build without taps, and compare the outputs.")
    ] = True,
    atol: Atol = None,
    rtol: Rtol = None,
    json: Json = None,
    all_rows: AllRows = False,
    verbose: Verbose = False,
) -> None:
    """Lower a model with taps, run it, and name the layer at fault."""
    with _working(verbose, json) as progress:
        from ettap.devtools.diagnose.loading import load_calls, load_model

        loaded, own_inputs = load_model(model)
        report = ettap.diagnose(
            loaded,
            load_calls(inputs, loaded) if inputs else own_inputs,
            backend=backend,
            quantize=quantize,
            calibration=load_calls(calibration, loaded) if calibration else None,
            reference=load_model(reference)[0] if reference else None,
            check_fidelity=check_fidelity,
            atol=atol,
            rtol=rtol,
            progress=progress,
        )
        if json:
            report.to_json(json)
    _finish(report, all_rows)


@app.command()
def analyze(
    etrecord: Annotated[Path, typer.Argument(help="What ettap.save_etrecord wrote.")],
    etdump: Annotated[
        Path | None, typer.Option(help="The ETDump of a run on the record's inputs.")
    ] = None,
    debug_buffer: Annotated[Path | None, typer.Option(help="That run's debug buffer.")] = None,
    reference: Reference = None,
    atol: Atol = None,
    rtol: Rtol = None,
    json: Json = None,
    all_rows: AllRows = False,
    verbose: Verbose = False,
) -> None:
    """Name the layer at fault in a run that was made elsewhere."""
    with _working(verbose, json) as progress:
        if etdump is None or debug_buffer is None:
            raise EttapError("Give the run's two files: --etdump and --debug-buffer.")
        from ettap.devtools.diagnose.loading import load_model

        progress("Comparing each layer with PyTorch")
        report = ettap.analyze(
            etrecord,
            etdump=etdump,
            debug_buffer=debug_buffer,
            reference=load_model(reference)[0] if reference else None,
            atol=atol,
            rtol=rtol,
        )
        if json:
            report.to_json(json)
    _finish(report, all_rows)


@app.command()
def demo(verbose: Verbose = False) -> None:
    """Find a real fault of XNNPACK in a small model. Nothing is downloaded."""
    with _working(verbose) as progress:
        from ettap.devtools import demo as story

        report = ettap.diagnose(*story.build(), progress=progress)
    _console().print(
        story.introduction(report), end="\n\n", soft_wrap=True, markup=False, highlight=False
    )
    _show(report, all_rows=True)


@contextlib.contextmanager
def _working(verbose: bool, output: Path | None = None) -> Iterator[Callable[[str], None]]:
    """Show progress, keep upstream quiet, and turn any error into a message and exit code 2."""
    console = Console(file=sys.stderr)
    try:
        with contextlib.ExitStack() as stack:
            if output:
                writable(output)
            spinner = stack.enter_context(console.status("")) if console.is_terminal else None
            # What a model or a backend prints must not come before the verdict.
            stack.enter_context(
                contextlib.redirect_stdout(console.file if verbose else io.StringIO())
            )
            if not verbose:
                stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                stack.callback(logging.disable, logging.root.manager.disable)
                logging.disable(logging.CRITICAL)

            def progress(step: str) -> None:
                if spinner:
                    spinner.update(Text(step))
                elif verbose:
                    console.print(Text(f"{step} ..."))

            progress("Loading")
            yield progress
    except Exception as error:  # Python's own exit code for these, 1, would mean "faulty".
        if verbose:
            traceback.print_exc()
        message = str(error)
        if not isinstance(error, EttapError):
            message = f"ettap failed unexpectedly ({first_line(error)}). --verbose shows where."
        console.print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)
        raise typer.Exit(BAD_INPUT) from error


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def _show(report: "Report", all_rows: bool) -> None:
    from ettap.devtools.report.text import show

    show(report, _console(), all_rows=all_rows)


def _finish(report: "Report", all_rows: bool) -> None:
    _show(report, all_rows)
    raise typer.Exit(EXIT_CODES[report.verdict])


def main() -> None:
    app(prog_name="ettap")
