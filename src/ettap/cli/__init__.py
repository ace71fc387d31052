"""The `ettap` command. torch is imported only once there is work to do."""

import atexit
import inspect
import sys
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

import ettap
from ettap._cpython import on_a_roomy_stack
from ettap.cli import backends, commands, devices, diagnosing, reducing, watching
from ettap.cli.ending import end_quickly, exit_code_of

__all__ = ["app", "main"]

app = typer.Typer(
    cls=commands.Commands,
    help="The numerical debugger for ExecuTorch. Start with: ettap diagnose -- python export.py",
    epilog="Exit codes: 0 healthy, 1 faulty, 2 bad input or usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut the names of flags at 80 columns.
)

_JOBS: dict[str, list[Callable[..., None]]] = {
    "Find a fault": [diagnosing.diagnose, watching.record, reducing.ablate, diagnosing.demo],
    "Mend or report it": [reducing.fix, watching.apply, reducing.repro],
    "Read and compare reports": [diagnosing.show, diagnosing.diff],
    "Run on another machine": [devices.lower, devices.run, diagnosing.analyze],
    "Set up": [backends.doctor, devices.setup, devices.build_runner, backends.check_backend],
}
for _job, _commands in _JOBS.items():
    for _command in _commands:
        _runs_an_export = "context" in inspect.signature(_command).parameters
        _class = commands.TakesACommand if _runs_an_export else commands.Subcommand
        app.command(cls=_class, rich_help_panel=_job)(_command)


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
