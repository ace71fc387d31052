"""One report from those of several emulated cores. It is as bad as the worst of them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from ettap.judge.status import SEVERITY
from ettap.judge.verdict import VERDICTS, combined
from ettap.report.report import Report
from ettap.report.types import OutputsOnCore, Row, RowOnCore
from ettap.report.words import listed

Item = TypeVar("Item")


def worst_core(reports: Mapping[str, Report]) -> str:
    def badness(core: str) -> tuple[int, float]:
        report = reports[core]
        sqnr = -math.inf if report.failure else report.outputs.sqnr
        return VERDICTS.index(report.verdict), -sqnr

    return max(reports, key=badness)


def across_cores(reports: Mapping[str, Report]) -> Report:
    def on_which(
        of: Callable[[Report], Iterable[Item]], key: Callable[[Item], Hashable] = lambda item: item
    ) -> list[tuple[Item, tuple[str, ...]]]:
        """Each item once, as the worst core has it, with the cores that have it."""
        keys = {core: set(map(key, of(report))) for core, report in reports.items()}
        first = dict[Hashable, Item]()
        for item in (item for report in (worst, *reports.values()) for item in of(report)):
            first.setdefault(key(item), item)
        return [(item, tuple(c for c in keys if k in keys[c])) for k, item in first.items()]

    def said(text: str, cores: tuple[str, ...]) -> str:
        return text if len(cores) == len(reports) else f"On the {listed(cores)}: {text}"

    worst, together = reports[worst_core(reports)], combined(dict(reports))
    culprits = on_which(lambda r: r.culprits, lambda c: (c.method, c.module, c.node, c.kind))
    return replace(
        worst,
        fidelity=together.fidelity,
        builds=together.builds,
        loss=together.loss,
        culprits=[replace(culprit, cores=cores) for culprit, cores in culprits],
        causes=[replace(c, message=said(c.message, on)) for c, on in on_which(lambda r: r.causes)],
        doubts=[said(*doubt) for doubt in on_which(lambda r: r.doubts)],
        rows=_side_by_side(reports),
        cores=tuple(OutputsOnCore(core, r.verdict, r.outputs.sqnr) for core, r in reports.items()),
    )


def _side_by_side(reports: Mapping[str, Report]) -> list[Row]:
    """Each row is that of its worst core. One on which closer taps were needed has most rows."""
    by_name = {c: {(row.method, row.name): row for row in r.rows} for c, r in reports.items()}
    names = (name for rows in sorted(by_name.values(), key=len, reverse=True) for name in rows)
    rows = []
    for name in dict.fromkeys(names):
        each = {core: own[name] for core, own in by_name.items() if name in own}
        worst = max(each.values(), key=lambda row: (SEVERITY.index(row.status), -row.local_sqnr))
        cores = tuple(RowOnCore(core, row.status, row.local_sqnr) for core, row in each.items())
        rows.append(replace(worst, cores=cores))
    return rows
