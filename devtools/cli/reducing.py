"""The commands that go on from a fault: to its smallest form, a fix, and a bug report."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import ettap
from ettap.devtools.cli import options as o
from ettap.devtools.cli.terminal import EXIT_CODES, working
from ettap.errors import EttapError, first_line


def fix(
    context: typer.Context,
    model: o.Model,
    backend: o.BackendName = None,
    inputs: o.Inputs = None,
    method: o.Method = None,
    quantize: o.Quantize = None,
    calibration: o.Calibration = None,
    reference: o.Reference = None,
    metric: o.Metric = None,
    min_score: o.MinScore = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    precision: o.Precision = None,
    runner: o.Runner = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    verbose: o.Verbose = False,
) -> None:
    """Keep the culprits off the delegate, check that, and print the lines to paste.

    Exit 0 if the model is then right, 1 if it is not, 3 if that cannot be told.
    """
    with working(verbose) as progress:
        found = ettap.fix(**_case(context), progress=progress)
    print(found)
    raise typer.Exit(EXIT_CODES["healthy" if found.verified else found.after.verdict])


def ablate(
    context: typer.Context,
    model: o.Model,
    workers: Annotated[int | None, Option(help="How many trials run at once.")] = None,
    dask: Annotated[str | None, Option(help="The address of a Dask scheduler of yours.")] = None,
    journal: Annotated[Path | None, Option(help="Keep the finished trials in this file.")] = None,
    backend: o.BackendName = None,
    inputs: o.Inputs = None,
    method: o.Method = None,
    quantize: o.Quantize = None,
    calibration: o.Calibration = None,
    metric: o.Metric = None,
    min_score: o.MinScore = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    precision: o.Precision = None,
    runner: o.Runner = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    verbose: o.Verbose = False,
) -> None:
    """Find the least whose delegation breaks the model, even by a crash. Run it again to resume."""
    with working(verbose) as progress, _cluster(dask) as client:
        found = ettap.ablate(**_case(context, but="dask"), executor=client, progress=progress)
    print(found)
    raise typer.Exit(EXIT_CODES[found.verdict])


def repro(
    context: typer.Context,
    model: o.Model,
    folder: Annotated[Path, Option("--out", "--output", "-o", help="The folder to write.")] = Path(
        "repro"
    ),
    random_weights: Annotated[
        bool, Option("--random-weights", help="Share no weights, if it fails with random ones.")
    ] = False,
    force: o.Force = False,
    backend: o.BackendName = None,
    inputs: o.Inputs = None,
    method: o.Method = None,
    quantize: o.Quantize = None,
    calibration: o.Calibration = None,
    precision: o.Precision = None,
    runner: o.Runner = None,
    simulate: o.Simulate = None,
    timeout: o.Timeout = None,
    verbose: o.Verbose = False,
) -> None:
    """Write the smallest graph that still fails, with a script and a bug report.

    Exit 0 if its script was seen to fail, 3 if not.
    """
    with working(verbose) as progress:
        written = ettap.repro(**_case(context), progress=progress)
    print(written)
    raise typer.Exit(EXIT_CODES["healthy" if written.verified else "inconclusive"])


def _case(context: typer.Context, but: str = "") -> dict[str, Any]:
    """These commands' flags are the arguments of their functions, name for name."""
    from ettap.devtools.cli.loading import load_case

    flags = {k: v for k, v in context.params.items() if k not in ("verbose", but)}
    for name in ("inputs", "calibration"):
        flags[name] = list(map(Path, flags[name] or ())) or None
    return load_case(flags.pop("model"), **flags)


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
