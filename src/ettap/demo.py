"""The model of `ettap demo`: XNNPACK takes its softmax over the wrong axis."""

import torch
from torch import Tensor, nn

from ettap.report.report import Report


class RowAttention(nn.Module):
    """Weights each pixel against the others in its row."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.score = nn.Conv2d(channels, channels, 1)
        self.weigh = nn.Softmax(dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        weights: Tensor = self.weigh(self.score(x))
        return x * weights


def build() -> tuple[nn.Module, tuple[Tensor]]:
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))
    model.add_module("pool", nn.MaxPool2d(2))
    model.add_module("attention", RowAttention(8))
    model.add_module("refine", nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.Tanh()))
    model.add_module("head", nn.Conv2d(8, 4, 1, bias=False))
    return model.eval(), (torch.randn(1, 3, 32, 48),)


def introduction(report: Report) -> str:
    opening = "A small convolutional net was lowered to XNNPACK with taps, and run once. "
    if not report.culprits:
        return (
            opening + "This version of ExecuTorch no longer has the fault that it was made to show."
        )
    return opening + (
        "No fault was planted: after a convolution, XNNPACK takes a softmax over the wrong axis. "
        "Accumulated error is bad from there on; local error only at the culprit."
    )
