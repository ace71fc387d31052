"""QNN's chips, its other processors, and its 16-bit recipes."""

import pickle
from dataclasses import replace

import pytest
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import nn

import ettap
from benchmarks import architectures
from benchmarks.faults import Fault, planted
from benchmarks.models import SMALL
from ettap.backends.qnn import QNN, htp_version
from ettap.conformance.checks import ConformanceChecks
from ettap.conformance.probes import Attention
from tests.support import lossy, wrong_cases
from tests.support.backends import available
from tests.support.nets import Function, mlp
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends


@pytest.fixture(autouse=True)
def sdk():
    available("qnn")


def convolutions():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3)))
    return model.eval(), (torch.randn(1, 8, 8, 8),)


def specs_of(backend):
    return backend.partitioner(True).delegation_spec.compile_specs


@pytest.mark.parametrize(("chip", "version"), [("sm8750", 79), ("Sm8450", 69), ("SM8650", 75)])
def test_the_defaults_follow_the_chip(chip, version):
    partitioner = pickle.loads(pickle.dumps(QNN.for_chip(chip).partitioner))

    assert htp_version(partitioner(True).delegation_spec.compile_specs) == version
    assert QNN.for_chip(chip).quantizers["16a8w"]().soc_info.soc_model.name == chip.upper()
    assert htp_version(specs_of(QNN)) == 75


@pytest.mark.parametrize("chip", ["SM9", "UNKNOWN_SM", ""])
def test_an_unknown_chip_gets_the_choices(chip):
    with pytest.raises(ettap.EttapError, match=r"Unknown chip .* SM8650, SM8750"):
        ettap.diagnose(*convolutions(), backend="qnn", chip=chip)


def test_a_chip_without_fp16_takes_only_a_quantized_model():
    with pytest.raises(ettap.EttapError, match="SM7675's HTP has no fp16"):
        ettap.diagnose(*convolutions(), backend="qnn", chip="SM7675")

    assert_healthy(ettap.diagnose(*convolutions(), backend="qnn", chip="SM7675", quantize="8a8w"))
    assert (
        htp_version(QNN.for_chip("SM8550").partitioner(False).delegation_spec.compile_specs) == 73
    )


def test_a_16_bit_matmul_is_not_blamed_for_a_chip_that_has_none():
    case = Function(lambda self, a, b: a @ b), (torch.randn(2, 4, 8), torch.randn(2, 8, 4))

    with pytest.raises(ettap.EttapError, match=r"SM8450's HTP \(v69\) cannot multiply"):
        ettap.diagnose(*case, backend="qnn", chip="SM8450", quantize="16a8w")

    assert_healthy(ettap.diagnose(*case, backend="qnn", chip="SM8450", quantize="8a8w"))
    assert_healthy(ettap.diagnose(*case, backend="qnn", chip="SM8550", quantize="16a8w"))


@pytest.mark.parametrize("processor", ["gpu", "lpai"])
def test_only_the_htp_has_the_htps_allowances(processor):
    from executorch.backends.qualcomm.serialization import qc_schema_serialize as serialize
    from executorch.backends.qualcomm.utils import utils

    (htp,) = specs_of(QNN)
    options = serialize.flatbuffer_to_option(htp.value)
    options.backend_options = getattr(utils, f"generate_{processor}_compiler_spec")()
    other = [CompileSpec(htp.key, serialize.option_to_flatbuffer(options))]

    assert htp_version(other) is htp_version([CompileSpec("device", b"CPU")]) is None
    assert QNN.arithmetic(other) == ettap.backends.Arithmetic(is_known=False)
    assert QNN.arithmetic([]) == QNN.arithmetic([htp])
    assert QNN.arithmetic([]).dtype == "float16"


@pytest.mark.parametrize(
    ("recipe", "precision"), [("16a8w", "int16"), ("16a4w", "int16, int4 weights")]
)
def test_16_bit_recipes_are_healthy_until_a_fault_is_planted(recipe, precision):
    case, options = convolutions(), {"backend": "qnn", "quantize": recipe, "repeat": 1}

    healthy = ettap.diagnose(*case, **options)
    with planted(Fault("1", "weight", 0.2), backend="qnn"):
        faulty = ettap.diagnose(*case, check_fidelity=False, **options)

    assert_healthy(healthy)
    assert healthy.fidelity == "bitwise"
    assert {row.precision for row in healthy.rows} == {precision}
    assert named(faulty) == [("1", "backend")]


