"""The classes of ettap's commands, and how `-- COMMAND` is split off their arguments."""

from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from ettap.cli import options as o
from ettap.options import Topic, listed
from ettap.recording.format import SUFFIX

_KEY = "ettap.command"
_LISTED_LAST = ("force", "verbose", "help")
_NAME_COLUMN = 22
"""A longer name gets a line of its own."""


def split_off_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """A lone model after `--` is no command: that is how a name that begins with `-` is given."""
    if "--" not in arguments:
        return list(arguments), []
    own, command = arguments[: (at := arguments.index("--"))], arguments[at + 1 :]
    is_file = command and command[0].endswith((".pt2", SUFFIX))
    if len(command) == 1 and (is_file or o.is_reference_to_code(command[0])):
        return list(arguments), []
    return list(own), list(command)


class Commands(TyperGroup):
    """`ettap` itself. Its help lists the commands by job, each with its whole first sentence."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        jobs: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            summary = " ".join((command.help or "").split("\n\n")[0].split())
            jobs.setdefault(vars(command)["rich_help_panel"], []).append((name, summary))
        _write_sections(formatter, {**jobs, **flags_by_topic(self, ctx)})


def flags_by_topic(command: Any, ctx: Any) -> dict[str, list[tuple[str, str]]]:
    """Under each heading, how each argument or flag is spelt, and its help."""
    topics: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *Topic)}
    for each in sorted(command.get_params(ctx), key=lambda each: each.name in _LISTED_LAST):
        topic = getattr(each, "rich_help_panel", None) or Topic.COMMON
        is_argument = each.param_type_name == "argument"
        topics["Arguments" if is_argument else topic].append(each.get_help_record(ctx))
    return {str(topic): records for topic, records in topics.items() if records}


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, records in sections.items():
        with formatter.section(heading):
            formatter.write_dl(records, col_max=_NAME_COLUMN)


class Subcommand(TyperCommand):
    """A command whose help is grouped by topic. Of a flag that it lacks, it says who has it."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, flags_by_topic(self, ctx))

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
