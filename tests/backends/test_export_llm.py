"""ExecuTorch's own exporters of language models, unedited, on a tiny Llama."""

import os
from dataclasses import replace

import pytest
import torch

import ettap
from benchmarks.exporters import ON_AN_NPU, export_llm, qualcomm_llama
from ettap.eager.interpreter import Interpreter
from ettap.eager.tokens import Divergence
from ettap.recording.recording import RecordingFile
from tests.support.backends import available
from tests.support.reports import assert_healthy, named

pytestmark = pytest.mark.backends


@pytest.fixture
def set_up(monkeypatch):
    def backend(name):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        for library in available(name).libraries([], False):
            monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)

    return backend


@pytest.fixture
def export(tmp_path, set_up):
    def case(name, *more, blocks=1):
        set_up(name)
        return replace(export_llm(tmp_path, True, (*ON_AN_NPU[name], *more), blocks), backend=name)

    return case


def methods_at_fault(report):
    return {(culprit.method, culprit.module, culprit.kind) for culprit in report.culprits}


@pytest.mark.parametrize("backend", ON_AN_NPU)
def test_a_right_program_is_healthy(export, backend, tmp_path):
    report = export(backend).diagnosed(tmp_path)

    assert_healthy(report)
    assert (report.fidelity, report.language.top1) == ("bitwise", 1)


@pytest.mark.parametrize(("backend", "layer"), [("qnn", "w1.conv"), ("coreml", "w1")])
def test_a_fault_in_one_block_of_three_is_named(export, backend, layer, tmp_path):
    module = f"layers.1.feed_forward.{layer}"
    case = replace(export(backend, blocks=3), module=module, kind="weight")

    report = case.with_the_fault().diagnosed(tmp_path)

    assert (named(report), report.language.at_fault) == ([(module, "backend")], ("backend",))


@pytest.mark.parametrize("bits", ["16a4w", "8a8w", "16a16w"])
def test_what_qnns_quantization_loses_is_what_a_plain_run_loses(export, bits, tmp_path):
    """Its cache holds integers in float tensors, which is no fault."""
    case = export("qnn", f"quantization.pt2e_quantize=qnn_{bits}")
    (tmp_path / "t.txt").write_text("w3 w17 w40 w9 w11 w5 w33 w60")
    options = {"text": tmp_path / "t.txt", "tokenizer": tmp_path / "tokenizer.json"}

    report = ettap.diagnose(recording := case.recorded(tmp_path), max_kl=0, **options)

    calls = [
        (torch.tensor([[int(word[1:])]]), torch.tensor([position]))
        for position, word in enumerate(options["text"].read_text().split())
    ]
    in_float = RecordingFile(recording).chosen(None).exports["forward"].float_program
    expected = torch.cat([call[0] for call in Interpreter(in_float).results(calls)])
    actual = torch.cat([call[0] for call in ettap.run(tmp_path / "llm.pte", calls)])
    plain = Divergence.of(reference=expected.flatten(0, -2), actual=actual.flatten(0, -2))
    assert report.language.kl == pytest.approx(plain.mean)
    assert (report.fidelity, report.language.at_fault) == ("bitwise", ("quantization",))
    assert [culprit.kind for culprit in report.culprits] == ["quantization"]
    assert "calibrated on placeholders" in str(report)


def test_core_mls_compression_is_a_loss_to_quantization_with_a_flag_to_mend_it(export, tmp_path):
    recording = export("coreml", "backend.coreml.quantize=b4w").recorded(tmp_path)
    options = {"prompt": "w3 w17 w40", "tokenizer": tmp_path / "tokenizer.json", "new_tokens": 4}

    fix = ettap.fix(recording, max_kl=1e-6, **options)

    before = fix.before
    assert (before.loss.is_faithful, before.language.at_fault) == (True, ("quantization",))
    assert (fix.verified, fix.compression) == (True, "none"), fix
    assert fix.advice == ("In export_llm, that is to leave out backend.coreml.quantize.",)


def test_qualcomms_own_flow_is_faithful_and_gets_a_line_for_its_recipe(set_up, tmp_path):
    set_up("qnn")
    case = qualcomm_llama(tmp_path)
    (tmp_path / "t.txt").write_text(f"{case.flags[1]} " * 4)
    options = {"text": tmp_path / "t.txt", "tokenizer": tmp_path / "pieces.model", "max_kl": 0}

    fix = ettap.fix(case.recorded(tmp_path), new_tokens=2, **options)

    before = fix.before
    assert (before.fidelity, before.loss.is_faithful, before.causes) == ("bitwise", True, [])
    assert {row.method for row in before.rows} == {"kv_forward", "prefill_forward"}
    assert (before.language.at_fault, fix.verified, fix.curve) == (("quantization",), False, ())
    assert fix.advice[-1].startswith("    .add_regex({'layers")


def test_a_fault_in_one_block_of_three_is_named_in_qualcomms_prefill_and_decode(set_up, tmp_path):
    set_up("qnn")
    case = replace(qualcomm_llama(tmp_path, 3), module=(module := "layers.1.feed_forward.w1_conv"))

    report = case.with_the_fault().diagnosed(tmp_path)

    assert methods_at_fault(report) == {
        (method, module, "backend") for method in ("kv_forward", "prefill_forward")
    }
