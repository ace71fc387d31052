"""The models of docs/symptoms.md. Each function returns a model and its inputs.

No fault is planted: all are right in PyTorch, and go wrong on the way to XNNPACK by themselves.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor]]


def chain(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers)).eval()


def wrong_numbers() -> Case:
    """XNNPACK fuses both activations into the convolution, and only the second survives."""
    torch.manual_seed(0)
    model = chain(
        conv=nn.Conv2d(3, 8, 3), relu=nn.ReLU(), clip=nn.Hardtanh(-2, 2), head=nn.Conv2d(8, 4, 1)
    )
    return model, (torch.randn(1, 3, 16, 16),)


def nan() -> Case:
    """The average fits fp16 easily, but XNNPACK keeps the sum of its 4,096 terms in fp16 too."""
    torch.manual_seed(0)
    model = chain(conv=nn.Conv2d(3, 8, 1), pool=nn.AvgPool2d(64), head=nn.Conv2d(8, 4, 1))
    return model.half(), ((torch.rand(1, 3, 64, 64) * 255).half(),)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.boxes, self.scores = nn.Linear(8, 4), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.boxes(x) * 640, self.scores(x).sigmoid()], dim=1)


class Scores(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 4:]


def lost_accuracy() -> Case:
    """Boxes in pixels and scores below 1 share one int8 scale, so every score becomes zero."""
    torch.manual_seed(0)
    return chain(stem=nn.Linear(8, 8), detect=Detector(), pick=Scores()), (torch.randn(64, 8),)


def crash() -> Case:
    """XNNPACK takes a PReLU of any rank, and can lower only one of rank 4."""
    torch.manual_seed(0)
    model = chain(conv=nn.Conv1d(3, 8, 3), act=nn.PReLU(8), head=nn.Conv1d(8, 4, 1))
    return model, (torch.randn(1, 3, 16),)


def long_sum() -> Case:
    """The first half of each sum reaches 80,000, and the second takes that away again."""
    torch.manual_seed(0)
    model = chain(wide=nn.Linear(2048, 4, bias=False), head=nn.Linear(4, 4))
    model.wide.weight.data[:, :1024], model.wide.weight.data[:, 1024:] = 2, -2
    return model.half(), ((40 + torch.randn(4, 2048)).half(),)


def phone() -> Case:
    """The program is right, but takes its image channels-last, which raw bytes do not tell."""
    torch.manual_seed(0)
    model = chain(conv=nn.Conv2d(3, 8, 3), relu=nn.ReLU(), head=nn.Conv2d(8, 4, 1))
    return model, (torch.randn(1, 3, 16, 16).to(memory_format=torch.channels_last),)
