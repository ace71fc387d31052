"""Small models that XNNPACK really gets wrong. The middle layer, `bad`, is the culprit."""

import pytest
import torch
from torch import nn

import ettap
from tests.support.lowering import lower
from tests.support.nets import Function


def between(first, bad, last, x):
    model = nn.Sequential()
    for name, layer in {"first": first, "bad": bad, "last": last}.items():
        model.add_module(name, layer)
    return model.eval(), (x,)


def in_convolutions(bad, x=None):
    x = torch.randn(1, 3, 6, 7) if x is None else x
    return between(nn.Conv2d(3, 5, 1), bad, nn.Conv2d(5, 2, 1), x)


def in_linears(forward, **weights):
    bad = Function(forward, **{name: nn.Parameter(value) for name, value in weights.items()})
    return between(nn.Linear(5, 6), bad, nn.Linear(6, 3), torch.randn(4, 5))


def dropped_argument():
    return in_linears(
        lambda self, x: torch.addmm(self.b, x, self.w, alpha=3),
        w=torch.randn(6, 6),
        b=torch.ones(6),
    )


def unbroadcast_bias():
    return in_linears(
        lambda self, x: nn.functional.linear(x, self.w, self.b),
        w=torch.randn(6, 6),
        b=torch.ones(1),
    )


def wrong_axis():
    return in_convolutions(nn.Softmax(dim=3))


def nan_in_place_of_inf():
    return in_convolutions(Function(lambda self, x: x.relu().rsqrt().clamp(max=9)))


def half_overflow():
    model, (x,) = in_convolutions(nn.AvgPool2d(40), torch.full((1, 3, 40, 40), 900.0))
    return model.half(), (x.half(),)


def lost_activation():
    return in_convolutions(nn.Sequential(nn.ReLU(), nn.Hardtanh(-3, 3)))


def fails_to_lower():
    return between(nn.Conv1d(3, 4, 1), nn.PReLU(4), nn.Conv1d(4, 2, 1), torch.randn(1, 3, 6))


def fails_to_execute():
    return in_linears(
        lambda self, x: x * nn.functional.linear(x, self.w)[:, None], w=torch.randn(6)
    )


def is_wrong(model, inputs):
    (actual,) = ettap.run(lower(model, inputs), inputs)
    return not torch.allclose(actual, model(*inputs), rtol=0.02, atol=0.02)


def skip_unless_wrong(model, inputs):
    """Some of these faults depend on the processor, and upstream may mend any."""
    if not is_wrong(model, inputs):
        pytest.skip("this fault does not show here")
