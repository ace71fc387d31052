"""Broken programs that no single layer's check complains of. None may be called healthy."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

import ettap
from benchmarks.faults import Fault, planted
from tests.diagnosis.test_budget import deep
from tests.support.lowering import lower, lower_tapped
from tests.support.nets import Counter, Function, mlp
from tests.support.reports import assert_healthy, named
from tests.support.runners import misbehaving
from tests.support.spoiling import Rewrite, aten


def half(model, inputs):
    return model.half(), tuple(x.half() for x in inputs)


def on_the_way_out(target, *rest, position=-1):
    """A pass after partitioning that puts an operator before one of the graph's results."""

    def spoil(module):
        output = module.graph.output_node()
        results = list(output.args[0])
        with module.graph.inserting_before(output):
            new = module.graph.call_function(target, (results[position], *rest))
        new.meta.update(val=results[position].meta["val"])
        new.meta.update(debug_handle=results[position].meta.get("debug_handle"))
        results[position] = new
        output.args = (tuple(results),)
        module.recompile()
        return PassResult(module, True)

    return ExecutorchBackendConfig(passes=[spoil])


@pytest.mark.core
@pytest.mark.parametrize("recipe", [None, "int8"])
def test_an_output_that_a_late_pass_negates(recipe):
    config = on_the_way_out(aten.neg.default)

    report = ettap.diagnose(*mlp(), quantize=recipe, backend_config=config)

    assert report.verdict == "faulty"
    assert {kind for _, kind in named(report)} <= {"pass"}
    assert report.outputs.sqnr == pytest.approx(-6, abs=0.5)


def test_quantized_outputs_that_a_late_pass_swaps():
    def swap(module):
        output = module.graph.output_node()
        output.args = (tuple(reversed(output.args[0])),)
        module.recompile()
        return PassResult(module, True)

    model = Function(lambda self, x: (self.a(x), self.b(x)), a=nn.Linear(8, 4), b=nn.Linear(8, 4))
    config = ExecutorchBackendConfig(passes=[swap])

    report = ettap.diagnose(model, (torch.randn(4, 8),), quantize="int8", backend_config=config)

    assert report.verdict == "faulty"
    assert {kind for _, kind in named(report)} <= {"pass"}


def test_a_softmax_over_a_vocabulary_whose_temperature_is_off():
    model, inputs = nn.Sequential(nn.Softmax(-1)).eval(), ((torch.randn(1, 32_000) * 4).half(),)

    healthy = ettap.diagnose(model, inputs, check_fidelity=False)
    with planted(Fault("0", "softmax", 0.1)):
        faulty = ettap.diagnose(model, inputs, check_fidelity=False)

    assert_healthy(healthy)
    assert named(faulty) == [("0", "backend")]


def test_a_pass_that_scales_an_fp16_layer_by_two_percent():
    spoil = Rewrite(
        aten.tanh.default, lambda call, x: call(aten.mul.Scalar, call(aten.tanh.default, x), 1.02)
    )

    report = ettap.diagnose(*half(*mlp()), transform_passes=[spoil])

    assert (report.verdict, named(report)) == ("faulty", [("act", "pass")])


def test_a_runner_whose_second_run_differs(runners):
    report = ettap.diagnose(*mlp(), runner=misbehaving("flaky", runners))

    assert report.verdict == "faulty"
    assert [cause.kind for cause in report.causes] == ["nondeterminism"]


def long_sum(then):
    """XNNPACK sums the window in fp16, so late terms are rounded coarsely."""
    model = Function(then, pool=nn.AvgPool2d(64), head=nn.Conv2d(4, 4, 1))
    model, inputs = half(model, (torch.rand(1, 4, 64, 64) * 0.1 + 0.65,))
    (pooled,) = ettap.run(lower(model.pool, inputs), inputs)
    if not (pooled / model.pool(*inputs) - 1).float().square().mean().sqrt() > 0.02:
        pytest.skip("this processor sums more exactly")
    return model, inputs


def test_a_long_fp16_sum_that_makes_the_outputs_error():
    report = ettap.diagnose(*long_sum(lambda self, x: self.head(self.pool(x))))

    assert (report.verdict, named(report)) == ("faulty", [("pool", "precision")])
    assert "of its signal to rounding" in report.culprits[0].problem


