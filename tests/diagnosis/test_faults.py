"""The layer at fault is named, and no other."""

import logging

import pytest
import torch
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap import taps
from tests.support import wrong_cases
from tests.support.nets import Counter, Function, mlp, net
from tests.support.random_graphs import lower_plainly, random_graphs, random_inputs
from tests.support.reports import assert_healthy, named
from tests.support.spoiling import Rewrite, aten

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("overlapped")]


@pytest.mark.core
@pytest.mark.parametrize(
    ("precision", "fault"),
    [
        ("fp32", Fault("left", "weight", 0.001)),
        ("fp32", Fault("stem", "channel", 0.01)),
        ("fp16", Fault("right", "bias", 0.02)),
        ("int8", Fault("left", "weight", 0.02)),
        ("int8", Fault("right", "channel", 0.05)),
    ],
    ids=str,
)
def test_a_planted_fault(precision, fault):
    model, (x,) = net()
    if precision == "fp16":
        model, x = model.half(), x.half()

    with planted(fault):
        report = ettap.diagnose(model, (x,), quantize="int8" if precision == "int8" else None)

    assert (report.verdict, report.fidelity, report.builds) == ("faulty", "bitwise", 2)
    assert named(report) == [(fault.module, "backend")]
    assert {row.precision for row in report.rows if row.module == fault.module} == {precision}


@pytest.mark.parametrize("recipe", ["dynamic_int8", "8da4w"])
def test_dynamic_quantization_is_healthy_until_a_fault_is_planted(recipe):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Linear(64, 8)).eval()
    inputs = (torch.randn(6, 64) * torch.logspace(-1, 0.5, 6)[:, None],)

    assert_healthy(ettap.diagnose(model, inputs, quantize=recipe))
    with planted(Fault("2", "weight", 0.1)):
        report = ettap.diagnose(model, inputs, quantize=recipe, check_fidelity=False)

    assert named(report) == [("2", "backend")]
    assert (report.fidelity, report.builds) == ("unchecked", 1)
    assert report.rows[0].precision == "dynamic int8" + ", int4 weights" * (recipe == "8da4w")


def test_a_culprit_says_where_it_is_and_what_differs():
    model, inputs = net()

    with planted(Fault("left", "bias", 0.5)):
        (culprit,) = ettap.diagnose(model, inputs, check_fidelity=False).culprits

    file, _, line = culprit.source.rpartition(":")
    with open(file) as source:
        assert "self.left(h)" in source.readlines()[int(line) - 1]
    assert "padding=[1, 1]" in culprit.arguments[0]
    first = culprit.mismatches[0]
    expected = model.left(model.pool(model.act(model.norm(model.stem(*inputs)))))
    assert first.index == (0, 0, 0, 0)
    assert first.reference == pytest.approx(expected[first.index].item(), abs=1e-5)
    assert first.actual == pytest.approx(first.reference + 0.5, abs=1e-5)


@pytest.mark.quick
def test_independent_faults_are_all_named_worst_first():
    with planted(Fault("stem", size=0.01), Fault("head", size=0.5), Fault("right", size=0.1)):
        report = ettap.diagnose(*net(), check_fidelity=False)

    assert [culprit.module for culprit in report.culprits] == ["head", "right", "stem"]


@settings(max_examples=8)
@given(model=random_graphs(), data=st.data())
def test_on_any_graph_only_the_planted_layer_is_named(model, data):
    lower_plainly(model, random_inputs())
    places = [i for i, (kind, _) in enumerate(model.steps) if kind in ("conv", "linear")]
    module = f"layers.{data.draw(st.sampled_from(places))}"

    with planted(Fault(module, data.draw(st.sampled_from(["weight", "bias"])), 0.01)):
        report = ettap.diagnose(model, random_inputs(), check_fidelity=False)

    assert named(report) == [(module, "backend")]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (wrong_cases.dropped_argument, "computed wrongly by XNNPACK"),
        (wrong_cases.unbroadcast_bias, "computed wrongly by XNNPACK"),
        (wrong_cases.wrong_axis, "computed wrongly by XNNPACK"),
        (wrong_cases.nan_in_place_of_inf, "makes NaN from finite inputs"),
        (wrong_cases.half_overflow, "fp16 overflow"),
    ],
)
def test_a_real_fault_of_xnnpack(case, words):
    model, inputs = case()
    wrong_cases.skip_unless_wrong(model, inputs)

    report = ettap.diagnose(model, inputs)

    assert named(report) == [("bad", "precision" if "overflow" in words else "backend")]
    assert words in str(report).splitlines()[0]


