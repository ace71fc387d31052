"""The commands that go on from a fault: to its smallest form, a fix, and a bug report."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import ettap
from ettap._processes import line_of
from ettap.cli import options as o
from ettap.cli.commands import command_of, given_model
from ettap.cli.saving import Forms
from ettap.cli.terminal import EXIT_CODES, errors_reported, working
from ettap.errors import EttapError, first_line


def fix(
    context: typer.Context,
    model: o.Model = None,
    save: Annotated[
        Path | None, Option(help="Write the fix to this file, for `ettap apply`.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write the mended program that was checked.")] = None,
    force: o.Force = False,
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
    metric: o.Metric = None,
    samples: o.Samples = None,
    evaluate: o.Evaluate = None,
    max_drop: o.MaxDrop = None,
    workers: o.Workers = None,
    dask: o.Dask = None,
    journal: o.Journal = None,
    html: o.Html = None,
    min_score: o.MinScore = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    precision: o.Precision = None,
    runner: o.Runner = None,
    device: o.Device = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    cache: o.Cache = None,
    verbose: o.Verbose = False,
) -> None:
    """Mend the model in the cheapest way, check that, and print the lines to paste.

    Exit 0 if the model is then right, 1 if it is not, 3 if that cannot be told.
    """
    with errors_reported(verbose):
        Forms(force, fix=save, program=out, html=html)
        given = given_model(context)
    with working(verbose) as progress, _cluster(dask) as client:
        case = given.case(context, "save", "out", "force", "dask", "html")
        found = ettap.fix(**case, executor=client, progress=progress)
        given.check(found.before.verdict == "faulty")
    print(found)
    with errors_reported(verbose):
        if html:
            found.after.to_html(html)
        if (save or out) and found.after.verdict == "faulty" and not found.verified:
            print("Nothing was written.")
        else:
            _write(found, save, out, force, command_of(context))
    raise typer.Exit(EXIT_CODES["healthy" if found.verified else found.after.verdict])


def _write(
    found: Any, save: Path | None, out: Path | None, force: bool, command: list[str]
) -> None:
    from ettap.jobs.to_files import write_program

    if save:
        found.save(save)
        words = line_of(["ettap", "apply", str(save), "--", *(command or ["COMMAND"])])
        print(f"Wrote {save}. Next: {words}")
    elif command and found.code:
        print("To leave the export as it is: add --save fix.json, and then use `ettap apply`.")
    if out:
        if found.program is None:
            raise EttapError("No untapped program was run, so there is none to write.")
        write_program(found.program, out, force=force)
        print(f"Wrote {out}.")


def ablate(
    context: typer.Context,
    model: o.Model = None,
    workers: o.Workers = None,
    dask: o.Dask = None,
    journal: o.Journal = None,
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
    metric: o.Metric = None,
    min_score: o.MinScore = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    precision: o.Precision = None,
    runner: o.Runner = None,
    device: o.Device = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    verbose: o.Verbose = False,
) -> None:
    """Find the least whose delegation breaks the model, even by a crash. Run it again to resume."""
    with errors_reported(verbose):
        given = given_model(context, builds_with_taps=False)
    with working(verbose) as progress, _cluster(dask) as client:
        found = ettap.ablate(**given.case(context, "dask"), executor=client, progress=progress)
        given.check(found.verdict == "faulty")
    print(found)
    raise typer.Exit(EXIT_CODES[found.verdict])


def repro(
    context: typer.Context,
    model: o.Model = None,
    folder: Annotated[Path, Option("--out", "--output", "-o", help="The folder to write.")] = Path(
        "repro"
    ),
    random_weights: Annotated[
        bool, Option("--random-weights", help="Share no weights, if it fails with random ones.")
    ] = False,
    force: o.Force = False,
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
    precision: o.Precision = None,
    runner: o.Runner = None,
    device: o.Device = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    cache: o.Cache = None,
    verbose: o.Verbose = False,
) -> None:
    """Write the smallest graph that still fails, with a script and a bug report.

    Exit 0 if its script was seen to fail, 3 if not.
    """
    with errors_reported(verbose):
        from ettap.reproduction.folder import check_folder

        check_folder(folder, force=force)
        given = given_model(context)
    with working(verbose) as progress:
        written = ettap.repro(**given.case(context), progress=progress)
    print(written)
    raise typer.Exit(EXIT_CODES["healthy" if written.verified else "inconclusive"])


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise EttapError("--dask needs Dask. Install ettap's `dask` extra.") from error
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise EttapError(
            f"No Dask scheduler answers at {address!r} ({first_line(error)}). Check the address."
        ) from error
    with client:
        yield client