def test_a_long_fp16_sum_that_hardly_reaches_the_outputs_is_a_note():
    report = ettap.diagnose(*long_sum(lambda self, x: self.head(x) + self.pool(x) * 1e-3))

    assert_healthy(report)
    assert [row.module for row in report.rows if row.status == "imprecise"] == ["pool"]
    assert any(note.startswith("pool loses") for note in report.notes)


def test_a_number_where_pytorch_gives_nan_is_not_excused():
    model, (x,) = mlp(gate=Function(lambda self, x: x.erf()))
    x[0, 0] = torch.nan

    def swallow(call, x):
        return call(aten.where.self, call(aten.isnan.default, x), call(aten.sign.default, x), x)

    spoil = Rewrite(aten.erf.default, lambda call, x: call(aten.erf.default, swallow(call, x)))
    for options in ({}, {"transform_passes": [spoil]}):
        report = ettap.diagnose(model, (x,), check_fidelity=False, **options)

        assert report.verdict != "healthy"
        assert "no fault of lowering" not in str(report)


@pytest.mark.parametrize("operator", [torch.exp, torch.sigmoid, torch.tanh, torch.relu])
def test_the_operator_that_swallows_nan_is_named(operator):
    """Which of them does depends on the processor."""
    model = nn.Sequential(Function(lambda self, x: operator(x))).eval()
    inputs = (torch.tensor([[0.5, torch.nan, -1, 2] * 8]),)
    swallows = not ettap.run(lower(model, inputs), inputs)[0].isnan().any()

    report = ettap.diagnose(model, inputs)

    assert report.verdict == ("faulty" if swallows else "inconclusive")
    assert named(report) == [("0", "backend")] * swallows
    assert ("gives a number where PyTorch gives NaN" in str(report)) == swallows


def test_taps_that_the_user_has_thinned_do_not_vouch_for_fp16(tmp_path):
    (model, inputs), last = half(*deep(3)), ettap.taps.modules("2.down")
    program = lower_tapped(model, inputs, last)
    with pytest.warns(ettap.EttapWarning, match="cannot hold fp16"):
        ettap.save_etrecord(program, tmp_path / "r", inputs)

    reports = [
        ettap.diagnose(model, inputs, taps=last, check_fidelity=False),
        ettap.analyze(tmp_path / "r", outputs=ettap.run(program, inputs, taps_as_outputs=True)),
    ]

    for report in reports:
        assert (report.verdict, report.culprits) == ("inconclusive", [])
        assert "share the tap" in report.doubts[0]


def test_two_quantized_builds_that_are_wrong_in_different_ways():
    def another_factor(step):
        if step == "Lowering with taps":
            config.passes[:] = on_the_way_out(aten.mul.Scalar, 3.0).passes

    config = on_the_way_out(aten.neg.default)

    report = ettap.diagnose(*mlp(), quantize="int8", backend_config=config, progress=another_factor)

    assert (report.verdict, report.fidelity) == ("faulty", "changed")


def test_a_buffer_that_is_written_wrongly_in_the_only_call():
    config = on_the_way_out(aten.neg.default, position=0)

    report = ettap.diagnose(Counter(0), (torch.randn(2, 4),), backend_config=config)

    assert report.verdict == "faulty"
    assert "head" not in {culprit.module for culprit in report.culprits}
    assert "observed values match" not in str(report)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_analyze_holds_an_output_against_its_own_tap(precision, tmp_path):
    model, inputs = mlp()
    program = lower_tapped(model, inputs)
    ettap.save_etrecord(program, tmp_path / "r", inputs)
    run = ettap.run(program, inputs, taps_as_outputs=True)
    assert_healthy(ettap.analyze(tmp_path / "r", outputs=run, precision=precision))

    run[0] = -run[0]

    assert ettap.analyze(tmp_path / "r", outputs=run, precision=precision).verdict == "faulty"


@pytest.mark.slow
def test_ablate_does_not_vouch_on_made_up_inputs():
    exported = torch.export.export(*mlp())
    exported.example_inputs = None

    found = ettap.ablate(exported)

    assert found.verdict == "inconclusive"
    assert "made up" in found.doubts[0]
