"""Small models that int8 harms, each in one way. They give a model, its inputs and options."""

import torch
from torch import nn

from tests.support.nets import Function


def boxes_and_scores():
    def join(self, x):
        return torch.cat([self.boxes(x) * 2000, self.scores(x).sigmoid()], dim=1)

    joined = Function(join, boxes=nn.Linear(8, 4), scores=nn.Linear(8, 8))
    model = Function(
        lambda self, x: self.head(self.join(x)[:, 4:]),
        join=joined,
        head=nn.Linear(8, 4, bias=False),
    )
    return model, (torch.randn(64, 8),), {"quantize": "int8"}


def clipped(weight=1.0):
    def forward(self, x, y):
        return self.head(self.calm(x) + self.after(self.loud(y.tanh())))

    layers = {name: nn.Linear(8, 8, bias=False) for name in ("calm", "loud", "after", "head")}
    layers["after"].weight.data *= weight
    x, y = torch.randn(64, 8), torch.randn(64, 8) * 3
    # It has every input at full size, but never several at once.
    calibration = [(x * 1.5, torch.cat([torch.eye(8), -torch.eye(8)]).repeat(4, 1) * 9)]
    return Function(forward, **layers), (x, y), {"quantize": "int8", "calibration": calibration}


def uneven_channels():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4))).eval()
    model[1].weight.data[0] *= 300
    model[2].weight.data[:, 0] = 0
    return model, (torch.randn(64, 16),), {"quantize": "int8"}


def outlying_weights():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).eval()
    model[1].weight.data[:, 0] = 60  # One huge weight in each row leaves no steps for the others.
    model[0].weight.data[0], model[0].bias.data[0] = 0, 0
    return model, (torch.randn(32, 16),), {"quantize": "int8"}


def one_loud_channel():
    """In every other layer. With one scale for a whole weight, the other channels get no steps."""
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).eval()
    x = torch.randn(64, 32)
    x[:, 1] = 0
    for loud, reader in zip(model[::2], model[1::2], strict=True):
        loud.weight.data[0], reader.weight.data[1], reader.bias.data[1] = 0, 0, 0
        loud.weight.data[0, 1] = 30
    return model, (x,)
