"""Which layers got worse from one report to another."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Literal

from rich.console import RenderableType

from ettap._files import StrPath, write_text
from ettap.errors import EttapError
from ettap.report.report import Report
from ettap.report.tables import Table, as_csv, markdown_text
from ettap.report.text import MARKDOWN_MARK, as_text, plain
from ettap.report.types import Verdict
from ettap.report.words import decibels, place_of

# Above this, which is near fp32's noise floor, one error is as good as another.
_AS_GOOD_AS_EXACT_DB = 80.0

Change = Literal["worse", "better", "same", "added", "removed"]
_ORDER: tuple[Change, ...] = ("worse", "better", "added", "removed", "same")


@dataclass(frozen=True)
class LayerChange:
    """How one layer has changed from one report to the other."""

    method: str
    module: str
    change: Change
    before: float | None
    """Its worst SQNR: local, or against the float model if that is lower."""
    after: float | None
    note: str


@dataclass(frozen=True, repr=False)
class Diff:
    """The comparison of two reports. Print it to read it."""

    verdicts: tuple[Verdict, Verdict]
    outputs: tuple[float, float]
    """Their SQNR, before and after."""
    layers: list[LayerChange]
    """Each module of either report, the worst change first."""

    @property
    def worse(self) -> list[LayerChange]:
        return [layer for layer in self.layers if layer.change == "worse"]

    @property
    def is_worse(self) -> bool:
        """Whether a layer got worse, or the verdict has become "faulty"."""
        return bool(self.worse) or self.verdicts[0] != self.verdicts[1] == "faulty"

    def __repr__(self) -> str:
        return as_text(self.parts())

    def parts(self) -> Iterator[RenderableType]:
        yield plain(self._summary(), "bold")
        if (table := self._table()).lines:
            yield from (plain(""), table.for_terminal())

    def to_csv(self, path: StrPath) -> None:
        headings = [field.name for field in fields(LayerChange)]
        write_text(path, as_csv(headings, map(asdict, self.layers)))

    def to_markdown(self, path: StrPath) -> None:
        table = self._table()
        parts = [markdown_text(self._summary()), *[table.as_markdown()] * bool(table.lines)]
        write_text(path, "\n\n".join([*parts, MARKDOWN_MARK]) + "\n")

    def _summary(self) -> str:
        return (
            f"{'WORSE' if self.is_worse else 'NO WORSE'}: {len(self.worse)} of {len(self.layers)} "
            f"layers got worse. Verdict: {', then '.join(self.verdicts)}. "
            f"Outputs: {', then '.join(map(decibels, self.outputs))}."
        )

    def _table(self) -> Table:
        changed = [layer for layer in self.layers if layer.change != "same"]
        lines = [
            (
                place_of(layer.method, layer.module),
                layer.change,
                *("" if sqnr is None else decibels(sqnr) for sqnr in (layer.before, layer.after)),
                layer.note,
            )
            for layer in changed
        ]
        marked = [layer.change == "worse" for layer in changed]
        return Table(("module", "change", "before", "after", ""), lines, range(2, 4), marked)


@dataclass
class _Layer:
    """One module's figures in one report."""

    local: float = math.inf
    reference: float = math.inf
    at_fault: bool = False
    precisions: frozenset[str] = frozenset()

    @property
    def sqnr(self) -> float:
        return min(self.local, self.reference)


def diff_of(old: Report, new: Report, threshold: float) -> Diff:
    earlier, later = _layers(old), _layers(new)
    if old.rows and new.rows and earlier.keys().isdisjoint(later):
        raise EttapError("The two reports have no module in common. Give two of the same model.")
    changes = [
        _compared(key, earlier.get(key), later.get(key), threshold) for key in earlier | later
    ]
    changes.sort(
        key=lambda c: (
            _ORDER.index(c.change),
            c.after if c.after is not None and c.change == "worse" else 0,
        )
    )
    return Diff((old.verdict, new.verdict), (old.outputs.sqnr, new.outputs.sqnr), changes)


def _layers(report: Report) -> dict[tuple[str, str], _Layer]:
    layers: dict[tuple[str, str], _Layer] = {}
    for row in report.rows:
        layer = layers.setdefault((row.method, row.module), _Layer())
        layer.precisions |= {row.precision}
        if row.status in ("ok", "wrong", "imprecise", "unjudged"):  # Errors of the layer's own.
            layer.local = min(layer.local, row.local_sqnr)
            if row.reference_sqnr is not None:
                layer.reference = min(layer.reference, row.reference_sqnr)
    for culprit in report.culprits:
        layer = layers.setdefault((culprit.method, culprit.module), _Layer())
        layer.at_fault = True
        if culprit.kind != "quantization":
            sqnr = -math.inf if math.isnan(culprit.local_sqnr) else culprit.local_sqnr
            layer.local = min(layer.local, sqnr)
    return layers


def _compared(
    key: tuple[str, str], old: _Layer | None, new: _Layer | None, threshold: float
) -> LayerChange:
    change: Change
    note = ""
    if new and new.at_fault and not (old and old.at_fault):
        change, note = "worse", "now at fault"
    elif old is None or new is None:
        change = "added" if old is None else "removed"
    elif old.at_fault and not new.at_fault:
        change, note = "better", "no longer at fault"
    else:
        if old.precisions != new.precisions:
            note = ", then ".join(" / ".join(sorted(x.precisions)) for x in (old, new))
        counts = (x.sqnr if note or new.at_fault else x.reference for x in (old, new))
        was, now = (min(sqnr, _AS_GOOD_AS_EXACT_DB) for sqnr in counts)
        change = "worse" if was - now > threshold else "better" if now - was > threshold else "same"
    return LayerChange(*key, change, old.sqnr if old else None, new.sqnr if new else None, note)
