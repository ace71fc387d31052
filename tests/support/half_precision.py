"""fp16 models that are right on x86, and whose numbers Arm's arithmetic may not hold."""

import torch
from torch import nn

from tests.support.nets import Function


def long_sum(near=40.0, *, as_convolution=False):
    """Its first half adds up to 2048 times `near`, and its second takes that away again."""
    wide = nn.Conv2d(2048, 4, 1, bias=False) if as_convolution else nn.Linear(2048, 4, bias=False)
    wide.weight.data[:, :1024], wide.weight.data[:, 1024:] = 2, -2
    model = Function(lambda s, x: s.head(s.wide(x).flatten(1)), wide=wide, head=nn.Linear(4, 4))
    x = near + torch.randn(4, 2048)
    return model.half(), (x.half()[(..., *[None] * 2 * as_convolution)],)


def faint(scale=1, *, beside=0.0):
    """`quiet` puts out subnormals, and `loud` makes ordinary numbers of them again."""
    quiet, loud = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
    quiet.weight.data *= 6e-5 * scale
    loud.weight.data *= 8000 / scale
    model = Function(lambda s, x: s.loud(s.quiet(x)) + beside * x, quiet=quiet, loud=loud)
    return model.half(), (torch.randn(8, 16).half(),)


def faint_under_a_bias():
    """Beside its bias `quiet` loses only 1%, but the next step takes that bias away."""
    quiet = nn.Linear(16, 16)
    quiet.weight.data *= 1e-3
    quiet.bias.data[:] = 2**-7
    model = Function(lambda s, x: (s.quiet(x) - 2**-7) * 1000, quiet=quiet)
    return model.half(), (torch.randn(8, 16).half(),)


def faint_divisor():
    model = Function(lambda s, x: s.first(x * 1e-2) / (x.abs() * 1e-2 * 1e-3 + 1e-5))
    model.first = nn.Linear(16, 16, bias=False)
    return model.half(), (torch.randn(8, 16).half(),)
