"""The `ettap` command. torch is imported only once there is work to do."""

from typing import Annotated

import typer
from typer import Option

import ettap
from ettap.devtools.cli import backends, devices, diagnosing, reducing

__all__ = ["app", "main"]

app = typer.Typer(
    help="The numerical debugger for ExecuTorch. Exit codes: 0 healthy, 1 faulty, "
    "2 bad input or usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for _command in (
    diagnosing.diagnose,
    reducing.fix,
    reducing.repro,
    reducing.ablate,
    diagnosing.show,
    diagnosing.diff,
    devices.lower,
    devices.run,
    diagnosing.analyze,
    backends.check_backend,
    backends.doctor,
    diagnosing.demo,
):
    app.command()(_command)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"ettap {ettap.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="ettap")