def test_a_fault_of_a_fusion_names_the_layer_that_breaks_it():
    model, inputs = wrong_cases.lost_activation()
    wrong_cases.skip_unless_wrong(model, inputs)

    (culprit,) = ettap.diagnose(model, inputs).culprits

    assert (culprit.module, culprit.modules) == ("bad.1", ("first", "bad.0", "bad.1"))
    assert "when it directly follows bad.0" in culprit.problem


def test_a_wrong_layer_is_not_taken_for_the_activations_behind_it():
    model, inputs = wrong_cases.in_convolutions(nn.Sequential(nn.Hardtanh(-3, 3), nn.ReLU6()))
    inputs = (inputs[0] / 4,)

    with planted(Fault("first", size=0.1)):
        report = ettap.diagnose(model, inputs)

    assert named(report) == [("first", "backend")]


def test_the_later_builds_do_not_tell_the_user_to_change_their_script(monkeypatch):
    logged = []
    monkeypatch.setattr(logging.getLogger(XnnpackPartitioner.__module__), "handle", logged.append)

    report = ettap.diagnose(*mlp())

    assert report.builds == 2
    assert not [line for line in logged if line.levelno >= logging.WARNING]


def test_when_taps_hide_the_fault_the_place_is_still_found():
    model, inputs = wrong_cases.lost_activation()
    wrong_cases.skip_unless_wrong(model, inputs)

    report = ettap.diagnose(model, inputs, taps=taps.everything())

    assert (report.verdict, report.fidelity) == ("faulty", "changed")
    assert named(report) == [("bad.1", "backend")]
    assert "hides the fault" in str(report)


def test_a_fault_that_only_the_tapped_program_has_blames_no_layer(monkeypatch):
    def plant_once(step):
        if step == "Lowering with taps":
            fault.size = 0.5

    monkeypatch.setattr("ettap.lowering.background.FEWEST_NODES", 100)
    with planted(fault := Fault("left", size=0.0)):
        report = ettap.diagnose(*net(), progress=plant_once)

    assert (report.verdict, report.fidelity, report.culprits) == ("inconclusive", "changed", [])
    assert "The taps themselves" in report.doubts[0]


def test_a_stretch_of_several_layers_is_narrowed():
    with planted(Fault("right")):
        report = ettap.diagnose(*net(), taps=taps.modules("pool"), check_fidelity=False)

    assert report.culprits[0].modules == ("right",)
    assert (named(report), report.builds) == ([("right", "backend")], 2)


def test_the_worst_of_several_inputs_is_reported():
    model, (x,) = wrong_cases.half_overflow()
    wrong_cases.skip_unless_wrong(model, (x,))

    report = ettap.diagnose(model, [(x / 1000,), (x,), (x / 500,)])

    assert (named(report), report.culprits[0].call, report.builds) == ([("bad", "precision")], 1, 2)
    assert [row.status for row in report.rows] == ["ok", "wrong", "victim"]


def test_a_fault_in_a_model_with_state_and_several_partitioners():
    partitioners = [XnnpackPartitioner(configs=[LinearConfig]), XnnpackPartitioner()]
    calls = [(torch.randn(2, 4),) for _ in range(3)]

    with planted(Fault("proj")):
        report = ettap.diagnose(Counter(0), calls, partitioner=partitioners)

    assert (named(report), report.fidelity) == ([("proj", "backend")], "bitwise")


