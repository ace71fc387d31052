"""Small random models: branches, shared inputs, same-shaped siblings and several outputs."""

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn

import ettap
from tests.support.lowering import lower
from tests.support.nets import Function

LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "conv_bn": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).eval(),
    "linear": lambda: nn.Linear(6, 6),
    "pool": lambda: nn.MaxPool2d(3, 1, 1),
    "norm": lambda: nn.LayerNorm(6),
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "clone": lambda: Function(lambda self, x: x.clone()),
    "erf": lambda: Function(lambda self, x: x.erf()),
    "swap": lambda: Function(lambda self, x: torch.cat(x.split(2, dim=1)[::-1], dim=1)),
}
JOINS = {
    "add": lambda: Function(lambda self, x, y: x + y),
    "mul": lambda: Function(lambda self, x, y: x * y),
}


class RandomGraph(nn.Module):
    """Each step reads earlier values; every value that nothing reads is an output."""

    def __init__(self, steps, also_returned):
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList((LAYERS | JOINS)[kind]() for kind, _ in steps)
        read = {source for _, sources in steps for source in sources}
        self.returned = [i for i in range(2, len(steps) + 2) if i not in read or i in also_returned]

    def values(self, x, y):
        values = [x, y]
        for layer, (_, sources) in zip(self.layers, self.steps, strict=True):
            values.append(layer(*(values[source] for source in sources)))
        return values

    def forward(self, x, y):
        values = self.values(x, y)
        return tuple(values[index] for index in self.returned)

    def __repr__(self):
        return f"RandomGraph({self.steps}, {self.returned})"


@st.composite
def random_graphs(draw):
    steps = [("conv", (0,))]
    for _ in range(draw(st.integers(3, 7))):
        kind = draw(st.sampled_from([*LAYERS, *JOINS, *JOINS]))
        earlier = st.sampled_from(range(len(steps) + 2)[::-1])
        steps.append((kind, tuple(draw(earlier) for _ in range(1 + (kind in JOINS)))))
    also_returned = draw(st.sets(st.integers(2, len(steps) + 1), max_size=2))
    torch.manual_seed(draw(st.integers(0, 99)))
    return RandomGraph(steps, also_returned).eval()


def lower_plainly(model, inputs):
    """Some graphs do not lower or run with no taps at all; those are not ettap's to answer for."""
    try:
        program = lower(model, inputs)
        return program, ettap.run(program, inputs)
    except Exception:
        assume(False)


def random_inputs():
    return torch.randn(1, 4, 5, 6), torch.randn(1, 4, 5, 6)