@pytest.mark.parametrize("linear_layers", [1, 5])
def test_a_dequantization_that_is_a_step_off_behind_a_norm_is_no_fault(linear_layers):
    """At this size the emulator does that to the first four outputs, be they taps or not."""
    layers = (nn.Linear(384, 384) for _ in range(linear_layers))
    model, inputs = nn.Sequential(nn.LayerNorm(384), *layers).eval(), (torch.randn(24, 384),)

    report = ettap.diagnose(model, inputs, backend="qnn", quantize="8a8w", repeat=1)

    assert_healthy(report)
    assert (report.fidelity == "changed") == any("one quantization step" in n for n in report.notes)


def test_a_shift_of_less_than_a_step_that_only_the_untapped_program_has_is_not_excused():
    class WithoutTaps(Fault):
        def plant(self, program):
            if len(program.graph_signature.user_outputs) == 1:
                super().plant(program)

    model, inputs = convolutions()
    output = model(*inputs).detach()
    step = float(output.max() - output.min()) / 255

    with planted(WithoutTaps("2", "bias", 0.7 * step), backend="qnn"):
        report = ettap.diagnose(model, inputs, backend="qnn", quantize="8a8w", repeat=1)

    assert report.fidelity == "changed"
    assert report.verdict != "healthy"


@pytest.mark.models
def test_a_repro_compiles_for_the_chip(tmp_path):
    case = wrong_cases.in_convolutions(nn.ZeroPad2d((-1, 1, 0, 0)), torch.randn(1, 3, 12, 14))

    repro = ettap.repro(*case, tmp_path / "repro", backend="qnn", chip="sm8750", quantize="16a8w")

    assert "bad" in repro.modules and repro.verified
    assert "QcomChipset.SM8750" in (repro.folder / "repro.py").read_text()


@pytest.mark.models
def test_4_bit_layers_get_8_bits_before_they_are_left_in_float():
    model, inputs, _ = lossy.outlying_weights()
    model[1].weight.data[:, 0] = 3
    options = {"chip": "SM8750", "quantize": "16a4w", "metric": ettap.metrics.sqnr, "min_score": 25}

    fix = ettap.fix(model, inputs, backend="qnn", **options)

    assert fix.verified, fix
    assert "1" in fix.finer and not fix.in_float, fix


@pytest.mark.models
@pytest.mark.parametrize("model", SMALL)
def test_16a8w_is_healthy(model):
    assert_healthy(ettap.diagnose(*SMALL[model](), backend="qnn", quantize="16a8w"))


def masked_softmax(self, scores, keep):
    return (scores + torch.where(keep > 0, 0.0, torch.finfo(torch.float32).min)).softmax(-1)


def test_a_mask_that_saturates_before_a_softmax_is_no_fault():
    inputs = torch.randn(1, 8, 8), torch.tensor([[[1.0] * 5 + [0.0] * 3]])

    report = ettap.diagnose(Function(masked_softmax), inputs, backend="qnn", repeat=1)

    assert_healthy(report)
    assert any("do the outputs no harm" in note for note in report.notes)


@pytest.mark.parametrize("is_gated_inside", [True, False])
def test_a_gate_that_a_pass_drops_is_put_down_to_its_norm(is_gated_inside):
    def forward(self, x):
        unit = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        if is_gated_inside:
            return self.weight * (unit * x.sigmoid())
        return self.weight * unit * x.sigmoid()

    norm = Function(forward, weight=nn.Parameter(torch.rand(16) + 0.5))

    report = ettap.diagnose(*mlp(norm=norm, mix=nn.Linear(16, 16)), backend="qnn", repeat=1)

    assert named(report) == [("norm", "pass")] * is_gated_inside
    assert report.verdict == ("faulty" if is_gated_inside else "healthy")


