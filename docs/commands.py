"""Prints commands.md, the reference of every command and flag, from the command line itself."""

from collections.abc import Iterator
from typing import Any

import typer

from ettap.cli import app
from ettap.cli.commands import flags_by_topic
from ettap.options import Topic

INTRODUCTION = """# Commands

<!-- Made by commands.py. Change the help texts in the source, and not this file. -->

`ettap COMMAND --help` prints the same. Each command is listed with the flags that only it has;
[shared flags](#shared-flags) follow. The exit codes are 0 for healthy, 1 for faulty, 2 for bad
input, usage or set-up, and 3 for inconclusive. `ettap --version` prints the version."""


def row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def blocks() -> Iterator[str]:
    """The page's paragraphs, headings and tables."""
    group: Any = typer.main.get_command(app)
    contexts = {name: each.context_class(each) for name, each in group.commands.items()}
    having: dict[tuple[str, str, str], list[str]] = {}
    for name, context in contexts.items():
        for topic, flags in flags_by_topic(context.command, context).items():
            for spelling, text in flags:
                having.setdefault((topic, spelling, text), []).append(name)
    shared = {flag for flag, names in having.items() if len(names) > 1 and flag[0] != "Arguments"}

    yield INTRODUCTION
    for name, context in contexts.items():
        yield f"## {name}"
        yield f"`ettap {name} {' '.join(context.command.collect_usage_pieces(context))}`"
        yield context.command.help
        own = [flag for flag, names in having.items() if name in names and flag not in shared]
        if rows := [row(f"`{spelling}`", text) for _, spelling, text in own]:
            yield "\n".join([row("Argument or flag", "Meaning"), "|---|---|", *rows])
    yield "## Shared flags"
    for topic in Topic:
        rows = [
            row(f"`{flag[1]}`", flag[2], "all" if names == [*contexts] else ", ".join(names))
            for flag, names in having.items()
            if flag in shared and flag[0] == topic
        ]
        if rows:
            yield f"### {topic}"
            yield "\n".join([row("Flag", "Meaning", "Commands"), "|---|---|---|", *rows])


if __name__ == "__main__":
    print("\n\n".join(blocks()))
