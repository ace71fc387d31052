"""A layer is blamed only on evidence about that layer, and a failure is traced to its layer."""

import re

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from tests.support import wrong_cases
from tests.support.lowering import lower_tapped
from tests.support.nets import Counter, Function, mlp
from tests.support.reports import assert_healthy, named
from tests.support.spoiling import Rewrite, aten


@pytest.mark.core
def test_a_late_pass_does_not_fall_on_the_next_delegate():
    spoil = Rewrite(aten.erf.default, lambda call, x: call(aten.sin.default, x))
    model, inputs = mlp(erf=Function(lambda self, x: x.erf()))

    report = ettap.diagnose(model, inputs, backend_config=ExecutorchBackendConfig(passes=[spoil]))

    assert (report.verdict, named(report)) == ("faulty", [("erf", "pass")])


@pytest.mark.parametrize("route", ["outputs", "file", "etdump"])
def test_a_run_on_other_inputs_is_refused(route, tmp_path):
    """The embedding is portable, so an ETDump does not show what it read."""
    model, tokens = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 4)).eval(), torch.arange(4)
    program, other = lower_tapped(model, (tokens,)), (tokens + 1,)
    ettap.save_etrecord(program, tmp_path / "r", (tokens,))
    if route == "etdump":
        run = {"etdump": tmp_path / "dump", "debug_buffer": tmp_path / "buffer"}
        ettap.run(program, other, **run)
    else:
        result = ettap.run(program, other, taps_as_outputs=True, save_outputs=tmp_path / "run")
        run = {"outputs": result if route == "outputs" else tmp_path / "run"}

    with pytest.raises(ettap.EttapError, match="input is not the one in the record"):
        ettap.analyze(tmp_path / "r", **run)


def test_a_run_that_does_not_say_its_inputs_blames_no_first_layer(tmp_path):
    from tests.diagnosis.test_analyze import run_without_ettap

    model, tokens = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 4)).eval(), torch.arange(4)
    program = lower_tapped(model, (tokens,))
    ettap.save_etrecord(program, tmp_path / "r", (tokens,))

    same = ettap.analyze(tmp_path / "r", **run_without_ettap(program, (tokens,), tmp_path))
    other = ettap.analyze(tmp_path / "r", **run_without_ettap(program, (tokens + 1,), tmp_path))

    assert_healthy(same)
    assert (other.verdict, other.culprits) == ("inconclusive", [])
    assert "which inputs it had" in other.doubts[0]


def test_values_that_share_planned_memory_are_named():
    def twice(self, x):
        is_large = x.abs().mean() > 0.1
        first = torch.cond(is_large, lambda v: v.sin(), lambda v: v.cos(), [x])
        return first - 2 * torch.cond(is_large, lambda v: v.tanh(), lambda v: v.neg(), [x])

    model, inputs = wrong_cases.between(
        nn.Linear(8, 16), Function(twice), nn.Linear(16, 16), torch.randn(16, 8)
    )
    wrong_cases.skip_unless_wrong(model, inputs)

    report = ettap.diagnose(model, inputs)

    assert (report.verdict, named(report)) == ("faulty", [("bad", "pass")])
    assert re.search("memory plan puts .*tanh.* where .*sin", report.culprits[0].problem)
    assert report.builds == 3


@pytest.mark.slow
def test_the_layer_that_breaks_lowering_with_nothing_delegated():
    def shift(self, x):
        oldest = self.second.clone()
        self.second.copy_(self.first)
        self.first.copy_(x)
        return x + oldest

    buffers = {name: nn.Buffer(torch.zeros(4, 16)) for name in ("first", "second")}

    report = ettap.diagnose(*mlp(delay=Function(shift, **buffers)))

    assert (report.verdict, named(report)) == ("faulty", [("delay", "export")])
    assert report.failure.stage == "lowering"


def test_an_operator_outside_core_aten_is_named_with_its_layer():
    report = ettap.diagnose(*mlp(middle=Function(lambda self, x: x - x.median())))

    assert [culprit.module for culprit in report.culprits] == ["middle"]
    assert "aten.median.default, which is not in Core ATen" in str(report).splitlines()[0]


def test_a_buffer_that_loses_its_initial_value_names_its_module():
    model = nn.Sequential()
    model.add_module("memory", Counter(1))

    report = ettap.diagnose(model.eval(), (torch.randn(2, 4),))

    assert (report.verdict, named(report)) == ("faulty", [("memory", "kernel")])
    assert "InitializedMutableBufferPass" in str(report)


@pytest.mark.parametrize("layer", [nn.Identity(), nn.Flatten()], ids=str)
def test_a_model_that_computes_nothing_is_healthy(layer):
    assert_healthy(ettap.diagnose(layer.eval(), (torch.randn(2, 4),)))


def test_a_culprit_has_a_sentence_a_place_and_a_next_step():
    with planted(Fault("last")):
        report = ettap.diagnose(*mlp(), check_fidelity=False)

    (culprit,), text = report.culprits, str(report)
    # No frame of a Sequential is the user's.
    assert (culprit.source, culprit.module_class) == (None, "Linear")
    assert "site-packages" not in text
    assert text.splitlines()[0].endswith("is computed wrongly by XNNPACK.")
    assert "ettap fix" in culprit.advice
    assert culprit.advice in " ".join(text.split())
    assert report.outputs.against == "the module"
    assert "against the module" in text


def test_layers_below_a_replaced_forward_keep_their_whole_names():
    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj, self.act = nn.Linear(4, 4), nn.Tanh()
            self.forward = self.fused

        def fused(self, x):
            return self.act(self.proj(x))

    def forward(self, x):
        return self.user(self.second(self.first(x)), self.lent)

    user = Function(lambda self, x, layer: layer(x))
    model = Function(forward, first=Unit(), second=Unit(), user=user, lent=nn.Linear(4, 4))

    report = ettap.diagnose(model, (torch.randn(2, 4),), check_fidelity=False)

    assert [row.module for row in report.rows] == [
        *("first.proj", "first.act", "second.proj", "second.act", "lent")
    ]
