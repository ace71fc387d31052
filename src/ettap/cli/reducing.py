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
from ettap.cli.commands import command_of
from ettap.cli.given import given_model
from ettap.cli.saving import Forms
from ettap.cli.terminal import EXIT_CODES, errors_reported, working
from ettap.cli.watching import without_secrets
from ettap.errors import EttapError, first_line
from ettap.recording.format import is_recording


@o.with_flags()
def fix(
    context: typer.Context,
    model: o.Model = None,
    save: Annotated[
        Path | None, Option(help="Write the fix to this file, for `ettap apply`.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write the mended program that was checked.")] = None,
    html: o.Html = None,
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Mend the model in the cheapest way, check that, and print the lines to paste.

    Exit 0 if the model is then right, 1 if it is not, 3 if that cannot be told.
    """
    with errors_reported(verbose):
        Forms(force, fix=save, program=out, html=html)
        given = given_model(context, model, flags)
    with working(verbose) as progress, _cluster(flags["dask"]) as client:
        arguments = given.arguments()
        found = ettap.fix(**arguments, executor=client, progress=progress)
        given.check(found.before.verdict == "faulty")
    print(found)
    with errors_reported(verbose):
        if html:
            found.after.to_html(html)
        if (save or out) and found.has_failed:
            print("Nothing was written.")
        else:
            _write(
                found,
                save,
                out,
                force,
                without_secrets(command_of(context)),
                is_recording(given.model),
            )
    raise typer.Exit(EXIT_CODES["healthy" if found.verified else found.after.verdict])


def _write(
    found: Any,
    save: Path | None,
    out: Path | None,
    force: bool,
    command: list[str],
    is_recorded: bool,
) -> None:
    from ettap.jobs.to_files import write_program

    if save:
        found.save(save)
        words = line_of(["ettap", "apply", str(save), "--", *(command or ["COMMAND"])])
        print(f"Wrote {save}. " + (f"Next: {words}" if found.code else "It changes nothing."))
    elif is_recorded and found.code:
        print("To leave the export as it is: add --save fix.json, and then use `ettap apply`.")
    if out:
        if found.program is None:
            raise EttapError("No untapped program was run, so there is none to write.")
        write_program(found.program, out, force=force)
        print(f"Wrote {out}.")


@o.with_flags()
def ablate(
    context: typer.Context, model: o.Model = None, verbose: o.Verbose = False, **flags: Any
) -> None:
    """Find the fewest layers whose delegation breaks the model, even by a crash or a hang.

    Run it again to resume.
    """
    with errors_reported(verbose):
        given = given_model(context, model, flags)
    with working(verbose) as progress, _cluster(flags["dask"]) as client:
        arguments = given.arguments()
        found = ettap.ablate(**arguments, executor=client, progress=progress)
        given.check(found.verdict == "faulty")
    print(found)
    raise typer.Exit(EXIT_CODES[found.verdict])


@o.with_flags()
def repro(
    context: typer.Context,
    model: o.Model = None,
    folder: Annotated[Path, Option("--out", "--output", "-o", help="The folder to write.")] = Path(
        "repro"
    ),
    force: o.Force = False,
    verbose: o.Verbose = False,
    **flags: Any,
) -> None:
    """Write the smallest graph that still fails, with a script and a bug report.

    Exit 0 if its script was seen to fail, 3 if not.
    """
    with errors_reported(verbose):
        from ettap.reproduction.folder import check_folder

        check_folder(folder, force=force)
        given = given_model(context, model, flags)
    with working(verbose) as progress:
        arguments = given.arguments()
        written = ettap.repro(**arguments, folder=folder, force=force, progress=progress)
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
