import json
import math

import pytest
import torch
from torch import nn

import ettap
from tests.support import wrong_cases
from tests.support.nets import Function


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
    assert (data["version"], data["verdict"]) == (1, report.verdict)
    assert report.rows[-1].local_sqnr == math.inf
    assert ettap.Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a whole ettap report"),
        ("[1]", "another kind"),
        ('{"format": "ettap-report", "version": 1}', "not a whole ettap report"),
        ('{"format": "ettap-report", "version": 2}', "Upgrade ettap"),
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
