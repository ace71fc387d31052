"""The commands that examine a backend, and no model."""

from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from ettap.cli.options import Verbose, is_reference_to_code, with_flags
from ettap.cli.terminal import EXIT_CODES, stdout, working
from ettap.errors import EttapError


@with_flags("runner", "device", "simulate")
def check_backend(
    name: Annotated[
        str | None, Argument(help="A backend's name, or package.module:BACKEND.")
    ] = None,
    backend: Annotated[str | None, Option(help="The backend, in place of NAME.")] = None,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Check that taps on a backend arrive, and change nothing.

    Exit 1 if a check fails, 3 if one cannot run.
    """
    with working(verbose) as progress:
        if name and backend and name != backend:
            raise EttapError(f"--backend stands in place of {name!r}. Give one of the two.")
        from ettap.cli.importing import load_attribute
        from ettap.conformance import checks

        chosen = name or backend or "xnnpack"
        found = load_attribute(chosen) if is_reference_to_code(chosen) else chosen
        results = checks.check_backend(found, **flags, progress=progress)
    for result in results:
        colour = {"passed": "green", "failed": "red", "skipped": "yellow"}[result.status]
        detail = f": {result.detail}" if result.detail else ""
        line = Text.assemble((f"{result.status:8}", colour), checks.CHECKS[result.name], detail)
        stdout().print(line, soft_wrap=True)
    statuses = {result.status for result in results}
    verdict = (
        "faulty" if "failed" in statuses else "inconclusive" if "skipped" in statuses else "healthy"
    )
    raise typer.Exit(EXIT_CODES[verdict])


def doctor(verbose: Verbose = False) -> None:
    """Try each backend on this machine, and give the next step for those that do not work."""
    with working(verbose) as progress:
        from importlib.metadata import version

        from ettap.backends import known_backends
        from ettap.conformance.doctor import examine_backend, examine_emulator

        table = Table("backend", "lowers", "runs", "next step", box=None, pad_edge=False)
        found = []
        for backend in known_backends():
            progress(f"Trying {backend.title}")
            found.append(examine_backend(backend))
        progress("Trying the emulator")
        for health in (*found, *examine_emulator()):
            answers = ("yes" if works else "no" for works in (health.lowers, health.runs))
            table.add_row(*map(Text, (health.backend, *answers, health.next_step)))
    print(
        ", ".join(f"{name} {version(name)}" for name in ("ettap", "executorch", "torch", "torchao"))
    )
    stdout().print(table)