def test_a_portable_kernel_at_fault():
    model, inputs = mlp(leak=Function(lambda self, x: torch.fmod(x, 0.5)))
    # The runtime is handed another constant than the graph's, after partitioning.
    spoil = Rewrite(aten.fmod.Scalar, lambda call, x, _: call(aten.fmod.Scalar, x, 0.49))

    report = ettap.diagnose(model, inputs, backend_config=ExecutorchBackendConfig(passes=[spoil]))

    assert named(report) == [("leak", "kernel")]


def test_a_fault_inside_control_flow_does_not_fall_on_the_next_layer():
    def branch(self, x):
        return torch.cond(x.abs().sum() > 0, lambda h: torch.fmod(h, 0.5), torch.erf, (x,))

    spoil = Rewrite(aten.fmod.Scalar, lambda call, x, _: call(aten.fmod.Scalar, x, 0.49))
    config = ExecutorchBackendConfig(passes=[spoil])

    report = ettap.diagnose(*mlp(branch=Function(branch)), backend_config=config)

    assert (named(report), report.fidelity) == ([("branch", "kernel")], "bitwise")
    assert report.culprits[0].ops == ("fmod",)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda call, x: call(aten.sigmoid.default, x),
        lambda call, x: call(aten.abs.default, call(aten.tanh.default, x)),
    ],
    ids=["replaced", "added"],
)
def test_a_graph_pass_at_fault(rewrite):
    report = ettap.diagnose(*mlp(), transform_passes=[Rewrite(aten.tanh.default, rewrite)])

    assert (report.verdict, named(report)) == ("faulty", [("act", "pass")])


def test_a_faithful_graph_pass_is_not():
    def by_sigmoid(call, x):
        rising, falling = (call(aten.sigmoid.default, call(aten.mul.Scalar, x, k)) for k in (2, -2))
        return call(aten.sub.Tensor, rising, falling)

    assert_healthy(
        ettap.diagnose(*mlp(), transform_passes=[Rewrite(aten.tanh.default, by_sigmoid)])
    )


def test_an_export_that_differs_from_the_module():
    shifty = Function(lambda self, x: x * (2 if torch.compiler.is_exporting() else 3))

    report = ettap.diagnose(*mlp(shifty=shifty))

    assert (report.verdict, named(report)) == ("faulty", [("shifty", "export")])


def test_python_state_that_export_bakes_in_shows_on_the_second_call():
    def forward(self, x):
        self.calls += 1
        return x + self.calls

    model, inputs = mlp(counter=Function(forward, calls=0))

    report = ettap.diagnose(model, [inputs, inputs], check_fidelity=False)

    assert (named(report), report.culprits[0].call) == ([("counter", "export")], 1)
    assert model.counter.calls == 0


def difference_of_twins():
    def forward(self, x):
        return self.head((self.twin(x) - self.other(x)) * 1000)

    twin, other = nn.Linear(8, 8), nn.Linear(8, 8)
    other.load_state_dict({k: v + 1e-4 * torch.randn_like(v) for k, v in twin.state_dict().items()})
    return Function(forward, twin=twin, other=other, head=nn.Linear(8, 2)), (torch.randn(16, 8),)


def test_a_small_error_that_is_blown_up_later():
    model, inputs = difference_of_twins()
    assert_healthy(ettap.diagnose(model, inputs, check_fidelity=False))

    with planted(Fault("other", size=1.5e-5)):
        report = ettap.diagnose(model, inputs, check_fidelity=False)

    assert {row.status for row in report.rows} == {"ok"}
    assert (report.verdict, named(report)) == ("faulty", [("other", "backend")])
    assert "blows up" in report.culprits[0].problem


def test_a_small_error_that_a_faithful_layer_turns_into_nan():
    unit = nn.Linear(4, 4, bias=False)
    nn.init.eye_(unit.weight)
    model = Function(
        lambda self, x: self.arc(self.unit(x)), unit=unit, arc=Function(lambda _, x: x.asin())
    )

    with planted(Fault("unit", size=2e-7)):
        report = ettap.diagnose(model, (torch.eye(4),), check_fidelity=False)

    assert (report.verdict, named(report)) == ("faulty", [("unit", "backend")])
    assert "arc blows up into NaN" in report.culprits[0].problem
