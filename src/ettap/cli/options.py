"""The flags of a command: those of the table of options, and a few that only the terminal has."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from ettap.options import OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])

Model = Annotated[
    str | None,
    Argument(
        help="A recording, a .pt2, or package.module:factory that returns (model, inputs[, "
        "options]). Or end with `-- python export.py`, or any other command that lowers a model."
    ),
]
Json = Annotated[Path | None, Option("--json", help="Also write the whole report to this file.")]
Html = Annotated[Path | None, Option(help="Also write it as a page that works offline.")]
Csv = Annotated[Path | None, Option(help="Also write its rows as CSV.")]
Markdown = Annotated[Path | None, Option(help="Also write it as Markdown.")]
AllRows = Annotated[bool, Option("--all-rows", help="Print every observed value.")]
Force = Annotated[bool, Option("--force", help="Replace files that exist.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Show upstream's warnings, and tracebacks.")
]


def with_flags(*names: str) -> Callable[[Function], Function]:
    """Give a command these options, as its `**flags`. By default all that its function takes."""

    def decorate(command: Function) -> Function:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            inspect.Parameter(
                flag.name or name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[flag.kind | None, Option(help=flag.help, **flag.limits)],
            )
            for name, option in OPTIONS.items()
            if (flag := option.flag)
            and (name in names if names else command.__name__ in option.commands)
        ]
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return command

    return decorate


def is_reference_to_code(name: str) -> bool:
    module_name, _, attribute = name.rpartition(":")
    return bool(module_name) and attribute.isidentifier() and not os.path.exists(name)