def with_the_second_layer_in_blocks():
    from executorch.backends.qualcomm.quantizer import quantizer as qualcomm

    types, quantizer = qualcomm.QuantDtype, qualcomm.QnnQuantizer()
    quantizer.set_default_quant_config(types.use_16a8w, is_linear_per_channel=True)
    in_blocks = qualcomm.ModuleQConfig(types.use_16a4w_block, is_linear_per_channel=True)
    quantizer.set_submodule_qconfig_list([(lambda node: node.name == "linear_1", in_blocks)])
    quantizer.set_block_size_map({"linear_1": (1, 32)})
    return quantizer


@pytest.mark.parametrize(("spread", "culprits"), [(1, []), (64, [("1", "precision")])])
def test_block_scales_that_the_format_rounds_are_a_fault_only_if_that_does_harm(spread, culprits):
    model = nn.Sequential(nn.Linear(16, 128), nn.Linear(128, 128, bias=False), nn.Linear(128, 8))
    with torch.no_grad():  # The function stays the same.
        model[1].weight[:, :32] *= spread
        model[0].weight[:32] /= spread
        model[0].bias[:32] /= spread
    options = {"backend": "qnn", "quantize": with_the_second_layer_in_blocks(), "repeat": 1}

    report = ettap.diagnose(model.eval(), (torch.randn(1, 8, 16),), **options)

    assert (report.verdict, named(report)) == ("faulty" if culprits else "healthy", culprits)
    assert report.quantization[0].module == "1"


def decoding(is_masked):
    """Each call writes one row of a buffer that QNN takes over, and sums the rows."""

    def forward(self, x, position):
        self.rows.index_copy_(1, position, x)
        rows = torch.where(self.steps <= position, self.rows, 0.0) if is_masked else self.rows
        return rows.sum(1)

    buffers = {"rows": torch.ones(1, 4, 32), "steps": torch.arange(4).view(1, 4, 1)}
    cache = Function(forward, **{name: nn.Buffer(value) for name, value in buffers.items()})
    layers = {"stem": nn.Linear(16, 32), "cache": cache, "head": nn.Linear(32, 8)}
    model = Function(lambda self, x, at: self.head(self.cache(self.stem(x), at)), **layers)
    return model, [(torch.randn(1, 1, 16), torch.tensor([at])) for at in range(3)]


def test_what_a_buffer_starts_with_is_a_fault_only_if_it_is_used():
    masked, summed = (ettap.diagnose(*decoding(each), backend="qnn") for each in (True, False))

    assert_healthy(masked)
    assert summed.verdict == "faulty"
    assert {culprit.module for culprit in summed.culprits} == {"cache"}


def test_a_table_that_the_delegate_calculates_is_rounded_too():
    def forward(self, x):
        return x * (torch.arange(12.0)[:, None] * self.frequencies).cos()

    model = Function(forward, frequencies=nn.Buffer(0.6 ** torch.arange(16.0)))

    assert_healthy(ettap.diagnose(model, (torch.randn(2, 12, 16),), backend="qnn", repeat=1))


def test_a_fault_in_such_a_table_is_not_put_down_to_its_reader():
    table = Function(
        lambda self: nn.functional.pad(self.values.sin(), (-1, 1)),
        values=nn.Buffer(torch.randn(1, 3, 4, 8)),
    )
    scale = Function(lambda self, x, by: x * by)
    model = Function(lambda self, x: self.scale(x, self.table()), table=table, scale=scale)

    report = ettap.diagnose(model, (torch.randn(1, 3, 4, 8),), backend="qnn", repeat=1)

    assert named(report) == [("table", "backend")]


def test_what_a_decomposed_attention_loses_is_not_put_down_to_the_next_layer():
    def attend(self, x, mask):
        heads = x.view(1, 6, 2, 8).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)
        return mixed.transpose(1, 2).reshape(1, 6, 16)

    layers = {"attend": Function(attend), "out": nn.Linear(16, 16)}
    model = Function(lambda self, x, mask: self.out(self.attend(x, mask)), **layers)
    mask = torch.tensor([[0.0] * 4 + [-255.0] * 2]).expand(6, 6).contiguous()

    report = ettap.diagnose(model, (torch.randn(1, 6, 16), mask), backend="qnn", quantize="8a8w")

    harms = {loss.module: loss.harm.sqnr for loss in reversed(report.quantization) if loss.harm}
    assert harms["attend"] < harms["out"] - 6


