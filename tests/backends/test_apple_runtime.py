"""Core ML's own runtime, where the machine has it."""

import sys

import pytest

import ettap
from benchmarks.faults import Fault, planted
from tests.support.nets import mlp
from tests.support.reports import named

pytestmark = [
    pytest.mark.backends,
    pytest.mark.skipif(sys.platform != "darwin", reason="Only macOS has Core ML."),
]


def test_a_healthy_model_in_a_diagnosis_and_in_trials():
    report = ettap.diagnose(*mlp(), backend="coreml", simulate=False)
    found = ettap.ablate(*mlp(), backend="coreml", simulate=False)

    assert (report.verdict, report.simulated) == ("healthy", False)
    assert found.verdict != "faulty"


def test_a_planted_fault():
    with planted(Fault("first", size=0.1), backend="coreml"):
        report = ettap.diagnose(*mlp(), backend="coreml", simulate=False)

    assert named(report) == [("first", "backend")]
