"""`diff` on real lowerings: each regression is worse, and has a twin that stays quiet."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import to_edge
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ettap
from benchmarks.faults import Fault, planted
from ettap import metrics
from tests.support.lowering import lower
from tests.test_cli import command

pytestmark = pytest.mark.slow

torch.manual_seed(0)
NET = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)).eval()
X, SAMPLES = (torch.randn(1, 32),), torch.randn(60, 32)
SCORED = {"quantize": "int8", "metric": metrics.top1, "samples": SAMPLES, "min_score": 0.1}


def changes(before, after, **options):
    found = ettap.diff(before, after, **options)
    return found.is_worse, {f.name: f.change for f in found.figures if f.change != "same"}


def other_head(by=1.0):
    other = copy.deepcopy(NET)
    other[2].weight.data += by * torch.randn(10, 64)
    return other


@pytest.fixture(scope="module")
def base():
    return ettap.diagnose(NET, X)


def test_layers_that_leave_the_delegate(base):
    off = ettap.ExcludingPartitioner(XnnpackPartitioner(), ettap.taps.modules("2"))
    fallen = ettap.diagnose(NET, X, partitioner=off)

    assert changes(base, ettap.diagnose(NET, X)) == (False, {})
    assert changes(base, fallen) == (True, {"layers delegated": "worse"})
    assert [layer.module for layer in ettap.diff(base, fallen).worse] == ["2"]
    assert changes(fallen, base) == (False, {"layers delegated": "better"})
    with planted(Fault("2")):
        assert not ettap.diff(ettap.diagnose(NET, X), fallen).is_worse  # That is the cure.


def test_a_model_with_other_weights(base):
    weights, outputs = "the model's own weights", "the model's own outputs"
    on_other_inputs = ettap.diagnose(other_head(), (SAMPLES[:1],))

    assert changes(base, ettap.diagnose(other_head(), X)) == (
        True,
        {weights: "differs", outputs: "worse"},
    )
    assert changes(base, ettap.diagnose(other_head(1e-7), X)) == (False, {weights: "differs"})
    assert changes(base, on_other_inputs) == (False, {weights: "unknown"})
    assert "2.weight" in str(found := ettap.diff(base, on_other_inputs)) and found.is_unsure


def test_a_score_that_falls_and_other_calibration_data():
    small = (X[0] * 0.1,)
    good, other, bad = (
        ettap.diagnose(NET, small, calibration=data, **SCORED)
        for data in (SAMPLES, torch.randn(60, 32), [small])
    )

    assert not (ettap.diff(good, other).is_worse or ettap.diff(other, good).is_worse)
    assert changes(good, bad)[1]["score by top1 against the float model"] == "worse"
    assert not ettap.diff(good, bad, max_drop=0.9).is_worse


def test_outputs_that_lose_more_and_a_program_that_grows(base):
    good, clipped = (
        ettap.diagnose(NET, X, quantize="int8", calibration=SAMPLES * by) for by in (1, 0.4)
    )

    assert changes(good, clipped)[1]["outputs against the float model"] == "worse"
    assert changes(good, base)[1]["size"] == "worse"
    assert changes(base, good)[1]["size"] == "better"


def int8(data=SAMPLES, *, per_channel=True):
    config = xq.get_symmetric_quantization_config(is_per_channel=per_channel)
    graph = torch.export.export(NET, X).module()
    prepared = prepare_pt2e(graph, xq.XNNPACKQuantizer().set_global(config))
    for sample in data.split(1):
        prepared(sample)
    return lower(convert_pt2e(prepared), X)


def test_bare_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = {
        "float": lower(NET, X),
        "again": lower(NET, X),
        "other": lower(other_head(0.01), X),
        "portable": to_edge(torch.export.export(NET, X)).to_executorch(),
        "batched": lower(NET, (SAMPLES[:2],)),
        "int8": int8(),
        "recalibrated": int8(torch.randn(60, 32)),
        "per_tensor": int8(per_channel=False),
    }
    for name, program in programs.items():
        Path(f"{name}.pte").write_bytes(program.buffer)
    torch.save(SAMPLES[:4], "x.pt")

    for old, new, code, said in [
        ("float", "again", 0, "exact"),
        ("float", "other", 1, "1 of the first's 4 are not in the second"),
        ("float", "portable", 1, "2 aten::addmm"),
        ("portable", "float", 0, "1 XNNPACK"),
        ("float", "batched", 1, "(float32 [2, 32]) ->"),
        ("float", "int8", 1, "qcint8"),
        ("int8", "recalibrated", 0, "NO WORSE"),
        ("int8", "per_tensor", None, "| 2 per channel | 2 per tensor |"),
    ]:
        result = command("diff", f"{old}.pte", f"{new}.pte", "--inputs", "x.pt", "--markdown", "d")
        text = Path("d").read_text().replace("\\", "")
        assert code in (None, result.exit_code) and said in text, (old, new, result.output)
    assert command("diff", "float.pte", "other.pte").exit_code == 3
    assert ettap.diff(programs["float"], programs["other"], inputs=X).is_worse


def test_two_recordings_go_layer_by_layer_on_the_same_inputs(tmp_path):
    def recorded(name, model):
        with ettap.capture() as captured:
            lower(model, (torch.randn(1, 32),))
        captured.save(path := tmp_path / f"{name}.ettap")
        return path

    good, again, other = recorded("a", NET), recorded("b", NET), recorded("c", other_head())
    with planted(Fault("2")):
        bad = recorded("d", NET)

    assert changes(good, again) == (False, {})
    assert changes(good, other)[1]["the model's own outputs"] == "worse"
    assert [layer.module for layer in ettap.diff(good, bad).worse] == ["2"]
    assert ettap.diff(good, lower(other_head(), X)).is_worse
    assert not ettap.diff(good, lower(NET, X)).is_worse


def test_the_shipped_file_is_told_apart_from_the_one_lowered_here():
    same, other = (
        ettap.diagnose(NET, X, quantize="int8", calibration=SAMPLES, shipped=program.buffer)
        for program in (int8(), int8(SAMPLES / 9, per_channel=False))
    )

    assert (same.verdict, other.verdict) == ("healthy", "faulty")
    assert "to the shipped file" not in str(same)
    assert "scales of the weights: 2 per channel, then 2 per tensor" in str(other)
    assert other.loss.is_faithful


EXPORT = """
import os, torch
from tests.support.lowering import lower
torch.manual_seed(int(os.environ["CHECKPOINT"]))
model = torch.nn.Linear(8, 4).eval()
open("model.pte", "wb").write(lower(model, (torch.randn(1, 8),)).buffer)
"""


def test_the_recipe_for_github_actions(tmp_path):
    workflow = yaml.safe_load((Path(__file__).parents[1] / "examples" / "gate.yml").read_text())
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["gate"]["steps"]}
    (tmp_path / "export.py").write_text(EXPORT)
    torch.save(torch.randn(4, 8), tmp_path / "inputs.pt")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(*names, checkpoint):
        (summary := tmp_path / "summary").write_text("")
        variables = {"PATH": path, "CHECKPOINT": checkpoint, "GITHUB_STEP_SUMMARY": str(summary)}
        codes = [
            subprocess.run(
                ["bash", "-e", "-c", steps[name]], cwd=tmp_path, env=os.environ | variables
            ).returncode
            for name in names
        ]
        return codes, summary.read_text()

    def accept():
        (tmp_path / "report.json").replace(tmp_path / "baseline.json")

    assert run("Diagnose", checkpoint="0")[0] == [0]
    accept()
    codes, summary = run("Diagnose", "Gate", "Summary", checkpoint="1")
    assert (codes, summary[:6]) == ([0, 1, 0], "WORSE:")
    (tmp_path / "baseline.json").write_bytes((tmp_path / "report.json").read_bytes())
    codes, summary = run("Gate", "Summary", checkpoint="1")
    assert (codes, summary[:9]) == ([0, 0], "NO WORSE:")
