"""The `ettap` command. torch is imported only once there is work to do."""

import atexit
import sys
from typing import Annotated

import typer
from typer import Option

import ettap
from ettap._cpython import on_a_roomy_stack
from ettap.cli import backends, commands, devices, diagnosing, reducing, watching
from ettap.cli.ending import end_quickly, exit_code_of

__all__ = ["app", "main"]

app = typer.Typer(
    help="The numerical debugger for ExecuTorch. Exit codes: 0 healthy, 1 faulty, "
    "2 bad input or usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for _command in (
    *(diagnosing.diagnose, watching.record, reducing.fix, watching.apply),
    *(reducing.repro, reducing.ablate, devices.lower),
):
    app.command(cls=commands.TakesACommand)(_command)
for _other in (
    diagnosing.show,
    diagnosing.diff,
    devices.run,
    diagnosing.analyze,
    devices.build_runner,
    devices.setup,
    backends.check_backend,
    backends.doctor,
    diagnosing.demo,
):
    app.command(cls=commands.Subcommand)(_other)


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
    codes: list[int] = []
    atexit.register(lambda: end_quickly(*codes))  # The first to be registered is called last.
    codes.append(exit_code_of(lambda: on_a_roomy_stack(lambda: app(prog_name="ettap"))))
    sys.exit(*codes)
