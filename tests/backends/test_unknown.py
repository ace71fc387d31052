"""A backend that does not say what it computes in. Real ones, with that left out, stand for it."""

import itertools
from dataclasses import replace

import pytest
import torch

import ettap
from benchmarks.faults import Fault, planted
from ettap import backends
from tests.backends.test_verdicts import running
from tests.support.lowering import lower_tapped
from tests.support.nets import mlp, residual
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends


@pytest.fixture
def silent(monkeypatch):
    default = backends.generic_backend("").arithmetic
    known = tuple(replace(backend, arithmetic=default) for backend in backends.known_backends())
    monkeypatch.setattr(backends, "known_backends", lambda: known)


def test_fp32_is_measured(silent):
    model, inputs = residual()

    healthy = ettap.diagnose(model, inputs, check_fidelity=False)
    with planted(Fault("first.0", "weight", 0.001)):
        faulty = ettap.diagnose(model, inputs, check_fidelity=False)

    assert_healthy(healthy)
    assert named(faulty) == [("first.0", "backend")]


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_half_precision_is_measured(silent, dtype, name, tmp_path):
    """The run's values are replaced by those of the same layers in half precision."""
    model, (x,) = mlp()
    program = lower_tapped(model, (x,))
    ettap.save_etrecord(program, tmp_path / "r", (x,))
    run = ettap.run(program, (x,), taps_as_outputs=True)
    values = itertools.accumulate(model.to(dtype), lambda h, layer: layer(h), initial=x.to(dtype))
    run.taps = dict(zip(run.taps, [h.detach().float() for h in values][1:], strict=True))
    run[0] = list(run.taps.values())[-1]

    report = ettap.analyze(tmp_path / "r", outputs=run)

    assert_healthy(report)
    assert {row.precision for row in report.rows} == {name}


def test_a_type_that_cannot_be_measured_is_asked_for(silent):
    """QNN's emulator is less exact than fp32, and its results are no 16-bit numbers."""
    model, inputs = residual()
    options = {"backend": running("qnn"), "check_fidelity": False}

    unknown, told = (ettap.diagnose(model, inputs, precision=p, **options) for p in (None, "fp16"))
    with planted(Fault("first.0", "weight", 0.05), backend="qnn"):
        faulty = ettap.diagnose(model, inputs, precision="fp16", **options)

    assert (unknown.verdict, unknown.culprits) == ("inconclusive", [])
    assert "precision=" in unknown.doubts[0]
    assert_healthy(told)
    assert named(faulty) == [("first.0", "backend")]
