"""What users have stored opens in every later release. Never regenerate the files in data/."""

from pathlib import Path

import pytest

import ettap
from tests.support.reports import named

pytestmark = pytest.mark.core

V1 = Path(__file__).with_name("data") / "v1"


def test_version_1():
    stored = ettap.Report.load(V1 / "report.json")

    from_dump = ettap.analyze(V1 / "m.etrecord", etdump=V1 / "m.etdp", debug_buffer=V1 / "m.bin")
    from_run = ettap.analyze(V1 / "m.etrecord", outputs=V1 / "m.run")

    for report in (stored, from_dump, from_run):
        assert named(report) == [("last", "backend")]
        assert report.culprits[0].source == "model.py:7"
        assert report.culprits[0].local_sqnr == pytest.approx(
            stored.culprits[0].local_sqnr, abs=0.01
        )
        assert [row.module for row in report.rows] == ["first", "act", "norm", "last"]
