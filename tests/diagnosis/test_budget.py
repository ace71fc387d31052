"""Memory: the budget for taps, lazy reading, and the stated limits."""

import os
import re
import weakref

import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import _limits
from ettap.targets.tensor_file import TensorFile
from tests.support.lowering import lower, tapping
from tests.support.nets import Function, mlp
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.slow

VALUE = 8 * 16 * 4


def deep(blocks=8):
    def block():
        def forward(self, x):
            return x + self.down(self.up(x).erf())  # erf is portable.

        return Function(forward, up=nn.Linear(16, 16), down=nn.Linear(16, 16))

    return nn.Sequential(*(block() for _ in range(blocks))).eval(), (torch.randn(8, 16),)


def test_past_the_budget_the_residual_sums_are_what_is_kept():
    report = ettap.diagnose(*deep(), tap_budget=8 * VALUE, check_fidelity=False)

    assert_healthy(report)
    assert [row.ops[-1] for row in report.rows if len(row.ops) > 1] == ["add"] * 7
    assert re.search("thinned evenly to [4-8] of 31", report.notes[0])


@pytest.mark.parametrize(("values", "most_builds"), [(8, 2), (2, 5)])
def test_the_suspect_region_is_tapped_closely_afterwards(values, most_builds):
    with planted(Fault("5.up")):
        report = ettap.diagnose(*deep(), tap_budget=values * VALUE, check_fidelity=False)

    assert (named(report), report.culprits[0].modules) == ([("5.up", "backend")], ("5.up",))
    assert 2 <= report.builds <= most_builds
    assert len(report.rows) <= max(values, 3) + 1


def test_thinned_taps_do_not_vouch_for_a_coarse_model():
    model, (x,) = deep(3)

    report = ettap.diagnose(model.half(), (x.half(),), tap_budget=VALUE, check_fidelity=False)

    assert (report.verdict, report.culprits) == ("inconclusive", [])
    assert "Raise tap_budget" in report.doubts[0]


def test_the_wrapper_says_when_it_thins():
    inner = tapping().inner

    with pytest.warns(ettap.EttapWarning, match="thinned evenly"):
        lower(*deep(2), [ettap.TappingPartitioner(inner, tap_budget=2 * VALUE)])


def test_few_observed_tensors_are_in_memory_at_once(monkeypatch):
    alive, most, make_reader = weakref.WeakSet(), [0], TensorFile.reader

    def reader(self, *args, **kwargs):
        def read():
            alive.add((tensor := make_reader(self, *args, **kwargs)()).untyped_storage())
            most[0] = max(most[0], len(alive))
            return tensor

        return read

    monkeypatch.setattr(TensorFile, "reader", reader)

    report = ettap.diagnose(*deep(), check_fidelity=False)

    assert len(report.rows) == 32
    assert 2 <= most[0] <= 8


@pytest.mark.parametrize("limit", ["NODES", "TAPS", "CALLS"])
def test_past_a_limit_the_model_is_refused(limit):
    stated = getattr(_limits, limit)
    most = stated.most
    model, inputs = mlp()
    object.__setattr__(stated, "most", 1)
    try:
        with pytest.raises(ettap.EttapError, match=f"{limit.lower()}, and the limit is 1\\."):
            ettap.diagnose(model, [inputs, inputs])
    finally:
        object.__setattr__(stated, "most", most)


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 65 * 2**30)

    for read in (ettap.Report.load, ettap.diagnose, lambda path: ettap.run(path, ())):
        with pytest.raises(ettap.EttapError, match="bytes, and the limit is"):
            read(tmp_path / "huge")
