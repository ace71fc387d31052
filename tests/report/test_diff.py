import subprocess
import sys

import pytest

import ettap
from tests.support.reports import made_up_report, made_up_row
from tests.test_cli import command


def changes(before, after):
    found = ettap.diff(made_up_report(before), made_up_report(after))
    return {layer.module: layer.change for layer in found.layers}


def test_rounding_is_no_change_and_a_fault_is():
    before = [
        made_up_row("a", 140.0),
        made_up_row("b"),
        made_up_row("c", 9.0),
        made_up_row("d", 9.0),
    ]
    after = [
        made_up_row("a", 100.0),
        made_up_row("b", 40.0),
        made_up_row("c"),
        made_up_row("d", 1.0),
    ]

    assert changes(before, after) == {"a": "same", "b": "worse", "c": "better", "d": "worse"}


def test_recipes_and_precisions_are_compared_by_what_they_lose():
    before = [made_up_row(name, reference_sqnr=35.0) for name in "ab"] + [made_up_row("c")]
    after = [
        made_up_row("a", reference_sqnr=34.0),
        made_up_row("b", reference_sqnr=20.0),
        made_up_row("c", 60.0, status="ok", precision="fp16"),
        made_up_row("d"),
    ]

    assert changes(before, after) == {"a": "same", "b": "worse", "c": "worse", "d": "added"}


def test_reports_of_different_models_are_refused():
    with pytest.raises(ettap.EttapError, match="no module in common"):
        changes([made_up_row("a")], [made_up_row("b")])


def test_the_exit_code_and_the_files_of_the_command(tmp_path):
    good, bad, table = (tmp_path / name for name in ("good.json", "bad.json", "d.csv"))
    made_up_report([made_up_row("a")]).to_json(good)
    made_up_report([made_up_row("a", 3.0)]).to_json(bad)

    assert command("diff", bad, good, "--csv", table).exit_code == 0
    assert command("diff", good, bad, "--csv", table).stdout.startswith("WORSE: 1 of 1 layers")
    assert "now at fault" in table.read_text()
    refused = command("diff", good, bad, "--markdown", good)
    assert (refused.exit_code, ettap.Report.load(good).verdict) == (2, "healthy")
    script = "import sys; sys.modules['torch'] = None; from ettap.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "diff", good, bad], capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
