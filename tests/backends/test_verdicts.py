"""The same verdict on every real runtime, or its simulator. Vulkan joins in where it has one."""

import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from benchmarks.models import MODELS
from benchmarks.seven_bits import with_seven_bit_weights
from ettap.backends import backend_named
from tests.support import wrong_cases
from tests.support.backends import available, has_vnni, runs_here
from tests.support.nets import Function, residual, transformer_block
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends

SETTINGS = [("qnn", None), ("qnn", "int8"), ("openvino", None), ("coreml", None), ("vulkan", None)]


def running(name):
    if not (runs_here(backend := available(name)) or backend.simulator):
        pytest.skip(f"the installed runtime does not have {name}")
    return name


@pytest.mark.parametrize(("name", "recipe"), SETTINGS)
@pytest.mark.parametrize(("make", "layer"), [(residual, "first.0"), (transformer_block, "v")])
def test_healthy_until_a_fault_is_planted(name, recipe, make, layer):
    options, (model, inputs) = {"backend": running(name), "quantize": recipe}, make()

    healthy = ettap.diagnose(model, inputs, **options)
    with planted(Fault(layer, "weight", 0.1), backend=name):
        faulty = ettap.diagnose(model, inputs, check_fidelity=False, **options)

    assert_healthy(healthy)
    assert healthy.fidelity == "bitwise"
    assert {row.status for row in healthy.rows} == {"ok"}
    assert named(faulty) == [(layer, "backend")]


def test_openvinos_int8_is_wrong_in_its_products_just_where_the_processor_lacks_vnni():
    """There its int8 convolutions saturate."""
    report = ettap.diagnose(*residual(), backend=running("openvino"), quantize="int8")

    assert (report.verdict, report.fidelity) == ("healthy" if has_vnni() else "faulty", "bitwise")
    assert bool(report.culprits) != has_vnni()
    assert {culprit.ops[0] for culprit in report.culprits} <= {"convolution", "addmm"}
    assert all(culprit.local_sqnr < 35 for culprit in report.culprits)


@pytest.mark.models
@pytest.mark.parametrize(
    ("model", "recipe"),
    [("resnet18", "int8"), ("mobilenetv2", "int8"), ("distilbert", "int8_transformer")],
)
def test_with_vnni_openvinos_int8_is_healthy(model, recipe):
    if not has_vnni():
        pytest.skip("this processor has no VNNI")

    assert_healthy(ettap.diagnose(*MODELS[model](), backend=running("openvino"), quantize=recipe))


def openvinos_exact_int8():
    """With weights of seven bits, which no processor's kernels saturate."""
    quantizer = with_seven_bit_weights(backend_named(running("openvino")), "int8")
    return {"backend": "openvino", "quantize": quantizer}


def test_a_tenth_too_much_in_a_weight_that_the_backend_quantizes_is_20_db():
    with planted(Fault("d", "weight", 0.1), backend=running("openvino")):
        report = ettap.diagnose(*two_sums(), **openvinos_exact_int8())

    assert [(c.module, round(c.local_sqnr)) for c in report.culprits] == [("d", 20)]


def two_sums():
    """No tap goes on a summand, so one stretch holds `a`, `b`, `c` and both sums."""

    def forward(self, x):
        h = (self.a(x) + self.b(x)).relu()
        return self.d(self.c(x) + h)

    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in "abcd"}
    return Function(forward, **layers), (torch.randn(1, 16, 16, 16),)


@pytest.mark.parametrize("layer", ["a", "b"])
def test_a_fault_that_a_fused_sum_hides_is_named_from_closer_up(layer):
    model, inputs = two_sums()

    healthy = ettap.diagnose(model, inputs, **openvinos_exact_int8())
    with planted(Fault(layer, "channel", 0.02), backend="openvino"):
        faulty = ettap.diagnose(model, inputs, **openvinos_exact_int8())

    assert_healthy(healthy)
    assert named(faulty) == [(layer, "backend")]


@pytest.mark.parametrize("layer", ["a", "b"])
def test_a_fault_that_only_the_closer_build_has_is_not_blamed(layer):
    class InTheThirdBuild(Fault):
        builds = 0

        def plant(self, program):
            self.builds += 1
            if self.builds == 3:
                super().plant(program)

    with planted(InTheThirdBuild(layer, "channel", 0.1), backend="openvino"):
        report = ettap.diagnose(*two_sums(), **openvinos_exact_int8())

    assert_healthy(report)


def test_on_qnn_a_shift_of_less_than_a_step_is_named():
    with planted(Fault("second.0", "bias", 0.002), backend=running("qnn")):
        report = ettap.diagnose(*residual(), backend="qnn", quantize="int8", check_fidelity=False)

    assert named(report) == [("second.0", "backend")]
    assert round(max(row.local.steps for row in report.rows)) == 1


@pytest.mark.parametrize(("layer", "kind"), [("1", "operator"), ("0", "weight")])
def test_a_group_that_qnn_fuses_in_int8_is_split_to_name_its_layer(layer, kind):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).eval()

    with planted(Fault(layer, kind, 0.3), backend=running("qnn")):
        report = ettap.diagnose(model, (torch.randn(1, 16, 32),), backend="qnn", quantize="int8")

    assert named(report) == [(layer, "backend")]
    assert not {"linear", "gelu"} <= set(report.culprits[0].ops)


