"""The flags of a command: those of the table of options, and a few that only the terminal has."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from ettap.options import OPTIONS, Topic

Function = TypeVar("Function", bound=Callable[..., Any])
_VALUE_NAMES = {list[Path]: "<path>", list[str]: "<str>", float: "<float>"}
"""Where typer would show the Python type."""

Model = Annotated[
    str | None,
    Argument(
        help="A recording, a .pt2, or file.py:function that returns (model, inputs). In its place, "
        "end with `-- python export.py`, or any other command that lowers a model."
    ),
]
_of_reports = functools.partial(Option, rich_help_panel=Topic.REPORT)
Json = Annotated[Path | None, _of_reports("--json", help="Write the whole report as JSON.")]
Html = Annotated[Path | None, _of_reports(help="Write the report as a page that works offline.")]
Csv = Annotated[Path | None, _of_reports(help="Write the report's rows as CSV.")]
Markdown = Annotated[Path | None, _of_reports(help="Write the report as Markdown.")]
AllRows = Annotated[
    bool, _of_reports("--all-rows", help="Print every layer's figures, even if all are right.")
]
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
                annotation=Annotated[
                    flag.kind | None,
                    Option(
                        help=flag.help,
                        rich_help_panel=flag.topic,
                        metavar=_VALUE_NAMES.get(flag.kind),
                        **flag.limits,
                    ),
                ],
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
