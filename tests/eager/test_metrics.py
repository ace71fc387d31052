import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ettap.eager.metrics import compare, exceeded, in_steps
from ettap.model.criteria import Tolerance
from ettap.noise.bounds import explain


@settings(max_examples=200)
@given(
    seed=st.integers(0, 999),
    scale=st.sampled_from([1e-30, 1e-3, 1.0, 1e30]),
    error=st.sampled_from([1e-5, 0.1, 3.0]),
)
def test_metrics_agree_with_their_definitions_at_any_scale(seed, scale, error):
    noise = torch.randn(2, 50, generator=torch.Generator().manual_seed(seed))
    reference, actual = noise[0] * scale, (noise[0] + error * noise[1]) * scale
    r, a = reference.double(), actual.double()

    found = compare(reference=reference, actual=actual)

    assert found.sqnr == pytest.approx(20 * math.log10(r.norm() / (a - r).norm()), abs=0.01)
    assert found.max_abs == pytest.approx((a - r).abs().max().item(), rel=1e-4, abs=0)
    assert found.max_rel == pytest.approx(((a - r) / r).abs().max().item(), rel=1e-4)
    assert found.cosine == pytest.approx((r @ a / r.norm() / a.norm()).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("reference", "actual", "sqnr"),
    [
        ([0.0, 0.0], [0.0, 0.0], math.inf),
        ([0.0, 0.0], [0.0, 1.0], -math.inf),
        ([1.0, 0.0], [1.0, math.nan], -math.inf),
        ([1.0, math.inf], [1.0, -math.inf], -math.inf),
        ([1.0, math.nan], [1.0, math.nan], math.inf),
        ([10.0, -math.inf], [11.0, -math.inf], 20.0),
        ([False, False], [False, False], math.inf),
        ([], [], math.inf),
    ],
)
def test_zeros_nans_and_infinities(reference, actual, sqnr):
    assert compare(reference=torch.tensor(reference), actual=torch.tensor(actual)).sqnr == sqnr


def test_integers_are_compared_exactly():
    reference, actual = torch.tensor([2**60, 5]), torch.tensor([2**60 + 1, 5])

    assert compare(reference=reference, actual=actual).differing == 0.5
    assert exceeded(Tolerance(9, 9), reference=reference, actual=actual).tolist() == [True, False]


def test_steps_do_not_wrap_around():
    low, high = (torch.tensor([value], dtype=torch.int8) for value in (-128, 127))

    assert in_steps(compare(reference=low, actual=high), 1).steps == 255


@pytest.mark.parametrize(("steps", "is_found"), [(1, False), (2, True)])
def test_a_few_steps_in_all_of_one_channel_stand_out(steps, is_found):
    reference = torch.zeros(1, 64, 5, 5, dtype=torch.int8)
    actual = reference.clone()
    actual[0, 7], actual[0, 9, 0, 0] = steps, 3

    found = explain(
        lambda: iter([[reference + 1, reference - 1]]),
        reference=reference,
        actual=actual,
        float_type=torch.float32,
    ).unexplained

    assert (found is not None) == is_found
    assert not is_found or set(found.nonzero()[:, 1].tolist()) == {7}
