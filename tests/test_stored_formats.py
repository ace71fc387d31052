"""What users have stored opens in every later release. Never regenerate the files in data/."""

import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import ettap
from ettap.model.mending import mended
from ettap.recording.apply import FixApplier
from ettap.report.fix_file import FixFile
from tests.support.lowering import lower
from tests.support.nets import mlp
from tests.support.reports import named

pytestmark = pytest.mark.core

HAS_THEIR_VERSIONS = list(map(metadata.version, ("executorch", "torch"))) == ["1.6.0", "2.15.0"]


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_a_stored_version(version):
    data = Path(__file__).with_name("data") / version
    stored, record = ettap.Report.load(data / "report.json"), data / "m.etrecord"

    from_dump = ettap.analyze(record, etdump=data / "m.etdp", debug_buffer=data / "m.bin")
    from_run = ettap.analyze(record, outputs=data / "m.run")

    for report in (stored, from_dump, from_run):
        assert named(report) == [("last", "backend")]
        assert report.culprits[0].source == "model.py:7"
        assert report.culprits[0].local_sqnr == pytest.approx(
            stored.culprits[0].local_sqnr, abs=0.01
        )
        assert [row.module for row in report.rows] == ["first", "act", "norm", "last"]


def test_a_stored_report_with_witnesses():
    stored = ettap.Report.load(Path(__file__).with_name("data") / "v5" / "report.json")

    assert named(stored) == [("last", "backend")]
    assert "the outputs are at" in stored.culprits[0].effect and stored.culprits[0].witness


def test_a_stored_record_of_version_5():
    data = Path(__file__).with_name("data") / "v5"

    assert named(ettap.analyze(data / "m.etrecord", outputs=data / "m.run")) == [
        ("last", "backend")
    ]


def test_a_stored_run_and_report_of_emulated_cores():
    data = Path(__file__).with_name("data") / "v6"

    stored = ettap.Report.load(data / "report.json")
    from_run = ettap.analyze(data / "m.etrecord", outputs=data / "m.run")

    assert named(stored) == named(from_run) == [("quiet", "precision")]
    assert stored.culprits[0].cores == ("cortex-a76", "cortex-a710")


def test_a_stored_fix():
    stored = FixFile.load(Path(__file__).with_name("data") / "v1" / "fix.json")

    partitioner = mended(XnnpackPartitioner(), stored.methods["forward"].change)
    with FixApplier(stored).watching():
        applied = lower(*(case := mlp()))

    assert str(partitioner.selector) == "modules('last')"
    assert applied.buffer == lower(*case, [partitioner]).buffer


def test_a_stored_fix_that_names_its_program():
    stored = FixFile.load(Path(__file__).with_name("data") / "v2" / "fix.json")

    partitioner = mended(XnnpackPartitioner(), stored.methods["forward"].change)

    assert (str(partitioner.selector), stored.program[:8]) == ("modules('1')", "cddc357b")


def test_a_stored_fix_with_a_recipe_and_a_report_with_summaries():
    data = Path(__file__).with_name("data") / "v7"

    fix, report = FixFile.load(data / "fix.json"), ettap.Report.load(data / "report.json")

    assert fix.mixes[0].mix.recipe.per_channel
    assert (report.program.delegated, len(report.models["forward"].weights)) == (6, 12)
    assert not ettap.diff(report, report).is_worse


def test_a_stored_recording():
    stored = Path(__file__).with_name("data") / "v1" / "m.ettap"

    report = ettap.diagnose(stored, (torch.randn(1, 3, 8, 8),))

    assert (named(report), report.builds) == ([("1", "backend")], 0)
    if HAS_THEIR_VERSIONS and sys.version_info[:2] == (3, 11):  # Its code needs them.
        assert ettap.fix(stored, trust=True).verified


@pytest.mark.parametrize("stored", ["v1", "v2", "v3"])
def test_a_stored_journal(stored, tmp_path):
    if not HAS_THEIR_VERSIONS:
        pytest.skip("A journal belongs to the versions that made its trials.")
    journal = shutil.copy(Path(__file__).with_name("data") / stored / "journal.jsonl", tmp_path)

    found = ettap.ablate(nn.Sequential(nn.Tanh()).eval(), (torch.ones(2, 3),), journal=journal)

    assert (found.verdict, found.resumed) == ("healthy", 2)