@pytest.mark.models
@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("efficientnet", "8a8w"),  # Its products of two activations are a third of a step off.
        ("roberta", "16a8w"),  # Its integer taps hold garbage, and one of them is an index.
        ("mobilenetv2", "16a4w"),  # Its short sums show that their low byte is dropped.
        ("levit", "16a4w"),  # A tap on its split lacks the clipping that the readers have.
        ("edgenext", "16a8w"),  # The graph that the quantizer prepares cannot be copied.
    ],
)
def test_a_right_program_of_others_design_is_faithful(architecture, recipe):
    case = architectures.build(architecture)

    report = ettap.diagnose(*case, backend="qnn", quantize=recipe, repeat=1)

    assert (report.loss.is_faithful, report.culprits) == (True, []), report


def test_a_cancellation_is_found_behind_values_that_are_exact():
    model, (x,) = mlp(shift=Function(lambda self, x: (x + 4000) - 4000))

    report = ettap.diagnose(model, (x[None],), backend="qnn", repeat=1)

    assert named(report) == [("shift", "precision")]


@pytest.mark.parametrize("activation", [lambda x: x * x.sigmoid(), nn.functional.gelu])
def test_no_tap_parts_a_convolution_from_the_activation_behind_its_reshapes(activation):
    def forward(self, x):
        return self.out(activation(self.conv(x).permute(0, 3, 1, 2).squeeze(-1)))

    model = Function(forward, conv=nn.Conv2d(64, 128, 1), out=nn.Linear(128, 64))

    report = ettap.diagnose(model, (torch.randn(1, 64, 1, 1),), backend="qnn", repeat=1)

    assert (report.verdict, report.fidelity) == ("healthy", "bitwise")


def split_into_heads(quantized=False):
    return QNN.variants["use_mha2sha"].partitioner(quantized)


@pytest.mark.parametrize(("key_heads", "tokens"), [(4, 3), (2, 3), (2, 1), (1, 3)])
def test_not_even_forced_taps_spoil_the_split_into_heads(key_heads, tokens):
    model = Attention(key_heads=key_heads).eval()
    inputs = model.example_inputs(tokens)

    def outputs(partitioner):
        exported = {"forward": torch.export.export(model, inputs)}
        return ettap.run(QNN.lower(exported, [partitioner], None, None).to_executorch(), inputs)[0]

    plain = outputs(split_into_heads())
    with pytest.warns(ettap.EttapWarning) as notices:
        forced = outputs(ettap.TappingPartitioner(split_into_heads(), ettap.taps.everything()))

    torch.testing.assert_close(plain, model(*inputs), atol=0.01, rtol=0)
    assert torch.equal(outputs(ettap.TappingPartitioner(split_into_heads())), plain)
    assert torch.equal(forced, plain)
    assert any("could make the backend compute wrongly" in str(n.message) for n in notices)


@pytest.mark.parametrize("recipe", [None, "16a8w"])
def test_an_attention_that_is_split_into_heads_is_healthy_until_a_fault_is_planted(recipe):
    model = Attention().eval()
    case = model, model.example_inputs()
    options = {"partitioner": split_into_heads(bool(recipe)), "quantize": recipe, "repeat": 1}

    healthy = ettap.diagnose(*case, **options)
    with planted(Fault("key", "weight", 0.3), backend="qnn"):
        faulty = ettap.diagnose(*case, **options)

    assert_healthy(healthy)
    assert healthy.fidelity == "bitwise"
    assert named(faulty) == [("key", "backend")]


def test_the_checks_notice_taps_that_spoil_the_split_into_heads():
    careless = replace(QNN, fusion=replace(QNN.fusion, barred=lambda graph, specs: set()))

    result = ConformanceChecks(careless).check("results")

    assert result.status == "failed"
