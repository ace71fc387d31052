"""Loss against a reference, and the user's own criteria."""

import pytest
import torch
from torch import nn
from torch.fx.traceback import NodeSource

import ettap
from ettap.eager.metrics import compare
from ettap.passes.graph.nodes import is_call
from tests.support.lowering import quantized
from tests.support.nets import Function, mlp, net
from tests.support.reports import assert_healthy, named


def sqnr(reference, actual):
    return compare(reference=reference, actual=actual).sqnr


def diagnose(*args, **options):
    return ettap.diagnose(*args, check_fidelity=False, **options)


def test_loss_is_ranked_for_a_model_that_came_quantized_and_is_no_fault():
    model, inputs = net()

    report = diagnose(quantized(model, inputs), inputs, reference=model, metric=sqnr, min_score=20)

    assert_healthy(report)
    losses = [loss.local_sqnr for loss in report.quantization]
    assert {"stem", "left", "right", "head"} <= {loss.module for loss in report.quantization}
    harms = [loss.harm.sqnr for loss in report.quantization if loss.harm]
    assert len(harms) > 3 and harms == sorted(harms)
    assert min(losses) > 25  # The folded batch norm is matched too.
    assert max(row.local.steps for row in report.rows if row.precision == "int8") <= 1


def test_the_layer_that_clips_is_named_when_the_metric_fails():
    def forward(self, x, y):
        return self.head(self.calm(x) + self.loud(y))

    model = Function(forward, calm=nn.Linear(8, 8), loud=nn.Linear(8, 8), head=nn.Linear(8, 4))
    x, y = torch.randn(64, 8), torch.randn(64, 8)

    report = diagnose(
        model, (x, y), quantize="int8", calibration=[(x * 1.5, y / 8)], metric=sqnr, min_score=25
    )

    assert (report.verdict, named(report)) == ("faulty", [("loud", "quantization")])
    extent = report.culprits[0].range
    assert extent.needed[1] == pytest.approx(model.loud(y).max().item())
    outside = (model.loud(y) < extent.representable[0]) | (model.loud(y) > extent.representable[1])
    assert extent.clipped_share == pytest.approx(outside.float().mean().item(), abs=0.02)
    assert extent.clipped_share > 0.2


def test_grouped_int4_is_matched_with_a_float_model_that_was_exported_apart():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).eval()

    report = diagnose(model, (torch.randn(4, 64),), quantize="8da4w")

    losses = {loss.module: loss.local_sqnr for loss in report.quantization}
    assert 15 < losses["0"] < 30
    assert 15 < losses["2"] < 30
    assert report.unmatched == []


@torch.library.custom_op("ettap_tests::fused_matmul", mutates_args=())
def fused_matmul(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.relu(nn.functional.linear(x, weight, bias))


def test_a_rewritten_reference_is_matched_through_all_ancestors():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.ReLU(), nn.Sigmoid())
    inputs = (torch.randn(4, 32),)
    dynamic = quantized(model.eval(), inputs, is_dynamic=True)
    exported, reference = (torch.export.export(dynamic, inputs) for _ in range(2))
    # One operator takes the place of choose_qparams, quantize, dequantize, linear and relu.
    nodes = {node.name: node for node in reference.graph.nodes}
    linear, relu = nodes["linear_1"], nodes["relu"]
    merged = [linear.args[0], linear, relu]
    relu.meta["from_node"] = [NodeSource(node) for node in merged]
    relu.target, relu.args = (
        torch.ops.ettap_tests.fused_matmul.default,
        (nodes["tanh"], *linear.args[1:]),
    )
    # And the first activation has lost its lineage.
    nodes["tanh"].meta.pop("from_node")
    reference.graph.eliminate_dead_code()
    assert sum("linear" in node.name for node in filter(is_call, reference.graph.nodes)) == 1

    report = diagnose(exported, inputs, reference=reference)

    assert_healthy(report)
    by_module = {row.module: row.reference_sqnr for row in report.rows}
    assert 30 < by_module["2"] < 60
    assert by_module["1"] is None
    assert [item.module for item in report.unmatched] == ["1"]


def test_tolerances_that_are_tighter_than_rounding_blame_no_layer():
    model, inputs = mlp()
    assert_healthy(diagnose(model, inputs, atol=1e-4, rtol=1e-4))

    report = diagnose(model, inputs, atol=1e-12)

    assert (report.verdict, report.culprits) == ("faulty", [])
    assert "outside atol=1e-12" in str(report).splitlines()[0]


def test_quantizing_an_exported_program_keeps_its_dynamic_sizes_and_its_weights():
    model, inputs = mlp()
    exported = torch.export.export(
        model, inputs, dynamic_shapes=({0: torch.export.Dim("n", max=9)},)
    )
    before = exported.module()(*inputs)

    assert_healthy(diagnose(exported, [inputs, (torch.randn(9, 8),)], quantize="int8"))

    assert torch.equal(exported.module()(*inputs), before)


@pytest.mark.parametrize("width", [32, 64])
def test_int4_scales_are_rounded_also_where_a_row_is_one_group(width):
    torch.manual_seed(3)
    model, x = torch.nn.Sequential(torch.nn.Linear(width, 8)).eval(), torch.randn(2, width)

    report = ettap.diagnose(model, (x,), quantize="8da4w", check_fidelity=False)

    assert (report.verdict, report.rows[0].local_sqnr > 100) == ("healthy", True)
