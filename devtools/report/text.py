"""A report for the terminal. Users' names go in as `Text`, so that they are never markup."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ettap.devtools.report.findings import Culprit, Row, Runs, Shipped

if TYPE_CHECKING:
    from ettap.devtools.report.report import Report

_COLOURS = {"healthy": "green", "faulty": "red", "inconclusive": "yellow"}
_FIDELITY = {
    "bitwise": "the outputs are bitwise equal to the untapped program's",
    "changed": "the taps changed the outputs",
    "unchecked": "the outputs were not compared with an untapped program's",
}
_MOST_ROWS = 24
_MOST_LISTED = 5


def as_text(report: "Report") -> str:
    console = Console(file=(buffer := io.StringIO()), width=120, color_system=None)
    show(report, console)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(report: "Report", console: Console, *, all_rows: bool = False) -> None:
    for part in _parts(report, all_rows):
        # Sentences stay on one line, so that they can be searched for and pasted.
        console.print(part, soft_wrap=isinstance(part, Text))


def _parts(report: "Report", all_rows: bool) -> Iterator[RenderableType]:
    reasons = [
        *map(headline, report.culprits),
        *(cause.message for cause in report.causes),
        *(f"The outputs {problem}." for problem in report.outputs.problems if not report.culprits),
        *report.doubts,
    ] or [f"All {len(report.rows)} observed values match PyTorch within their precision."]
    verdict = Text(f"{report.verdict.upper()}: ", style=f"bold {_COLOURS[report.verdict]}")
    yield verdict + _text(reasons[0], "bold")
    yield from (_text(f"  also: {reason}") for reason in reasons[1:])
    for number, culprit in enumerate(report.culprits, 1):
        yield Text()
        yield from _details(number, culprit)
    yield Text()
    outputs = report.outputs
    score = "" if outputs.score is None else f"; metric {outputs.score:.6g}"
    yield _text(f"Outputs: {decibels(outputs.sqnr)} against PyTorch{score}.")
    yield from (
        _text(f"  The outputs {problem}.") for problem in outputs.problems if report.culprits
    )
    yield _text(
        f"Fidelity: {report.fidelity}; {_FIDELITY[report.fidelity]}. Builds: {report.builds}."
    )
    if report.shipped:
        yield _text(_shipped(report.shipped))
    yield from (_text(f"Note: {note}") for note in report.notes)
    if report.quantization:
        yield _text("Largest quantization losses, against the float model:")
        for loss in report.quantization[:_MOST_LISTED]:
            yield _text(f"  {_name(loss.module)}: {decibels(loss.local_sqnr)}{_range(loss)}")
    if report.unmatched:
        yield _text(f"Not compared ({len(report.unmatched)}):")
        for item in report.unmatched[: None if all_rows else _MOST_LISTED]:
            yield _text(f"  {item.name} in {_name(item.module)}: {item.reason}")
    yield Text()
    yield _table(report.rows, all_rows)


def headline(culprit: Culprit) -> str:
    """For example: layer3.1.conv2, model.py line 88, is computed wrongly by XNNPACK."""
    file, _, line = (culprit.source or "").rpartition(":")
    # A layer of a plain nn.Sequential has no line of the user's, and torch's own tells nothing.
    place = f", {os.path.basename(file)} line {line}," if file and "/torch/nn/" not in file else ""
    return f"{_name(culprit.module)}{place} {culprit.problem}."


def decibels(sqnr: float) -> str:
    if math.isnan(sqnr):
        return "not compared"
    return {math.inf: "exact", -math.inf: "-inf dB"}.get(sqnr, f"{sqnr:.1f} dB")


def _details(number: int, culprit: Culprit) -> Iterator[RenderableType]:
    call = f" in call {culprit.call}" if culprit.call else ""
    yield _text(
        f"{number}. {_name(culprit.module)} ({culprit.kind}): "
        f"local SQNR {decibels(culprit.local_sqnr)}{call}{_range(culprit)}",
        "bold",
    )
    lines = [culprit.source or "", *culprit.arguments[: 2 * _MOST_LISTED]]
    if len(culprit.modules) > 1:
        lines.insert(1, f"its stretch: {', '.join(map(_name, culprit.modules))}")
    if culprit.mismatches:
        lines.append(f"{culprit.mismatched_share:.2%} of the elements mismatch; the first are:")
        lines += [
            f"  {list(item.index)}: expected {item.reference:.7g}, got {item.actual:.7g}"
            for item in culprit.mismatches
        ]
    yield Padding(Group(*map(_text, filter(None, lines))), (0, 0, 0, 3), expand=False)


def _shipped(shipped: Shipped) -> str:
    def tally(runs: Runs | None) -> str:
        if runs is None:
            return "not run"
        return f"wrong in {runs.wrong} of {runs.count} runs, at worst {decibels(runs.sqnr)}"

    host, device = tally(shipped.host), tally(shipped.device)
    return f"The shipped file: on the host {host}; on the device {device}."


def _range(culprit: Culprit) -> str:
    if culprit.range is None:
        return ""
    (low, high), (least, most) = culprit.range.representable, culprit.range.needed
    return (
        f"; its range is [{low:.4g}, {high:.4g}], the float values span [{least:.4g}, {most:.4g}], "
        f"{culprit.range.clipped_share:.1%} are clipped"
    )


def _table(rows: Sequence[Row], all_rows: bool) -> Table:
    def urgency(index: int) -> tuple[bool, float]:
        row = rows[index]
        margin = math.inf if row.local_sqnr == math.inf else row.local_sqnr - row.noise_floor
        return row.status != "wrong", -math.inf if math.isnan(margin) else margin

    shown = sorted(sorted(range(len(rows)), key=urgency)[: None if all_rows else _MOST_ROWS])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title_justify="left")
    if len(shown) < len(rows):
        table.title = f"The {len(shown)} of {len(rows)} rows that are nearest to their noise floor"
    for heading in ("module", "operators", "by"):
        table.add_column(heading, overflow="fold")
    for heading in ("local", "floor", "accumulated"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for row in (rows[index] for index in shown):
        cells = (
            _name(row.module),
            " ".join(op.strip("_").removeprefix("native_").split("_legit")[0] for op in row.ops),
            row.computed_by.removesuffix("Backend"),
            *map(decibels, (row.local_sqnr, row.noise_floor, row.accumulated_sqnr)),
            "" if row.status == "ok" else row.status,
        )
        table.add_row(*map(_text, cells), style="red" if row.status == "wrong" else None)
    return table


def _name(module: str) -> str:
    return module or "(top level)"


def _text(words: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in words), style=style)
