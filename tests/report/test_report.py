import csv
import json
import math
from pathlib import Path

import jsonschema
import markdown_it
import pytest
import torch
from torch import nn

import ettap
from ettap.report.schema import report_schema
from tests.support import wrong_cases
from tests.support.nets import Function
from tests.support.reports import HOSTILE, made_up_report, made_up_row

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def report():
    torch.manual_seed(0)
    model, inputs = wrong_cases.wrong_axis()
    model.add_module("[bold]x[/]\x1b[2J", nn.Tanh())
    model.add_module("mask", Function(lambda self, x: x > 99))
    return ettap.diagnose(model, inputs, check_fidelity=False)


def test_json_is_strict_and_comes_back_whole(report, tmp_path):
    report.to_json(tmp_path / "r.json")

    data = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (data["version"], data["verdict"]) == (5, report.verdict)
    assert report.rows[-1].local_sqnr == math.inf
    assert ettap.Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a whole ettap report"),
        ("[1]", "another kind"),
        ('{"format": "ettap-report", "version": 1}', "not a whole ettap report"),
        ('{"format": "ettap-report", "version": 6}', "Upgrade ettap"),
    ],
)
def test_a_file_that_is_no_report_is_refused(text, message, tmp_path):
    (tmp_path / "r.json").write_text(text)

    with pytest.raises(ettap.EttapError, match=message):
        ettap.Report.load(tmp_path / "r.json")


def test_the_dataframe_has_a_line_for_each_row(report):
    table = report.to_dataframe()

    assert list(table.module) == [row.module for row in report.rows]
    assert list(table.local_sqnr) == [row.local_sqnr for row in report.rows]
    assert {"accumulated_sqnr", "local_max_abs", "local_cosine", "local_steps"} <= set(table)


def test_the_verdict_comes_first_and_names_stay_text(report):
    text = str(report)

    assert text.startswith(f"{report.verdict.upper()}: ")
    assert r"[bold]x[/]\x1b[2J" in text


def test_the_published_schema_is_current_and_fits_new_and_stored_reports(report, tmp_path):
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    report.to_json(tmp_path / "r.json")

    assert schema == report_schema()
    for path in (tmp_path / "r.json", *ROOT.glob("tests/data/*/report.json")):
        jsonschema.validate(data := json.loads(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data | {"outputs": {"sqnr": "loud"}}, schema)


def test_a_rows_detail_is_that_of_its_tensors():
    from ettap.eager.detail import detail_of

    reference = torch.linspace(0, 1, 2 * 130 * 3).view(2, 130, 3)
    actual = reference.clone()
    actual[1, 7, 2], actual[0, 129, 0] = 2.0, torch.nan

    detail = detail_of(reference=reference, actual=actual, channel_axis=1)

    assert [item.index for item in detail.worst] == [(0, 129, 0), (1, 7, 2)]
    assert (detail.low, detail.high, detail.channels_per_bar) == (0, 2, 3)
    assert {bar: error for bar, error in enumerate(detail.channel_errors) if error} == {
        2: 1.47,
        43: math.inf,
    }
    assert (sum(detail.reference_counts), sum(detail.actual_counts)) == (780, 779)


def test_repeated_blocks_read_as_one():
    def sqnr(block, layer):
        return 20.0 if (block, layer) == (17, "mlp.2") or layer == "norm" else 130.0 - block

    layers = ("norm", "mlp.0", "mlp.2")
    rows = [made_up_row(f"layers.{b}.{x}", sqnr(b, x)) for b in range(30) for x in layers]

    lines = str(made_up_report(rows)).splitlines()

    assert lines[0] == "FAULTY: layers.{0-29}.norm is wrong. The same goes for layers.17.mlp.2."
    assert [(line.split()[0], line.split()[3]) for line in lines[-5:-1]] == [
        ("layers.{0-29}.norm", "20.0"),
        ("layers.{0-29}.mlp.0", "101.0"),
        ("layers.{0-16,18-29}.mlp.2", "101.0"),
        ("layers.17.mlp.2", "20.0"),
    ]
    assert lines[-1].startswith("SQNR, higher is better. local:")


def test_names_stay_text_in_csv_and_markdown(tmp_path):
    bad = made_up_report([made_up_row(name, -3.0) for name in HOSTILE])
    good = made_up_report([made_up_row(name) for name in HOSTILE])

    for result in (bad, ettap.diff(good, bad)):
        result.to_csv(tmp_path / "r.csv")
        result.to_markdown(tmp_path / "r.md")

        with open(tmp_path / "r.csv", newline="") as file:
            lines = list(csv.DictReader(file))
        assert [line["module"] for line in lines] == [HOSTILE[0], "'=cmd()", HOSTILE[2]]
        assert "-3.0" in lines[0].values()
        page = (
            markdown_it.MarkdownIt("commonmark")
            .enable("table")
            .render((tmp_path / "r.md").read_text())
        )
        assert not any(tag in page for tag in ("<script", "<img", "<a "))
        assert "<td>a|b`c` &lt;img src=x&gt; [d](e)</td>" in page
