"""The result of `ettap.diff`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields

from rich.console import RenderableType

from ettap._files import StrPath, write_text
from ettap.report.changes import Change, Figure, LayerChange
from ettap.report.tables import Table, as_csv, markdown_text
from ettap.report.text import MARKDOWN_MARK, as_text, plain
from ettap.report.types import Verdict
from ettap.report.words import decibels, listed, place_of

_ORDER: tuple[Change, ...] = ("worse", "unknown", "better", "differs", "added", "removed", "same")


def worst_first(layers: list[LayerChange]) -> list[LayerChange]:
    def rank(layer: LayerChange) -> tuple[int, float]:
        return _ORDER.index(layer.change), (layer.after or 0) if layer.change == "worse" else 0

    return sorted(layers, key=rank)


@dataclass(frozen=True, repr=False)
class Diff:
    """The comparison of two reports, recordings or programs. Print it to read it."""

    figures: list[Figure]
    """Of the whole model: its score, outputs, share delegated, size and the like."""
    layers: list[LayerChange]
    """Each module of either report, the worst change first. Bare programs have none."""
    verdicts: tuple[Verdict, Verdict] | None = None
    outputs: tuple[float, float] | None = None
    """The SQNR of each report's outputs."""

    @property
    def worse(self) -> list[LayerChange]:
        return [layer for layer in self.layers if layer.change == "worse"]

    @property
    def is_worse(self) -> bool:
        """Whether any figure or layer got worse."""
        return bool(self.worse or self._named("worse"))

    @property
    def is_unsure(self) -> bool:
        """Whether the second is inconclusive, or something could not be compared."""
        return bool(
            self._named("unknown") or (self.verdicts and self.verdicts[1] == "inconclusive")
        )

    def _named(self, change: Change) -> list[str]:
        return [figure.name for figure in self.figures if figure.change == change]

    def __repr__(self) -> str:
        return as_text(self.parts())

    def parts(self) -> Iterator[RenderableType]:
        yield plain(self._summary(), "bold")
        for table in self._tables():
            yield from (plain(""), table.for_terminal())

    def to_csv(self, path: StrPath) -> None:
        """The layers; or of bare programs, the figures."""
        headings = [field.name for field in fields(LayerChange)]
        figures = ({"method": "", "module": f.name, **asdict(f)} for f in self.figures)
        write_text(path, as_csv(headings, map(asdict, self.layers) if self.verdicts else figures))

    def to_markdown(self, path: StrPath) -> None:
        parts = [markdown_text(self._summary()), *(table.as_markdown() for table in self._tables())]
        write_text(path, "\n\n".join([*parts, MARKDOWN_MARK]) + "\n")

    def _summary(self) -> str:
        head = "WORSE" if self.is_worse else "NOT SURE" if self.is_unsure else "NO WORSE"
        parts = [f"{len(self.worse)} of {len(self.layers)} layers got worse."] * bool(self.verdicts)
        words: dict[Change, str] = {
            "worse": "Worse",
            "unknown": "Not compared",
            "differs": "Changed",
        }
        parts += [
            f"{word}: {listed(names)}." for k, word in words.items() if (names := self._named(k))
        ]
        return f"{head}: {' '.join(parts) or 'nothing differs by more than rounding.'}"

    def _tables(self) -> Iterator[Table]:
        lines = [(f.name, f.change, f.before, f.after, f.note) for f in self.figures]
        marked = [figure.change == "worse" for figure in self.figures]
        yield Table(("", "change", "before", "after", ""), lines, range(0), marked)
        changed = [layer for layer in self.layers if layer.change != "same"]
        rows = [
            (
                place_of(layer.method, layer.module),
                layer.change,
                *("" if sqnr is None else decibels(sqnr) for sqnr in (layer.before, layer.after)),
                layer.note,
            )
            for layer in changed
        ]
        if rows:
            marked = [layer.change == "worse" for layer in changed]
            yield Table(("module", "change", "before", "after", ""), rows, range(2, 4), marked)
