"""A report for the terminal, and as Markdown. Users' names are never markup in either."""

import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.text import Text

from ettap.report import words
from ettap.report.tables import fenced, markdown_text, table_of

if TYPE_CHECKING:
    from ettap.report.report import Report

MARKDOWN_MARK = "<!-- Written by ettap. -->"
_ON_REQUEST = "For each layer's figures, add --all-rows; in Python, print report.in_full()."
_COLOURS = {"healthy": "green", "faulty": "red", "inconclusive": "yellow"}


def show(parts: Iterable[RenderableType], console: Console) -> None:
    for part in parts:
        # Sentences stay on one line, so that they can be searched for and pasted.
        console.print(part, soft_wrap=isinstance(part, Text))


def as_text(parts: Iterable[RenderableType]) -> str:
    show(parts, Console(file=(buffer := io.StringIO()), width=120, color_system=None))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def plain(sentence: str, style: str = "") -> Text:
    return Text(words.printable(sentence), style=style)


def report_parts(report: "Report", *, all_rows: bool = False) -> Iterator[RenderableType]:
    first, *others = words.reasons(report)
    verdict = Text(f"{report.verdict.upper()}: ", style=f"bold {_COLOURS[report.verdict]}")
    yield verdict + plain(first, "bold")
    yield from (plain(f"  also: {reason}") for reason in others)
    for number, (title, lines) in enumerate(words.findings(report), 1):
        yield from (Text(), plain(f"{number}. {title}", "bold"))
        yield from (plain(f"   {line}") for line in lines)
    yield Text()
    yield from map(plain, words.facts(report))
    if report.verdict == "healthy" and not all_rows:
        yield plain(_ON_REQUEST, "dim")
        return
    yield from map(plain, words.details(report, in_full=all_rows))
    if report.rows:
        yield from (Text(), table_of(report.rows, all_rows=all_rows).for_terminal())
        yield plain(words.legend(report), "dim")


def report_markdown(report: "Report") -> str:
    first, *others = map(markdown_text, words.reasons(report))
    parts = [f"**{report.verdict.upper()}:** {first}", *(f"Also: {other}" for other in others)]
    for number, (title, lines) in enumerate(words.findings(report), 1):
        parts.append(f"### {number}. {markdown_text(title)}")
        parts.append(fenced("\n".join(map(words.printable, lines))))
    facts = (*words.facts(report), *words.details(report))
    parts.append(fenced("\n".join(map(words.printable, facts))))
    if report.rows:
        parts += table_of(report.rows, all_rows=False).as_markdown(), words.legend(report)
    return "\n\n".join([*parts, MARKDOWN_MARK]) + "\n"
