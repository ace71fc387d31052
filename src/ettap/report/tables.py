"""Tables of text, and their forms. In each, a user's name stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box, table
from rich.text import Text

from ettap.report.blocks import Group, grouped_rows, margin
from ettap.report.types import Row
from ettap.report.words import decibels, operators, place_of, printable

_MOST_LINES = 32
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")


@dataclass(frozen=True)
class Table:
    """Rows of text, for the terminal or for Markdown."""

    headings: Sequence[str]
    lines: Sequence[Sequence[str]]
    numbers: range
    """The columns that hold figures."""
    marked: Sequence[bool]
    caption: str = ""

    def for_terminal(self) -> table.Table:
        shown = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        shown.title, shown.title_justify = self.caption or None, "left"
        for index, heading in enumerate(self.headings):
            is_name = index < self.numbers.start or not self.numbers
            justify: Any = "right" if index in self.numbers else "left"
            shown.add_column(heading, justify=justify, overflow="fold", no_wrap=not is_name)
        for line, is_marked in zip(self.lines, self.marked, strict=True):
            cells = (Text(printable(cell)) for cell in line)
            shown.add_row(*cells, style="red" if is_marked else None)
        return shown

    def as_markdown(self) -> str:
        rule = ["--:" if index in self.numbers else "---" for index in range(len(self.headings))]
        lines = [self.headings, rule, *(list(map(markdown_text, line)) for line in self.lines)]
        caption = f"{self.caption}.\n\n" if self.caption else ""
        return caption + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table_of(rows: Sequence[Row], *, all_rows: bool) -> Table:
    """A long one has a line for each layer of a repeated block, and keeps the most doubtful."""
    groups = [Group(row.module, row, 1) for row in rows]
    caption = ""
    if not all_rows and len(rows) > _MOST_LINES:
        groups = grouped_rows(rows)
        caption = f"{len(rows)} rows; a line shows the worst of its module, in all repeated blocks"
        if len(groups) > _MOST_LINES:
            caption += f". These {_MOST_LINES} of {len(groups)} are nearest to their noise floor"
            urgent = sorted(
                groups,
                key=lambda g: (g.worst.status != "wrong", g.worst.status == "ok", margin(g.worst)),
            )
            kept = set(map(id, urgent[:_MOST_LINES]))
            groups = [group for group in groups if id(group) in kept]
    cores = [each.core for each in max((row.cores for row in rows), key=len, default=())]
    lines = [
        (
            place_of(row.method, group.module),
            operators(row),
            row.by,
            *_figures(row, cores),
        )
        for group in groups
        for row in [group.worst]
    ]
    headings = ("module", "operators", "by", *(cores or ("local", "floor", "accumulated", "")))
    return Table(headings, lines, range(3, 6), [g.worst.status == "wrong" for g in groups], caption)


def _figures(row: Row, cores: Sequence[str]) -> list[str]:
    def mark(status: str) -> str:
        return "" if status == "ok" else status

    if not cores:
        figures = row.local_sqnr, row.noise_floor, row.accumulated_sqnr
        return [*map(decibels, figures), mark(row.status)]
    cells = {on.core: f"{mark(on.status)} {decibels(on.local_sqnr)}".strip() for on in row.cores}
    return [cells.get(core, "") for core in cores]


def markdown_text(words: str) -> str:
    return _MARKUP.sub(lambda found: f"\\{found[0]}", printable(words))


def fenced(text: str) -> str:
    """A Markdown code block that nothing in `text` can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def as_csv(headings: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe. Numbers stay numbers."""

    def cell(value: Any) -> Any:
        value = " ".join(map(str, value)) if isinstance(value, tuple) else value
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([headings, *([cell(record[name]) for name in headings] for record in records)])
    return text.getvalue()
