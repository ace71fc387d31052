"""Small models that several tests share."""

import torch
from torch import nn


class Net(nn.Module):
    """Convolution, batch norm, relu and max pool, then two same-shaped siblings."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.act = nn.ReLU()
        self.pool = nn.MaxPool2d(2)
        self.left = nn.Conv2d(8, 8, 3, padding=1)
        self.right = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Conv2d(8, 4, 1)
        nn.init.normal_(self.norm.running_mean, std=0.1)

    def forward(self, x):
        h = self.pool(self.act(self.norm(self.stem(x))))
        return self.head(self.left(h) * self.right(h) + h)


class Function(nn.Module):
    """`forward(self, *inputs)` with the given layers as attributes."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Counter(nn.Module):
    """Adds each projected input to a mutable buffer."""

    def __init__(self, start):
        super().__init__()
        self.proj = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, 4)
        self.register_buffer("total", torch.full((2, 4), float(start)))
        self.eval()

    def forward(self, x):
        self.total.add_(self.proj(x))
        return self.head(self.total)


def net():
    return Net().eval(), (torch.randn(1, 3, 12, 10),)


def mlp(**extra):
    layers = {"first": nn.Linear(8, 16), "act": nn.Tanh(), **extra, "last": nn.Linear(16, 4)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.eval(), (torch.randn(4, 8),)


def residual():
    """A ResNet in small: a stem, a block with a shortcut, pooling and a classifier."""

    def unit(inputs, outputs, *rest):
        layers = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), *rest]
        nn.init.normal_(layers[1].running_mean, std=0.1)
        return nn.Sequential(*layers)

    def forward(self, x):
        h = self.pool(self.stem(x))
        return self.head(torch.relu(self.second(self.first(h)) + h).mean((2, 3)))

    layers = {
        "stem": unit(3, 8, nn.ReLU()),
        "pool": nn.MaxPool2d(2, 2),
        "first": unit(8, 8, nn.ReLU6()),
        "second": unit(8, 8),
        "head": nn.Linear(8, 5),
    }
    return Function(forward, **layers), (torch.randn(1, 3, 12, 10),)


def transformer_block():
    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).view(1, 6, 2, 16).transpose(1, 2) for f in (self.q, self.k, self.v))
        weights = torch.softmax(q @ k.transpose(2, 3) * 0.25, dim=-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(1, 6, 32))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))

    layers = {name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")}
    layers |= {"up": nn.Linear(32, 64), "down": nn.Linear(64, 32)}
    layers |= {"norm1": nn.LayerNorm(32), "norm2": nn.LayerNorm(32)}
    return Function(forward, **layers), (torch.randn(1, 6, 32),)


class Decoder(nn.Module):
    """Attention over a KV cache, for a prefill of any length and then single steps."""

    def __init__(self):
        super().__init__()
        for name in ("query", "key", "value", "head"):
            setattr(self, name, nn.Linear(8, 8).requires_grad_(False))
        self.register_buffer("keys", torch.zeros(8, 8))
        self.register_buffer("values", torch.zeros(8, 8))
        self.eval()

    def forward(self, x, positions):
        self.keys[positions], self.values[positions] = self.key(x), self.value(x)
        return self.head((self.query(x) @ self.keys.T).softmax(-1) @ self.values)


def decode_loop(steps=(3, 1, 1)):
    """The model, its calls, and its dynamic shapes."""
    tokens = torch.export.Dim("tokens", max=7)
    calls = [(torch.randn(len(at), 8), at) for at in torch.arange(sum(steps)).split(steps)]
    return Decoder(), calls, ({0: tokens}, {0: tokens})


def with_a_table():
    """As in a language model, whose blocks all read the sines of the positions."""

    def forward(self, x):
        table = self.table(self.angles.weight)
        return self.second(self.act(self.first(x, table)), table)

    def block():
        return Function(lambda self, x, table: self.fc(x * table), fc=nn.Linear(8, 8))

    table = Function(lambda self, angles: torch.sigmoid(angles * angles))
    parts = {"angles": nn.Linear(8, 4), "table": table, "act": nn.Tanh()}
    return Function(forward, first=block(), second=block(), **parts), (torch.randn(4, 8),)
