"""What a backend may do differently where a stretch itself quantizes a weight or a result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ettap
from benchmarks.faults import Fault, planted
from ettap.backends import Arithmetic
from ettap.eager.interpreter import Interpreter
from ettap.noise.fused_qdq import FusedStretch
from ettap.noise.rounding import Rounding
from tests.support.nets import Function, residual


def qdq(tensor, step):
    pair, ops = (step, 0, -128, 127, torch.int8), torch.ops.quantized_decomposed
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(tensor, *pair), *pair)


@torch.no_grad()
def is_noise(model, inputs, actual, slack=0.125, **rules):
    graph = Interpreter(torch.export.export(model, inputs))
    (values,) = graph.run([list(inputs)], keep=graph.operators)
    rules = {"fuses_qdq_before": ("add", "relu"), "quantizes_weights": True} | rules
    each = dict.fromkeys(graph.operators, Arithmetic(requantize_slack=slack, **rules))
    rounding = Rounding(each, graph.constants)
    reading = FusedStretch(rounding, graph.operators, values, actual.detach())
    return reading.explain(actual.detach(), torch.float32).unexplained is None


@pytest.mark.parametrize(("steps", "expected"), [(-127.5, True), (-126.7, False)])
def test_a_weight_may_be_a_step_off_only_on_a_tie(steps, expected):
    proj, x = nn.Linear(2, 1), torch.tensor([[0.5, 0.7]])
    proj.weight.data = torch.tensor([[steps * 0.01, 0.403]])
    model = Function(lambda self, x: x @ qdq(self.proj.weight, 0.01).t(), proj=proj)

    assert is_noise(model, (x,), model(x) + 0.01 * x[0, 0]) == expected


@pytest.mark.parametrize(("gain", "expected"), [(1.0, True), (1.1, False)])
def test_a_fused_sum_may_skip_a_summands_pair(gain, expected):
    x, y = torch.randn(2, 64, 256)
    model = Function(lambda self, x, y: qdq((qdq(x * 2, 0.1) + y).relu(), 0.08))

    assert is_noise(model, (x, y), qdq((x * 2 * gain + y).relu(), 0.08)) == expected


@given(
    skipped=st.booleans(),
    rows=st.sampled_from([16, 64, 256]),
    step=st.floats(0.05, 0.3),
    seed=st.integers(0, 99),
)
def test_a_pair_that_may_be_left_out_is_no_cover_for_a_fault_of_a_step(skipped, rows, step, seed):
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))
    model = Function(lambda self, x: qdq(qdq(x * 2, step).relu(), 0.06))

    def backend(bias):
        inner = x * 2 + bias
        return qdq((inner if skipped else qdq(inner, step)).relu(), 0.06)

    assert is_noise(model, (x,), backend(0))
    assert not is_noise(model, (x,), backend(step * 0.75))


@pytest.mark.parametrize("steps", [-0.6, 0.4, 0.6])
def test_a_shift_of_every_element_does_not_hide_that_a_pair_was_left_out(steps):
    x = torch.randn(64, 256)
    model = Function(lambda self, x: qdq(qdq(x * 2, 0.2).relu(), 0.06))
    actual = qdq((x * 2 + steps * 0.2).relu(), 0.06)

    assert not is_noise(model, (x,), actual, 0.25)


@pytest.mark.parametrize("steps", [-0.24, -0.1, 0.1, 0.24])
def test_a_kept_pair_may_be_rounded_to_one_side_within_its_slack(steps):
    x = torch.randn(64, 256)
    model = Function(lambda self, x: qdq(qdq(x * 2, 0.2).relu(), 0.06))

    assert is_noise(model, (x,), model(x + steps * 0.1), 0.25)


@pytest.mark.parametrize(("limit", "expected"), [(1.27, True), (9, True), (1, False)])
def test_a_pair_that_is_left_out_may_keep_its_range_but_no_other(limit, expected):
    x, y = torch.randn(2, 64, 64) * 0.3
    x[0, :4] = 1
    model = Function(lambda self, x, y: qdq(qdq(x * 2, 0.01) + y, 0.03))
    actual = qdq((x * 2).clamp(-limit - 0.01, limit) + y, 0.03)

    assert is_noise(model, (x, y), actual, 1 / 128) == expected


def test_many_pairs_that_are_all_left_out_are_noise():
    x = torch.randn(64, 64)

    def chain(x, pair):
        for index in range(12):
            x = pair(x * 1.01, 0.1 + index / 97) + 0.01
        return qdq(x, 0.05)

    exact = 1 / 128
    model = Function(lambda self, x: chain(x, qdq))

    assert is_noise(model, (x,), chain(x, lambda x, step: x), exact)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_flat_region_on_a_tie_may_be_rounded_the_other_way_as_a_whole(side):
    x = torch.full((64, 256), 0.35 + side * 0.002)
    model = Function(lambda self, x: qdq(x, 0.1).sum(1))

    assert is_noise(model, (x,), model(x - side * 0.004))
    assert not is_noise(model, (x,), model(x + 0.7))


@pytest.mark.parametrize(("steps", "expected"), [(0.005, True), (0.5, False)])
def test_each_channel_has_the_slack_of_its_own_step(steps, expected):
    x, scales = torch.randn(1, 2, 4096), torch.tensor([1.0, 0.02])
    ops = torch.ops.quantized_decomposed

    def by_channel(self, x):
        pair = (self.scales, self.zeros, 1, -128, 127, torch.int8)
        return ops.dequantize_per_channel(ops.quantize_per_channel(x * 0.5, *pair), *pair)

    model = Function(by_channel)
    model.scales, model.zeros = nn.Buffer(scales), nn.Buffer(torch.zeros(2, dtype=torch.long))
    shifted = x + torch.tensor([[0], [steps * 0.04]])

    assert is_noise(model, (x,), model(shifted)) == expected


@pytest.mark.parametrize(("steps", "expected"), [(1, True), (8, False)])
def test_behind_a_pair_an_element_that_no_run_moves_may_jump_a_little(steps, expected):
    x = torch.randn(64, 256)
    x[0, 0] = -1
    model = Function(lambda self, x: qdq(qdq(x * 2, 0.1).relu(), 0.1))
    actual = model(x)
    actual[0, 0] += steps * 0.1

    assert is_noise(model, (x,), actual) == expected


def test_a_fault_that_thinned_taps_may_hide_is_never_called_healthy():
    model, inputs = residual()

    with planted(Fault("second.0", "weight", 0.02)):
        thinned, full = (
            ettap.diagnose(model, inputs, quantize="int8", check_fidelity=False, **options)
            for options in ({"tap_budget": 1}, {})
        )

    assert (thinned.verdict, thinned.culprits) == ("inconclusive", [])
    assert "can hide a small fault" in thinned.doubts[0]
    assert [culprit.module for culprit in full.culprits] == ["second.0"]
