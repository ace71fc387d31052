"""XNNPACK's real Arm kernels, under QEMU."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.targets.emulator import CORES, QEMU, RUNNER, EmulatedCore, emulator_folder
from tests.support.half_precision import faint, faint_divisor, faint_under_a_bias, long_sum
from tests.support.lowering import lower, lower_tapped
from tests.support.nets import mlp, residual, transformer_block
from tests.support.random_graphs import lower_plainly, random_graphs, random_inputs
from tests.support.reports import assert_healthy, is_doubted_only_for_arm, named
from tests.test_cli import command
from tests.test_docs import BLOCK, ROOT, commands_in, run_command, shows

pytestmark = pytest.mark.arm

WITH_FP16 = ("cortex-a76", "cortex-a710")
# As QEMU 7.2 does with its newest core: an int8 kernel is wrong, and all else is right.
WRONG_IN_INT8 = """#!/bin/sh
'{qemu}' "$@" || exit
for last; do :; done
case "$2 $PWD" in cortex-a710*/int8) cp "$last/0-5.bin" "$last/0-6.bin";; esac
"""


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(Path(sys.prefix, "share")))


def in_fp16(model, inputs):
    return model.half(), tuple(x.half() for x in inputs)


def test_an_overflow_is_doubted_here_named_on_the_phones_core_and_mended(tmp_path):
    model, inputs = long_sum()
    with ettap.capture() as captured:
        lower(model, inputs)
    captured.save(recording := tmp_path / "m.ettap")

    here = command("diagnose", recording)
    there = command("diagnose", recording, "--device", "Cortex-A76")
    mended = command("fix", recording, "--device", "arm", "--out", tmp_path / "mended.pte")

    assert (here.exit_code, there.exit_code, mended.exit_code) == (3, 1, 0)
    assert "--device cortex-a76" in here.stdout
    assert there.stdout.startswith("FAULTY: wide") and "down by a factor of 2." in there.stdout
    assert "emulated" in there.stdout and " ms a call" not in mended.stdout
    (actual,) = ettap.run(tmp_path / "mended.pte", inputs, device="cortex-a76")
    torch.testing.assert_close(actual, model(*inputs), rtol=0.01, atol=0.1)


def test_the_walk_through(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = [block for _, _, block in BLOCK.findall((ROOT / "docs/symptoms.md").read_text())]
    at = next(i for i, block in enumerate(blocks) if block.startswith("ettap setup arm"))

    printed = "".join(run_command(*each) for each in commands_in(blocks[at]))

    assert shows("... " + blocks[at + 1], printed), printed


def test_one_report_names_the_cores_on_which_a_layer_fails(tmp_path):
    report = ettap.diagnose(*long_sum(as_convolution=True), device="arm", cache=False)

    assert (named(report), report.culprits[0].cores) == ([("wide", "precision")], WITH_FP16)
    assert [each.verdict for each in report.cores] == ["healthy", "faulty", "faulty"]
    assert report.builds == 2
    assert re.search(r"cortex-a53 +cortex-a76 +cortex-a710", str(report))
    assert report.to_dataframe().loc[0, "cortex-a53_status"] == "ok"
    report.to_json(tmp_path / "report.json")
    assert str(ettap.Report.load(tmp_path / "report.json")) == str(report)


def test_a_harmful_flush_is_precision_and_the_scale_that_is_advised_cures_it():
    report = ettap.diagnose(*faint(), device="cortex-a76")

    assert named(report) == [("quiet", "precision")] and "flushes" in report.culprits[0].problem
    factor = int(re.search(r"up by a factor of (\d+)", report.culprits[0].advice)[1])
    torch.manual_seed(0)
    assert_healthy(ettap.diagnose(*faint(factor), device="cortex-a76"))


def test_a_small_flush_that_is_magnified_is_precision():
    report = ettap.diagnose(*faint_under_a_bias(), device="cortex-a76")

    assert named(report) == [("quiet", "precision")] and report.culprits[0].local_sqnr > 34


def test_a_flushed_divisor_is_precision():
    report = ettap.diagnose(*faint_divisor(), device="cortex-a76")

    assert report.verdict == "faulty" and {kind for _, kind in named(report)} == {"precision"}


def test_a_harmless_flush_is_no_culprit_through_a_runner_of_the_users():
    runner = [*EmulatedCore.trusted("cortex-a76").prefix, emulator_folder() / RUNNER]

    report = ettap.diagnose(*faint(beside=100.0), runner=runner)

    assert report.verdict == "healthy" and "to flushing" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("recipe", "kind", "size"),
    [(None, "weight", 0.03), ("int8", "weight", 0.2), ("8da4w", "scale", 0.2)],
)
def test_a_transformer_is_healthy_and_a_planted_fault_is_named_on_each_core(recipe, kind, size):
    model, inputs = transformer_block() if recipe else in_fp16(*transformer_block())
    options = {"quantize": recipe, "device": "arm", "repeat": 1, "cache": False}

    healthy = ettap.diagnose(model, inputs, **options)
    with planted(Fault("up", kind, size)):
        faulty = ettap.diagnose(model, inputs, **options)

    assert [each.verdict for each in healthy.cores] == ["healthy"] * 3, healthy
    assert (named(faulty), faulty.culprits[0].cores) == ([("up", "backend")], CORES)


@given(model=random_graphs(), scale=st.sampled_from([1e-3, 0.03, 1]))
def test_the_forecast_for_a_random_graph_is_what_the_core_does(model, scale):
    model, inputs = in_fp16(model, [x * scale for x in random_inputs()])
    lower_plainly(model, inputs)
    options = {"check_fidelity": False, "repeat": 1}

    here, there = (ettap.diagnose(model, inputs, device=d, **options) for d in (None, "cortex-a76"))

    assert {kind for _, kind in named(there)} <= {"precision"}, there
    assert is_doubted_only_for_arm(here) == (there.verdict == "faulty"), (here, there)


def test_batch_norms_with_dead_channels_raise_no_alarm():
    model, inputs = residual()
    model.first[1].weight.data[:4], model.first[1].bias.data[:4] = 1e-4, 1e-3

    assert ettap.diagnose(*in_fp16(model, inputs), device="cortex-a76").verdict == "healthy"


def test_a_flush_inside_an_activation_is_no_fault_of_the_backend():
    x = torch.linspace(-0.02, 0.02, 1024).half().reshape(4, 256)

    assert_healthy(ettap.diagnose(nn.Sequential(nn.Hardswish()).eval(), (x,), device="cortex-a76"))


def test_a_stored_run_keeps_the_core_and_its_arithmetic(tmp_path):
    program = lower_tapped(*(case := faint()))
    with pytest.warns(ettap.EttapWarning, match="fp16"):
        ettap.save_etrecord(program, tmp_path / "record", case[1])

    ettap.run(program, case[1], device="cortex-a710", save_outputs=tmp_path / "run")

    report = ettap.analyze(tmp_path / "record", outputs=tmp_path / "run")
    assert named(report) == [("quiet", "precision")]
    assert "It ran on the cortex-a710, emulated by QEMU." in report.notes


def test_the_other_questions_take_a_core(tmp_path):
    model, inputs = long_sum()

    assert [c.module for c in ettap.ablate(model, inputs, device="cortex-a76").culprits] == ["wide"]
    ettap.repro(model, inputs, tmp_path / "bug", device="arm", random_weights=False)
    assert "on the cortex-a76, emulated" in "".join(
        file.read_text() for file in tmp_path.glob("bug/*.md")
    )
    with pytest.raises(ettap.EttapError, match="ablate takes one core at a time"):
        ettap.ablate(model, inputs, device="arm")


def test_an_operator_without_a_kernel_is_named_as_on_the_host():
    case = nn.Sequential(nn.ReLU(), nn.AvgPool3d(2)).eval(), (torch.randn(1, 2, 4, 4, 4),)

    report = ettap.diagnose(*case, device="cortex-a710")

    assert ([c.module for c in report.culprits], report.failure.stage) == (["1"], "load")


def test_the_runner_has_the_weight_cache_of_apps():
    layers = [nn.Linear(8, 8, bias=False) for _ in range(2)]
    layers[1].weight.data = 2 * layers[0].weight.data
    case = nn.Sequential(*layers).eval(), (torch.randn(4, 8),)

    report = ettap.diagnose(*case, quantize="dynamic_int8", device="cortex-a53")

    assert named(report) == [("1", "backend")]


def test_the_runner_has_torchaos_kernels():
    words = [*EmulatedCore.trusted("cortex-a76").prefix, "--list", emulator_folder() / RUNNER]

    assert b"libexecutorch_kernels_torchao" in subprocess.check_output(words)


def test_a_core_that_gets_known_answers_wrong_is_refused(tmp_path, monkeypatch):
    real = emulator_folder()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    shutil.copytree(real, copy := emulator_folder(), ignore=shutil.ignore_patterns("qemu*"))
    (copy / QEMU).write_text(WRONG_IN_INT8.format(qemu=real / QEMU))
    (copy / QEMU).chmod(0o755)

    again = command("setup", "arm")

    assert again.exit_code == 2 and "Installing" not in again.stdout
    assert "cortex-a76: it gives the known answers" in again.stdout
    with pytest.raises(ettap.EttapError, match=r"cortex-a710 is refused.*\(int8 sum\)"):
        ettap.diagnose(*mlp(), device="cortex-a710")
