"""`-- COMMAND` in place of a model."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument
from typer.core import TyperCommand

from ettap._files import existing
from ettap._processes import cores, line_of
from ettap.cli import options as o
from ettap.cli import supervisor
from ettap.cli.terminal import errors_reported
from ettap.errors import EttapError
from ettap.options import RULES, Request, listed, refuse_unused
from ettap.workers.pool import LOWERING, warm_up

_KEY = "ettap.command"


def split_off_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """A lone model after `--` is no command: that is how a name that begins with `-` is given."""
    if "--" not in arguments:
        return list(arguments), []
    own, command = arguments[: (at := arguments.index("--"))], arguments[at + 1 :]
    if len(command) == 1 and (command[0].endswith(".pt2") or o.is_reference_to_code(command[0])):
        return list(arguments), []
    return list(own), list(command)


class Subcommand(TyperCommand):
    """Says of a flag that it lacks which other commands have it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # The class is click's, or private to a later typer.
            flag, commands = getattr(error, "option_name", None), ctx.find_root().command.commands
            having = [name for name, command in commands.items() if flag in _flags_of(command)]
            if having and self.name not in having:
                ctx.fail(f"{self.name} has no option {flag}. It is for {listed(*having)}.")
            raise


def _flags_of(command: Any) -> list[str]:
    return [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]


def request_of(command: str, flags: Mapping[str, Any]) -> Request:
    """For a command line that ends with an export command."""
    names = {"dask": "executor"} | {name: name for name in RULES if command in RULES[name].commands}
    given = {names[flag]: value for flag, value in flags.items() if flag in names and value != ()}
    return Request(command, given, "capture")


class TakesACommand(Subcommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, ctx.meta[_KEY] = split_off_command(args)
        return super().parse_args(ctx, own)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


def command_of(context: typer.Context) -> list[str]:
    return list(context.meta.get(_KEY, ()))


@dataclass(frozen=True)
class Given:
    """The model of a command line: its name, or what a command has lowered."""

    model: Any
    status: int = 0
    """Not 0 if the command failed after it had run its program."""

    def case(self, context: typer.Context, *but: str) -> dict[str, Any]:
        """A command's flags are the arguments of its function, name for name."""
        from ettap.cli.loading import load_case

        flags = {k: v for k, v in context.params.items() if k not in ("model", "verbose", *but)}
        for name in flags.keys() & {"inputs", "calibration", "device_outputs", "samples"}:
            flags[name] = list(map(Path, flags[name] or ())) or None
        case = load_case(self.model, **flags)
        case.pop("progress", None)
        return case

    def check(self, is_faulty: bool) -> None:
        """A command may fail in its own check of the program. Then a fault explains that."""
        if self.status and not is_faulty:
            raise EttapError(_failed(self.status) + " No fault of its program explains that.")


def given_model(context: typer.Context, *, builds_with_taps: bool = True) -> Given:
    """Runs the command, if there is one."""
    words, flags = command_of(context), context.params
    if bool(words) == (flags["model"] is not None):
        raise EttapError(
            "Give either a model or a command: `model.pt2`, `package.module:factory`, or "
            "`-- python export.py`. ettap's own options go before `--`."
        )
    if cores() > 1 and flags.get("check_fidelity") is not False:
        warm_up(LOWERING)  # It then imports while this process does.
    if not words:
        return Given(flags["model"])
    refuse_unused(request_of(str(context.command.name), flags))
    for path in (*(flags.get("inputs") or ()), *(flags.get("samples") or ())):
        if not os.path.isdir(path):
            existing(path, "inputs file")
    from ettap.recording.command import Command

    command = Command.of(words)
    from ettap.recording.ahead import Ahead
    from ettap.recording.recording import Captured
    from ettap.recording.watcher import Crash, Watcher

    guard, status = supervisor.guard(Crash), 1
    watcher = Watcher(guard)
    if builds_with_taps:
        chosen = map(flags.get, ("lowering", "method"))
        budget = flags.get("tap_budget") and flags["tap_budget"] * 2**20
        watcher = Ahead(guard, context.with_resource(contextlib.ExitStack()), budget, *chosen)
    with watcher.watching(), contextlib.suppress(Crash):
        status = command.run()
    print(file=sys.stderr)
    captured = Captured(watcher)
    if not status or (watcher.finished and captured.programs[-1] is None):
        return Given(captured)
    if not (watcher.finished and watcher.has_used_the_runtime):
        raise EttapError(_failed(status) + " That was in no step of a lowering; mend it first.")
    return Given(captured, status)


def _failed(status: int) -> str:
    return f"The command failed with exit code {status}."


def apply(
    context: typer.Context,
    fix: Annotated[Path, Argument(help="What `ettap fix --save` wrote.")],
    verbose: o.Verbose = False,
) -> None:
    """Run an export command with a saved fix, so that it writes a mended program.

    Exits as the command does, or with 2 if the fix no longer matches the model.
    """
    with errors_reported(verbose):
        from ettap.report.fix_file import FixFile

        stored = FixFile.load(fix)
        if not (words := command_of(context)):
            raise EttapError(
                f"Give the command: ettap apply {line_of([os.fspath(fix)])} -- COMMAND"
            )
        from ettap.recording.command import Command

        command = Command.of(words)
        from ettap.recording.apply import FixApplier, Refusal

        mender, status = FixApplier(stored), 1
        with mender.watching(), contextlib.suppress(Refusal):
            status = command.run()
        mender.check(status)
    if status == 0:
        parts = [*stored.methods, *["the quantization"] * bool(stored.mixes)]
        said = f"Mended {' and '.join(parts)}." if parts else "Nothing to mend."
        print(said + " The fix was NOT VERIFIED." * (not stored.verified), file=sys.stderr)
    raise typer.Exit(status)
