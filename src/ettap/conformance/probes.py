"""Small models that bring a backend's mistakes with taps to light."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

RIGHT_DB = 30.0
"""Far below fp16's rounding over these few layers, and far above what a mix-up leaves."""
_SHAPE = (1, 4, 6, 10)

PRODUCERS: dict[str, Callable[[], nn.Module]] = {
    "convolution": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "linear": lambda: nn.Linear(10, 10),
    "add": lambda: _WithConstant(torch.add),
    "mul": lambda: _WithConstant(torch.mul),
    "max_pool2d": lambda: nn.MaxPool2d(2, 2),
}
CONSUMERS: dict[str, Callable[[], nn.Module]] = {
    "batch_norm": lambda: _batch_norm(),
    "relu": nn.ReLU,
    "hardtanh": nn.ReLU6,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "add": lambda: _WithConstant(torch.add),
    "mul": lambda: _WithConstant(torch.mul),
}


def probe_input() -> tuple[Tensor]:
    return (torch.randn(_SHAPE),)


def _batch_norm() -> nn.Module:
    layer = nn.BatchNorm2d(4)
    assert layer.running_mean is not None
    layer.running_mean.normal_(std=0.3)
    return layer


class _WithConstant(nn.Module):
    """An operator of two inputs, one of which is a constant."""

    def __init__(self, operation: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.operation = operation
        self.constant = nn.Parameter(torch.rand(1, 4, 1, 1) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.operation(x, self.constant)


class Siblings(nn.Module):
    """A model with many taps of one shape and of different sizes, so that any mix-up shows."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), _batch_norm(), nn.ReLU())
        self.branches = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(3))
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.stem(x)
        first, second, third = (branch(h) for branch in self.branches)
        result: Tensor = self.head(first * second * third)
        return result


class Pairs(nn.Module):
    """A model with each pair of operators on a branch of its own, with an output of its own."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(PRODUCERS[a](), CONSUMERS[b]()) for a, b in pairs
        )

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [branch(x) for branch, x in zip(self.branches, inputs, strict=True)]
