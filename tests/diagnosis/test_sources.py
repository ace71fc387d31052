"""A fault that no single kernel has: it is put down to its source, with the right cause."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torch import nn

import ettap
from ettap.report.words import headline
from tests.support import wrong_cases
from tests.support.lowering import quantized
from tests.support.nets import Function, mlp
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.slow


class SineToCosine(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        op = ops.edge.aten.cos.default if op == ops.edge.aten.sin.default else op
        return super().call_operator(op, args, kwargs, meta)


def writes_a_buffer(self, x):
    self.kept.copy_(self.wave(x))
    return self.fc(x)


def writes_its_input(self, x):
    y = self.fc(x)
    x.copy_(self.wave(y))
    return y


@pytest.mark.parametrize("forward", [writes_a_buffer, writes_its_input])
def test_a_pass_that_spoils_only_what_is_written_is_named(forward):
    wave = Function(lambda self, x: x.sin())
    model = Function(forward, fc=nn.Linear(4, 4), wave=wave, kept=nn.Buffer(torch.zeros(2, 4)))
    calls = [(torch.randn(2, 4),), (torch.randn(2, 4),)]

    spoiled = ettap.diagnose(model, calls, transform_passes=[SineToCosine()], check_fidelity=False)

    assert named(spoiled) == [("wave", "pass")]
    assert_healthy(ettap.diagnose(model, calls, check_fidelity=False))


def test_an_export_with_other_outputs_than_its_module_is_faulty():
    def forward(self, x):
        y = self.fc(x)
        return -y if torch.compiler.is_exporting() else (y, x.mean())

    report = ettap.diagnose(Function(forward, fc=nn.Linear(4, 4)), (torch.randn(2, 4),))

    assert report.verdict == "faulty"


def deviation(variance):
    model = nn.Sequential()
    model.variance, model.root = Function(variance), Function(lambda self, x: x.sqrt())
    return model.eval()


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 3000), (torch.float16, 60)])
def test_a_variance_that_cancels_is_named_and_not_the_root_after_it(dtype, mean):
    x = (torch.randn(16, 64) + mean).to(dtype)
    naive = deviation(lambda self, x: (x * x).mean(-1, True) - x.mean(-1, True) ** 2)
    centred = deviation(lambda self, x: ((x - x.mean(-1, True)) ** 2).mean(-1, True))

    report = ettap.diagnose(naive, (x,))

    assert named(report) == [("variance", "precision")]
    assert "cancels" in report.culprits[0].problem
    assert report.culprits[0].operator == "sub"
    assert_healthy(ettap.diagnose(centred, (x,)))


class SwapsTanhForSigmoid(xnnpack_quantizer.XNNPACKQuantizer):
    def transform_for_annotation(self, model):
        for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sigmoid.default
        model.recompile()
        return super().transform_for_annotation(model)


def test_a_quantizer_that_changes_the_float_function_is_no_loss_to_quantization():
    config = xnnpack_quantizer.get_symmetric_quantization_config()

    report = ettap.diagnose(*mlp(), quantize=SwapsTanhForSigmoid().set_global(config))

    assert named(report) == [("act", "pass")]
    assert "quantizer" in report.culprits[0].problem
    assert "act" not in [loss.module for loss in report.quantization]


def test_a_culprit_in_a_module_of_many_operators_has_its_operator_line_witness_and_effect():
    def forward(self, x):
        return torch.addmm(self.bias, x.tanh(), self.weight, alpha=0.5).sigmoid()

    weights = {"weight": nn.Parameter(torch.randn(8, 8)), "bias": nn.Parameter(torch.randn(8))}
    case = Function(forward, **weights), (torch.randn(4, 8),)
    wrong_cases.skip_unless_wrong(*case)

    report = ettap.diagnose(*case)

    (culprit,) = report.culprits
    assert headline(culprit).startswith("(top level), its addmm at ")
    assert "sigmoid" in culprit.witness
    assert f"the outputs are at {report.outputs.sqnr:.1f} dB" in culprit.effect
    assert f"Evidence: {culprit.witness}; {culprit.effect}." in " ".join(str(report).split())


def test_a_backend_whose_dynamic_scales_are_finer_than_the_graphs_is_healthy():
    """One huge row leaves the others nothing of a scale that is for the whole tensor."""
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.LayerNorm(16)).eval()
    x = torch.randn(8, 16) * torch.tensor([[1e4]] + [[1.0]] * 7)

    report = ettap.diagnose(quantized(model, (x,), is_dynamic=True), (x,))

    assert_healthy(report)
    assert report.outputs.sqnr < 10
