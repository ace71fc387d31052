"""The benchmarks' own tools: a planted fault must be as large as it says."""

import functools
import os
import time

import pytest
import torch
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import nn

import ettap
from benchmarks import false_alarms, results
from benchmarks.faults import Fault, planted, unit_of
from benchmarks.meter import lowered
from ettap.backends import backend_named
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of

pytestmark = pytest.mark.slow


class Heads(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 1, 3)


class RootMeanSquareNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)))


LAYERS = {
    "softmax": lambda: nn.Softmax(-1),
    "layer_norm": lambda: nn.LayerNorm(8),
    "group_norm": lambda: nn.GroupNorm(2, 8),
    "batch_norm": lambda: nn.BatchNorm2d(8),
    "rms_norm": RootMeanSquareNorm,
    "pool": lambda: nn.AvgPool2d(2),
    "global_pool": lambda: nn.AdaptiveAvgPool2d(1),
    "permute": Heads,
    "conv": lambda: nn.Conv2d(8, 8, 3, padding=1),
    "linear": lambda: nn.Linear(8, 8, bias=False),
}


@functools.cache
def healthy(layer, precision):
    torch.manual_seed(0)
    dtype = torch.float16 if precision == "fp16" else torch.float32
    model = nn.Sequential(LAYERS[layer]()).eval().to(dtype)
    # A pool shares its input's grid, on which a mean of about 0 would be mostly rounding.
    inputs = (torch.randn(1, 8, 8, 8).to(dtype) + (2 if "pool" in layer else 0),)
    with torch.no_grad():
        subject = exported_model(model, inputs)
        if "int8" in precision:
            subject = quantized(subject, scheme_of(subject, precision, backend_named("xnnpack")))
    return model, inputs, subject.exported, ettap.run(lowered(subject.exported), inputs)[0].float()


def spoiled(layer, precision, kind, size, seed=0):
    model, inputs, exported, right = healthy(layer, precision)
    with planted(Fault("0", kind, size, seed=seed, unit=unit_of(kind, "0", model, inputs))):
        program = lowered(exported)
    return right, ettap.run(program, inputs)[0].float(), program


@pytest.mark.parametrize(
    ("kind", "layer", "precision", "share"),
    [
        ("channel", "conv", "fp32", 1 / 8),
        ("softmax", "softmax", "fp32", 1),
        ("softmax", "softmax", "fp16", 1),
        ("norm", "layer_norm", "fp32", 1 / 8),
        ("norm", "group_norm", "fp16", 1 / 8),
        ("norm", "batch_norm", "fp32", 1 / 8),
        ("norm", "rms_norm", "fp32", 1 / 8),
        ("norm", "rms_norm", "int8", 1 / 8),
        ("pooling", "pool", "fp32", 1),
        ("pooling", "global_pool", "int8", 1),
        ("layout", "permute", "fp32", 1),
        ("layout", "conv", "fp16", 1),
        ("layout", "linear", "int8", 1),
        ("padding", "conv", "fp32", 28 / 64),
        ("padding", "conv", "int8", 28 / 64),
        ("scale", "linear", "dynamic_int8", 1 / 8),
    ],
)
def test_a_fault_changes_its_share_of_the_output_by_its_size(kind, layer, precision, share):
    size = {"fp32": 0.001, "fp16": 0.03}.get(precision, 0.1)
    right, wrong, _ = spoiled(layer, precision, kind, size)
    change = (wrong - right).norm() / right.norm()
    assert 0.6 < change / (size * share**0.5) < 1.6
    assert ((wrong - right).abs() > 1e-5).float().mean() <= share


def test_the_seed_draws_the_channel():
    runs = [spoiled("conv", "fp32", "channel", 0.01, seed) for seed in (0, 1)]
    first, second = (int((wrong - right).abs().sum((0, 2, 3)).argmax()) for right, wrong, _ in runs)
    assert first != second


@pytest.mark.parametrize(("kind", "layer"), [("softmax", "softmax"), ("norm", "layer_norm")])
def test_no_graph_that_ettap_can_read_has_the_fault(kind, layer):
    _, inputs, exported, right = healthy(layer, "fp32")
    graph = spoiled(layer, "fp32", kind, 0.1)[2].exported_program()
    torch.testing.assert_close(exported.module()(*inputs), right)
    assert all(torch.equal(graph.state_dict[k], v) for k, v in exported.state_dict.items())
    for _, delegate, _ in get_lowered_submodules(graph.graph_module):
        torch.testing.assert_close(delegate.original_module.module()(*inputs)[0], right)


def test_results_outlive_a_crash_and_a_hang_and_are_resumed(tmp_path):
    path = tmp_path / "results.jsonl"
    jobs = {
        ("crash", "tool"): lambda: os._exit(3),
        ("hang", "tool"): lambda: time.sleep(60),
        ("fine", "tool"): lambda: {"answer": 1},
    }
    results.fill(path, jobs, timeout=2)
    results.forget(path, [("hang", "tool")])
    results.fill(path, dict.fromkeys(jobs, lambda: {"answer": 2}), timeout=60)
    entries = results.read(path)
    assert [entries[key].get("answer") for key in jobs] == [None, 2, 1]
    assert entries["crash", "tool"]["died"] == "exit code 3"


def test_the_halves_share_no_architecture_and_each_has_every_setting():
    halves = list(map(false_alarms.programs_of, false_alarms.HALVES))
    first, second = ({program.architecture for program in half} for half in halves)

    assert first.isdisjoint(second) and len(first | second) >= 40
    assert len({program.id for half in halves for program in half}) >= 120
    for half in halves:
        used = [program.setting for program in half]
        assert all(setting in used for each in false_alarms.SETTINGS for setting in each)


class Small(false_alarms.Program):
    def model(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 8))
        return model.eval(), (torch.randn(4, 8),)


def test_plain_lowerings_tell_a_guilty_culprit_from_an_innocent_one():
    program = Small("small", false_alarms.SETTINGS[0][0])
    culprits = [
        {"module": module, "nodes": [node], "ops": [], "problem": "", "kind": "backend"}
        for module, node in (("1", "aten__softmax_default"), ("2", "aten_linear_default_1"))
    ]
    answer = {"verdict": "faulty", "culprits": culprits}

    right = false_alarms.plain(program)
    with planted(Fault("1", "softmax", 0.1, unit=unit_of("softmax", "1", *program.model()))):
        wrong = false_alarms.plain(program)
        trials = false_alarms.tried(program, wrong, culprits)

    def columns(*entries):
        return [column for column, _ in false_alarms.findings(*entries)][1:]

    assert columns(wrong, answer, trials) == ["wrong", "guilty", "innocent"]
    assert columns(right, answer, None) == ["right", "false faulty"]
    assert columns(wrong, {"verdict": "healthy", "sqnr": 9}, None) == ["wrong", "false healthy"]
    assert columns(right, {"verdict": "healthy"}, None) == ["right"]
