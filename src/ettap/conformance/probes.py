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


class Attention(nn.Module):
    """A language model's attention as NPUs want it: 1x1 convolutions, and the past as an input."""

    def __init__(self, heads: int = 4, key_heads: int = 2, size: int = 8) -> None:
        super().__init__()
        self.heads, self.key_heads, self.size = heads, key_heads, size
        self.query, self.key, self.value, self.out = (
            nn.Conv2d(heads * size, count * size, 1, bias=False)
            for count in (heads, key_heads, key_heads, heads)
        )

    def example_inputs(self, tokens: int = 3, past: int = 5) -> tuple[Tensor, ...]:
        angles = torch.rand(tokens, self.size // 2) * 6
        mask = torch.full((1, 1, tokens, past + tokens), -20.0).triu(past + 1)
        keys = torch.randn(1, self.key_heads, self.size, past)
        values = torch.randn(1, self.key_heads, past, self.size)
        x = torch.randn(1, tokens, self.heads * self.size)
        return x, angles.cos(), angles.sin(), mask, keys, values

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        tokens = x.shape[1]
        image = x.reshape(1, tokens, 1, -1).transpose(1, 3)

        def by_head(projection: nn.Module) -> Tensor:
            rows: Tensor = projection(image).permute(0, 3, 1, 2).squeeze(-1)
            return rows.view(1, tokens, -1, self.size).transpose(1, 2)

        def rotated(heads: Tensor) -> Tensor:
            low, high = heads[..., : self.size // 2], heads[..., self.size // 2 :]
            return torch.cat([low * cos - high * sin, low * sin + high * cos], -1)

        def for_each_head(shared: Tensor) -> Tensor:
            if self.heads == self.key_heads:
                return shared
            copies = shared[:, :, None].expand(-1, -1, self.heads // self.key_heads, -1, -1)
            return copies.reshape(1, self.heads, *shared.shape[2:])

        keys = torch.cat([keys, rotated(by_head(self.key)).transpose(2, 3)], -1)
        values = torch.cat([values, by_head(self.value)], 2)
        scores = rotated(by_head(self.query)) @ for_each_head(keys) / self.size**0.5
        mixed = (scores + mask).softmax(-1) @ for_each_head(values)
        result: Tensor = self.out(mixed.transpose(1, 2).reshape(1, tokens, 1, -1).transpose(1, 3))
        return result


class Blocks(nn.Module):
    """Residual blocks, named as a language model's are."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Residual() for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class _Residual(nn.Module):
    """Two convolutions that add to their input."""

    def __init__(self) -> None:
        super().__init__()
        gain = _WithConstant(torch.mul)
        self.branch = nn.Sequential(gain, nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.branch(x)
        return result


class Cache(nn.Module):
    """A model that writes a row of a buffer in each call, and reads the rows written so far."""

    rows: Tensor
    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.write, self.read = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("rows", torch.zeros(1, 3, 8))
        self.register_buffer("steps", torch.arange(3).view(1, 3, 1))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        self.rows.index_copy_(1, position, self.write(x))
        result: Tensor = self.read(torch.where(self.steps <= position, self.rows, 0.0).sum(1))
        return result


Calls = list[tuple[Tensor, ...]]


def language_probe(kind: str) -> tuple[nn.Module, dict[str, Calls]]:
    """A `Variant`'s model, and the calls of each of its methods."""
    if kind == "state":
        return Cache(), {"forward": [(torch.randn(1, 1, 8), torch.tensor([i])) for i in range(3)]}
    if kind == "blocks":
        return Blocks(), {"forward": [probe_input()]}
    model = Attention()
    decode = {"decode": [model.example_inputs(1, 7)]} if kind == "methods" else {}
    return model, {"forward": [model.example_inputs()], **decode}


class Pairs(nn.Module):
    """A model with each pair of operators on a branch of its own, with an output of its own."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(PRODUCERS[a](), CONSUMERS[b]()) for a, b in pairs
        )

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [branch(x) for branch, x in zip(self.branches, inputs, strict=True)]
