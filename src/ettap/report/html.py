"""A report as one page. The verdict is plain HTML; page/report.js draws the rest from JSON."""

import html
import json
import math
from dataclasses import asdict
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import pydantic

from ettap.report import language, words
from ettap.report.blocks import grouped_rows
from ettap.report.types import Row

if TYPE_CHECKING:
    from ettap.report.report import Report

_MOST_LOSSES = 24
_ROWS = pydantic.TypeAdapter(list[Row], config=pydantic.ConfigDict(ser_json_inf_nan="strings"))


def page(report: "Report") -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    def source(name: str) -> str:
        return (files("ettap.report") / "page" / name).read_text(encoding="utf-8")

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source("report.html")).render(
        verdict=report.verdict,
        reasons=words.reasons(report),
        culprits=words.findings(report),
        legend=words.LEGEND,
        facts=[*words.facts(report), *words.details(report)],
        heat_map=report.language and report.language.parts and language.heat_map(report.language),
        data=_data(report) if report.rows else None,
        style=source("report.css"),
        scripts=[get_plotlyjs(), *map(source, ("charts.js", "accuracy.js", "report.js"))]
        if report.rows
        else [],
    )


def in_a_frame(document: str) -> str:
    """A frame keeps the page's styles and scripts apart from a notebook's."""
    return (
        '<iframe title="ettap report" sandbox="allow-scripts" '
        f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(document)}"></iframe>'
    )


def _data(report: "Report") -> dict[str, Any]:
    rows = json.loads(_ROWS.dump_json(report.rows))
    for shown, row in zip(rows, report.rows, strict=True):
        place = words.place_of(row.method, row.module)
        shown |= {"place": place, "ops": words.operators(row), "by": row.by}
    position = {id(row): index for index, row in enumerate(report.rows)}
    groups = [
        [position[id(group.worst)], words.place_of(group.worst.method, group.module), group.size]
        for group in grouped_rows(report.rows)
    ]
    names = [(culprit.method, culprit.node) for culprit in report.culprits[:1]]
    first = (i for i, row in enumerate(report.rows) if (row.method, row.name) in names)
    return {"rows": rows, "groups": groups, "first": next(first, None), **_accuracy(report)}


def _accuracy(report: "Report") -> dict[str, Any]:
    """For page/accuracy.js. JSON has no infinity."""

    def shown(sqnr: float | None) -> float | None:
        return None if sqnr is None or math.isnan(sqnr) else max(-20.0, min(sqnr, 100.0))

    losses = [
        {
            "place": words.full_name(loss),
            "words": words.harm_of(loss),
            "sqnr": list(map(shown, (harm.sqnr, harm.weights, harm.activations))),
            "range": asdict(loss.range) if loss.range and loss.range.counts else None,
        }
        for loss in report.quantization[:_MOST_LOSSES]
        if (harm := loss.harm)
    ]
    return {"losses": losses, "curve": [step for step in report.curve if math.isfinite(step.score)]}
