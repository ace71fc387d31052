"""Block lists on every backend, and a fix on those that run here."""

import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.lowering.lowering import Lowering
from tests.support import lossy
from tests.support.backends import available, has_vnni
from tests.support.nets import residual
from tests.test_restricting import delegated

pytestmark = pytest.mark.backends


@pytest.mark.parametrize("name", ["coreml", "vulkan", "openvino", "qnn"])
def test_a_block_list(name):
    backend, selector = available(name), ettap.taps.modules("first.0") | ettap.taps.ops("linear")
    partitioner = ettap.ExcludingPartitioner(backend.partitioner(False), selector)

    program = Lowering(backend, [partitioner]).program(
        {"forward": torch.export.export(*residual())}
    )

    assert delegated(program) >= {"stem.0", "second.0"}
    assert delegated(program).isdisjoint({"first.0", "head"})


@pytest.mark.parametrize(("name", "recipe"), [("openvino", None), ("qnn", None), ("qnn", "int8")])
def test_a_planted_fault_is_fixed(name, recipe):
    available(name)

    with planted(Fault("second.0", size=0.3), backend=name):
        fix = ettap.fix(*residual(), backend=name, quantize=recipe)

    assert (fix.verified, fix.modules) == (True, ("second.0",)), fix


def test_a_wrong_program_that_does_not_lower_with_taps():
    available("qnn")
    model = nn.Sequential(nn.Sigmoid(), nn.MaxPool3d(2, 2))

    # A trial of this program can hang in the emulator.
    report = ettap.diagnose(model, (torch.randn(2, 4, 8, 8, 8),), backend="qnn", timeout=60)

    assert report.verdict == "faulty"
    assert "0" not in [culprit.module for culprit in report.culprits]


def test_a_first_layer_that_fails_where_an_empty_graph_does_too():
    available("qnn")
    model = nn.Sequential(nn.Conv3d(3, 6, 3, padding=1, padding_mode="replicate"))

    report = ettap.diagnose(model, (torch.randn(2, 3, 6, 6, 6),), backend="qnn")

    assert [culprit.module for culprit in report.culprits] == ["0"]


@pytest.mark.parametrize("name", ["qnn", "openvino"])
def test_accuracy_is_given_back_on_other_backends(name, tmp_path):
    available(name)
    if name == "openvino" and not has_vnni():
        pytest.skip("without VNNI, OpenVINO's int8 products are wrong")
    model, inputs, options = lossy.uneven_channels()
    options |= {"metric": ettap.metrics.sqnr, "min_score": 28, "journal": tmp_path / "journal"}

    fix = ettap.fix(model, inputs, backend=name, **options)

    assert fix.verified, fix
    assert fix.before.outputs.score < 28 and len(fix.in_float) < 4
    assert bool(fix.finer) == (name == "qnn"), fix
