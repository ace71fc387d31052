"""What rounding explains, against arithmetic that is known to be right or wrong."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ettap.backends import Arithmetic
from ettap.eager.interpreter import Interpreter
from ettap.noise.bounds import explain
from ettap.noise.perturb import Perturbation
from ettap.noise.rounding import Rounding, coarsest

LAYER = nn.Linear(64, 32).eval().requires_grad_(False)
GRAPH = Interpreter(torch.export.export(LAYER, (torch.zeros(16, 64),)))
SEEDS, SCALES = st.integers(0, 99), st.sampled_from([0.1, 1, 30])


def explained(x, actual, dtype):
    name = str(dtype).removeprefix("torch.")
    arithmetic = dict.fromkeys(GRAPH.operators, Arithmetic(name, wide_products=True))

    def perturbed(seed, sign):
        step = Perturbation(Rounding(arithmetic, GRAPH.constants), seed, sign).evaluate
        return GRAPH.results([[x]], lambda _, node, values: step(node, values))[0][0]

    def pairs():
        return ([perturbed(seed, 1), perturbed(seed, -1)] for seed in range(8))

    return explain(pairs, reference=LAYER(x), actual=actual, float_type=dtype)


def rounded(x, dtype):
    """Operands and result in that type, and an exact sum."""
    given = (each.to(dtype).double() for each in (x, LAYER.weight, LAYER.bias))
    return nn.functional.linear(*given).to(dtype).float()


def data(seed, scale):
    return torch.randn(16, 64, generator=torch.Generator().manual_seed(seed)) * scale


@given(SEEDS, SCALES, st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_a_right_kernel_is_explained(seed, scale, dtype):
    x = data(seed, scale)

    assert explained(x, rounded(x, dtype), dtype).excess <= 1


@given(SEEDS, SCALES)
def test_a_narrower_type_than_the_backends_is_not(seed, scale):
    x = data(seed, scale)

    assert explained(x, rounded(x, torch.float16), torch.float32).excess > 1


@given(SEEDS, SCALES, st.integers(0, 31))
def test_one_wrong_channel_is_found_and_is_all_that_is_listed(seed, scale, channel):
    actual = rounded(x := data(seed, scale), torch.float16)
    actual[:, channel] *= 1.05

    found = explained(x, actual, torch.float16)

    assert found.unexplained.any(0).nonzero().flatten().tolist() == [channel]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_no_number_is_never_explained(value):
    actual = LAYER(x := data(0, 1))
    actual[3, 5] = value

    assert explained(x, actual, torch.bfloat16).unexplained.nonzero().tolist() == [[3, 5]]


def test_the_coarsest_type_is_the_one_with_the_fewest_digits():
    assert coarsest([torch.float16, torch.bfloat16, torch.float32]) == torch.bfloat16
