"""The classes of ettap's commands, and how `-- COMMAND` is split off their arguments."""

from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from ettap.cli import options as o
from ettap.options import listed
from ettap.recording.format import SUFFIX

_KEY = "ettap.command"


def split_off_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """A lone model after `--` is no command: that is how a name that begins with `-` is given."""
    if "--" not in arguments:
        return list(arguments), []
    own, command = arguments[: (at := arguments.index("--"))], arguments[at + 1 :]
    is_file = command and command[0].endswith((".pt2", SUFFIX))
    if len(command) == 1 and (is_file or o.is_reference_to_code(command[0])):
        return list(arguments), []
    return list(own), list(command)


class Subcommand(TyperCommand):
    """A command that says of a flag that it lacks which other commands have it."""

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


class TakesACommand(Subcommand):
    """A command that may end with `--` and the user's own."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, ctx.meta[_KEY] = split_off_command(args)
        return super().parse_args(ctx, own)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


def command_of(context: typer.Context) -> list[str]:
    return list(context.meta.get(_KEY, ()))
