"""What a backend may do differently where a stretch itself quantizes a weight or a result."""

import pytest
import torch
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.devtools.diagnose.explanation import explain
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.diagnose.rounding import LAYER_UNITS, Rounding
from tests.support.nets import Function, residual


def on_grid(tensor, step):
    grid, ops = (step, 0, -128, 127, torch.int8), torch.ops.quantized_decomposed
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(tensor, *grid), *grid)


@torch.no_grad()
def is_noise(model, inputs, actual):
    replay = Replay(torch.export.export(model, inputs))
    (values,) = replay.run([list(inputs)], keep=replay.operators)
    rounding = Rounding({}, replay.constants, LAYER_UNITS)
    found = explain(
        lambda: rounding.shaken_pairs(replay.operators, values),
        reference=values[replay.outputs[0]],
        actual=actual.detach(),
        float_type=torch.float32,
        jumps=rounding.jumps(replay.operators),
    )
    return found.unexplained is None


@pytest.mark.parametrize(("steps", "expected"), [(-127.5, True), (-126.7, False)])
def test_a_weight_may_be_a_step_off_only_on_a_tie(steps, expected):
    proj, x = nn.Linear(2, 1), torch.tensor([[0.5, 0.7]])
    proj.weight.data = torch.tensor([[steps * 0.01, 0.403]])
    model = Function(lambda self, x: x @ on_grid(self.proj.weight, 0.01).t(), proj=proj)

    assert is_noise(model, (x,), model(x) + 0.01 * x[0, 0]) == expected


@pytest.mark.parametrize(("gain", "expected"), [(1.0, True), (1.1, False)])
def test_a_fused_sum_may_skip_a_summands_grid(gain, expected):
    x, y = torch.randn(2, 64, 256)
    model = Function(lambda self, x, y: on_grid((on_grid(x * 2, 0.1) + y).relu(), 0.08))

    assert is_noise(model, (x, y), on_grid((x * 2 * gain + y).relu(), 0.08)) == expected


@pytest.mark.parametrize(("steps", "expected"), [(1, True), (8, False)])
def test_behind_a_grid_an_element_that_no_run_moves_may_jump_a_little(steps, expected):
    x = torch.randn(64, 256)
    x[0, 0] = -1
    model = Function(lambda self, x: on_grid(on_grid(x * 2, 0.1).relu(), 0.1))
    actual = model(x)
    actual[0, 0] += steps * 0.1

    assert is_noise(model, (x,), actual) == expected


def test_where_several_quantized_layers_can_hide_a_fault_the_report_says_so():
    model, inputs = residual()

    with planted(Fault("second.0", "weight", 0.02)):
        report = ettap.diagnose(model, inputs, quantize="int8", check_fidelity=False, tap_budget=1)

    assert any("can hide a small fault" in note for note in report.notes)