def test_the_reshapes_that_qnn_puts_in_do_not_merge_the_layers_quantization_losses():
    report = ettap.diagnose(*transformer_block(), backend=running("qnn"), quantize="int8")

    losses = {loss.module: loss for loss in report.quantization}
    assert [losses[name].ops for name in ("norm1", "norm2")] == [("layer_norm",)] * 2
    assert losses["down"].ops == ("linear",)
    # The HTP fuses these two, so the loss may be either's.
    assert losses["up"].ops == ("linear", "gelu")
    assert [name for name in ("up", "down") if "or another" in losses[name].problem] == ["up"]


def test_sparse_taps_on_qnns_int8_are_narrowed_to_the_layer():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))).eval()
    options = {"backend": running("qnn"), "quantize": "int8", "taps": ettap.taps.modules("3")}

    with planted(Fault("1", "weight", 0.3), backend="qnn"):
        report = ettap.diagnose(model, (torch.randn(1, 8, 8, 8),), **options)

    assert [culprit.modules for culprit in report.culprits] == [("1",)]


@pytest.mark.models
@pytest.mark.parametrize("model", ["resnet18", "mobilenetv2"])
def test_qnns_int8_is_healthy(model):
    assert_healthy(ettap.diagnose(*MODELS[model](), backend=running("qnn"), quantize="int8"))


def test_on_qnn_a_value_is_put_on_a_second_grid_for_a_layer_of_another_precision():
    backend, (model, inputs) = backend_named(running("qnn")), residual()
    from executorch.backends.qualcomm.quantizer import quantizer as qnn

    def diagnose():
        quantizer = backend.quantizers["int8"]()
        wide = qnn.ModuleQConfig(qnn.QuantDtype.use_16a8w, is_conv_per_channel=True)
        quantizer.set_submodule_qconfig_list([(qnn.get_submodule_name_predicate("first"), wide)])
        return ettap.diagnose(model, inputs, backend="qnn", quantize=quantizer)

    healthy = diagnose()
    with planted(Fault("first.0", "weight", 0.05), backend="qnn"):
        faulty = diagnose()

    assert_healthy(healthy)
    assert min(row.local_sqnr for row in healthy.rows if row.module.startswith("second")) > 45
    assert named(faulty) == [("first.0", "backend")]


def test_qnns_overflow_makes_no_inf_and_is_still_called_by_name():
    boost = nn.Conv2d(3, 4, 1)
    nn.init.constant_(boost.weight, 300.0)
    model = Function(lambda self, x: self.head(self.boost(x)), boost=boost, head=nn.Conv2d(4, 2, 1))

    report = ettap.diagnose(model, (torch.full((1, 3, 4, 4), 200.0),), backend=running("qnn"))

    assert named(report) == [("boost", "precision")]
    assert "fp16 overflow" in report.culprits[0].problem


def test_qnns_own_flow_is_tapped_afterwards_and_read_from_files(tmp_path):
    backend, (model, inputs) = backend_named(running("qnn")), residual()
    from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(
        torch.export.export(model, inputs).module(), backend.quantizers["int8"]()
    )
    prepared(*inputs)
    specs = backend.partitioner(True).delegation_spec.compile_specs
    edge = to_edge_transform_and_lower_to_qnn(convert_pt2e(prepared), inputs, specs)
    files = {"etdump": tmp_path / "m.etdp", "debug_buffer": tmp_path / "m.bin"}

    program = ettap.tap(edge).to_executorch()

    ettap.save_etrecord(program, tmp_path / "m.etrecord", inputs)
    assert torch.equal(
        ettap.run(program, inputs, **files)[0], ettap.run(edge.to_executorch(), inputs)[0]
    )
    report = ettap.analyze(tmp_path / "m.etrecord", reference=model, **files)
    assert_healthy(report)
    # The reference has its batch norms and its activations' quantization back.
    assert {row.precision for row in report.rows} == {"int8"}
    assert max(row.local.steps for row in report.rows) <= 2
    assert min(loss.local_sqnr for loss in report.quantization) > 25


@pytest.mark.parametrize(
    "name",
    [
        "qnn",
        "openvino",
        pytest.param("coreml", marks=pytest.mark.models),
        pytest.param("vulkan", marks=pytest.mark.models),
    ],
)
def test_check_backend_finds_nothing_amiss(name):
    results = ettap.testing.check_backend(available(name))

    assert [result for result in results if result.status == "failed"] == []
    skipped = [result for result in results if result.status == "skipped"]
    assert len(skipped) <= (0 if runs_here(backend_named(name)) else len(results) - 2), skipped


@pytest.mark.parametrize(
    ("layer", "kind", "words"),
    [
        (nn.ZeroPad2d((-1, 1, 0, 0)), "backend", "is computed wrongly by QNN"),
        (nn.AdaptiveAvgPool2d(5), "kernel", "is not delegated and has no kernel"),
    ],
    ids=["a tap that the next layer does not read", "a missing kernel"],
)
def test_a_real_fault_on_qnn_names_its_layer_alone(layer, kind, words):
    model, inputs = wrong_cases.in_convolutions(layer, torch.randn(1, 3, 12, 14))

    report = ettap.diagnose(model, inputs, backend=running("qnn"))

    assert named(report) == [("bad", kind)]
    assert words in str(report).splitlines()[0]
