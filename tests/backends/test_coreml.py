"""Core ML through its real converter. The programs are simulated, even on a Mac."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import ettap
from benchmarks import architectures
from benchmarks.faults import Fault, planted
from ettap.backends.coreml import CORE_ML, simulator
from ettap.cli import app
from ettap.conformance.checks import check_backend
from ettap.lowering.lowering import Lowering
from tests.support.backends import lower_twice
from tests.support.lowering import compute_operators
from tests.support.nets import Counter, Function, mlp
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends
ct = pytest.importorskip("coremltools")
SIMULATED = {"backend": "coreml", "simulate": True}
STAND_IN = Path(__file__).parents[1] / "support" / "coreml_runner.py"


def partitioner(precision="FLOAT16", target="iOS18", specs=(), **settings):
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    own = CoreMLBackend.generate_compile_specs(
        compute_precision=ct.precision[precision], minimum_deployment_target=ct.target[target]
    )
    return CoreMLPartitioner(compile_specs=[*own, *specs], **settings)


def around(layer, gain=1.0, bias=None):
    """The layer between two convolutions."""
    model = nn.Sequential()
    model.stem, model.layer, model.head = nn.Conv2d(3, 4, 1), layer, nn.Conv2d(4, 2, 1)
    model.stem.weight.data *= gain
    if bias is not None:
        model.stem.bias.data.fill_(bias)
    return model.eval(), (torch.randn(1, 3, 6, 5),)


def floor_by_one():
    return around(Function(lambda self, x: x // 1), 4)


def over_a_convolution():
    layer = Function(lambda self, x: self.top / x)
    layer.register_buffer("top", torch.rand(1, 4, 1, 1) + 2)
    return around(layer, 0.3, bias=2)


def subtracts_with_alpha():
    return around(Function(lambda self, x: torch.rsub(x.sin(), x, alpha=0.25)))


def overflows():
    return around(nn.GroupNorm(2, 4), 600)


def fails_to_convert():
    model = nn.Sequential()
    model.stem, model.layer = nn.Conv1d(3, 4, 1), nn.PReLU(4)
    nn.init.uniform_(model.layer.weight, 0, 0.8)
    return model.eval(), (torch.randn(1, 3, 8),)


@pytest.mark.parametrize(
    ("make", "kind", "where", "by", "cure"),
    [
        (floor_by_one, "backend", "pass", "common::noop_elimination", "without_passes"),
        (over_a_convolution, "backend", "pass", "common::fuse_conv_scale", "without_passes"),
        (subtracts_with_alpha, "backend", "translation", None, "modules"),
        (fails_to_convert, "backend", "translation", None, "modules"),
        (overflows, "precision", None, None, "in_fp32"),
    ],
)
def test_a_real_fault_is_named_and_gets_the_cheapest_cure(make, kind, where, by, cure):
    fix = ettap.fix(*make(), **SIMULATED)

    (culprit,) = fix.before.culprits
    assert (culprit.module, culprit.kind) == ("layer", kind)
    assert (culprit.introduced_in, culprit.introduced_by) == (where, by)
    assert fix.verified and fix.after.simulated
    cures = {name: getattr(fix, name) for name in ("without_passes", "modules", "in_fp32")}
    assert {name: value for name, value in cures.items() if value} == {cure: (by or "layer",)}
    if kind == "precision":
        assert "square" in culprit.lowered_to and "65504" in culprit.hazard


def test_a_simulated_verdict_says_so(tmp_path):
    torch.export.save(torch.export.export(*mlp()), tmp_path / "m.pt2")
    flags = ["--backend", "coreml", "--simulate", "--json", str(tmp_path / "r.json")]

    result = CliRunner().invoke(app, ["diagnose", str(tmp_path / "m.pt2"), *flags])

    assert result.exit_code == 0, result.output
    assert "simulat" in result.output.splitlines()[0].lower()
    assert ettap.Report.load(tmp_path / "r.json").simulated


def test_a_layer_near_the_end_of_fp16_gets_a_warning():
    model, (x,) = around(nn.GroupNorm(2, 4))
    with torch.no_grad():
        groups = model.stem(x).view(2, -1)
        gain = 220 / (groups - groups.mean(1, keepdim=True)).abs().max()
        model.stem.weight *= gain
        model.stem.bias *= gain

    report = ettap.diagnose(model, (x,), **SIMULATED)

    assert_healthy(report)
    assert [row.module for row in report.rows if row.headroom] == ["layer"]


def test_an_operator_that_the_simulator_lacks_is_named():
    with mock.patch.dict(simulator.OPERATORS):
        del simulator.OPERATORS["tanh"]
        report, found = ettap.diagnose(*mlp(), **SIMULATED), ettap.ablate(*mlp(), **SIMULATED)

    for each in (report, found):
        assert each.verdict == "inconclusive" and "tanh" in each.doubts[0]


@pytest.mark.parametrize("takes_over", [True, False])
def test_state_carries_from_call_to_call(takes_over):
    calls = [(torch.randn(2, 4),) for _ in range(3)]
    own = partitioner(take_over_mutable_buffer=takes_over)

    assert_healthy(ettap.diagnose(Counter(0), calls, partitioner=own, simulate=True))


def test_a_state_that_loses_its_initial_value():
    report = ettap.diagnose(Counter(3), (torch.randn(2, 4),), **SIMULATED)

    assert report.verdict == "faulty"
    assert "take_over_mutable_buffer=False" in str(report)


def test_taps_that_the_converter_makes_one():
    model, inputs = mlp(same=Function(lambda self, x: x[:, :].sin().t().t() * 1))

    report = ettap.diagnose(model, inputs, taps=ettap.taps.everything(), **SIMULATED)

    assert_healthy(report)


def test_flexible_shapes_beside_portable_kernels():
    model, _ = mlp()
    own = ettap.ExcludingPartitioner(partitioner(), ettap.taps.modules("act"))
    calls, shapes = [(torch.randn(n, 8),) for n in (3, 5)], ({0: torch.export.Dim("n", max=8)},)

    report = ettap.diagnose(model, calls, partitioner=own, dynamic_shapes=shapes, simulate=True)

    assert_healthy(report)
    assert [row.computed_by for row in report.rows].count("portable") == 1


def test_weights_of_four_bits():
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))

    assert_healthy(ettap.diagnose(model, (torch.randn(2, 64),), **SIMULATED))


@pytest.mark.parametrize(
    "spelled_out",
    [
        lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3.0)))),
        lambda x: x * 0.5 * (1 + torch.erf(x / 1.41421356)),
        lambda x: torch.maximum(x, 0.1 * x),
        lambda x: torch.where((x > 0)[None, None].logical_not()[0, 0], x, x.sin()),
    ],
)
def test_taps_leave_the_converters_patterns_whole(spelled_out):
    model, inputs = mlp(extra=Function(lambda self, x: spelled_out(x)))

    plain, tapped = lower_twice(CORE_ML, model, inputs)

    assert compute_operators(tapped) == compute_operators(plain)


def test_an_etdump_is_refused(tmp_path):
    model, inputs = mlp()
    lowering = Lowering(CORE_ML, [ettap.TappingPartitioner(partitioner())])
    program = lowering.program({"forward": torch.export.export(model, inputs)})
    runner = f"{sys.executable} {STAND_IN} {{pte}} {{inputs}} {{output}}"

    with pytest.raises(ettap.EttapError, match="taps_as_outputs"):
        ettap.run(
            program, inputs, etdump=tmp_path / "d", debug_buffer=tmp_path / "b", runner=runner
        )


@pytest.mark.parametrize(
    ("is_explained", "wrong_on"), [(True, "both"), (False, "both, differently")]
)
def test_whether_the_converter_explains_a_device(is_explained, wrong_on):
    model, (x,) = floor_by_one()
    with torch.no_grad():
        device = model.head(model.stem(x)) * (1 if is_explained else -1)

    report = ettap.diagnose(model, (x,), device_outputs=[device], **SIMULATED)

    assert report.shipped.wrong_on == wrong_on
    assert ("the converter explains what the device gave" in str(report)) == is_explained


@pytest.mark.parametrize(
    ("make", "spoiled", "layer", "where"),
    [(mlp, "tanh", "act", "runtime"), (floor_by_one, "none", "layer", "pass")],
)
def test_the_runtime_is_told_from_the_converter(make, spoiled, layer, where):
    runner = f"{sys.executable} {STAND_IN} {{pte}} {{inputs}} {{output}} {spoiled}"

    report = ettap.diagnose(
        *make(), backend="coreml", runner=runner, repeat=1, check_fidelity=False
    )

    assert not report.simulated
    assert [(c.module, c.introduced_in) for c in report.culprits] == [(layer, where)]


def test_ablate_and_repro(tmp_path):
    found = ettap.ablate(*subtracts_with_alpha(), journal=tmp_path / "j", **SIMULATED)
    repro = ettap.repro(*subtracts_with_alpha(), tmp_path / "repro", **SIMULATED)

    assert found.simulated and named(found) == [("layer", "backend")]
    assert (repro.verified, repro.simulated, repro.modules) == (True, True, ("layer",))
    assert "simulat" in (tmp_path / "repro" / "report.md").read_text().lower()


def test_a_planted_fault_in_fp32():
    with planted(Fault("first", size=0.01), backend="coreml"):
        report = ettap.diagnose(*mlp(), partitioner=partitioner("FLOAT32"), simulate=True)

    assert named(report) == [("first", "backend")]


def test_it_passes_the_checks_of_a_backend():
    results = check_backend("coreml", simulate=True)

    assert [result for result in results if result.status == "failed"] == []
    assert sum(result.status == "passed" for result in results) > len(results) / 2


def test_an_unknown_pass_is_refused():
    with pytest.raises(ettap.EttapError, match="whole name"):
        ettap.configured(partitioner(), without_passes=["fuse_conv_scale"])


def test_some_of_coremltools_own_operator_tests():
    code = (
        "from benchmarks.mil_operators import run;"
        "oracle = run(2, places=['mil/ops/tests/iOS14/test_pool.py']);"
        "print('outcomes', *{outcome for outcome, _ in oracle.outcomes.values()})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert done.stdout.splitlines()[-1:] == ["outcomes passed"], done.stderr[-2000:]


def compressing():
    from executorch.backends.apple.coreml.compiler import CoreMLBackend

    int8 = {"mode": "linear_symmetric", "dtype": "int8", "granularity": "per_channel"}
    return partitioner(specs=[CoreMLBackend.generate_op_linear_quantizer_config_compile_spec(int8)])


def attention(lowest):
    """Its bias is so large a constant that it is compressed. `lowest` masks the future."""
    steps = torch.arange(64)
    bias = ((steps[:, None] - steps).abs() / -2).masked_fill(steps[:, None] < steps, lowest)
    model = nn.Sequential()
    model.stem = nn.Linear(64, 64)
    model.attend = Function(
        lambda self, x: (x @ x.mT / 64 + self.bias).softmax(-1) @ x, bias=nn.Buffer(bias)
    )
    model.head = nn.Linear(64, 64)
    return model.eval(), (torch.randn(1, 64, 64),)


def test_compressed_weights_are_a_loss_to_quantization():
    options = {"partitioner": compressing(), "simulate": True}
    target = {"metric": ettap.metrics.sqnr, "min_score": 20}

    assert_healthy(ettap.diagnose(*attention(-30), **options))
    unjudged = ettap.diagnose(*attention(-1e4), **options)
    judged = ettap.diagnose(*attention(-1e4), **options, **target)

    assert (unjudged.verdict, unjudged.quantization[0].module) == ("inconclusive", "attend")
    assert named(judged) == [("attend", "quantization")]


def test_fix_leaves_the_one_layer_uncompressed_that_does_the_harm():
    options = {"partitioner": compressing(), "metric": ettap.metrics.sqnr, "min_score": 20}

    fix = ettap.fix(*attention(-1e4), simulate=True, **options)

    assert (fix.verified, fix.in_float, fix.compression) == (True, ("attend",), None)
    assert "uncompressed=modules('attend')" in fix.code


def test_a_compression_that_is_no_gentler_is_refused():
    with pytest.raises(ettap.EttapError, match="Choose from none"):
        ettap.configured(compressing(), compression="int8")


def test_compression_hides_no_fault_of_the_converter():
    with planted(Fault("head", "weight", 0.03), backend="coreml"):
        report = ettap.diagnose(*attention(-30), partitioner=compressing(), simulate=True)

    assert named(report) == [("head", "backend")]


@pytest.mark.models
def test_an_index_that_is_calculated_from_constants_stays_in_its_range():
    case = architectures.build("t5")  # Its buckets of relative positions go through a logarithm.

    assert_healthy(ettap.diagnose(*case, partitioner=compressing(), simulate=True))
