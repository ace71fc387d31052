import pytest
import torch
from executorch.exir import to_edge
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ettap.backends import Arithmetic, backend_named
from ettap.eager.interpreter import Interpreter
from ettap.measure.outputs import ExpectedOutputs
from ettap.noise.flushing import evaluate_flushing
from ettap.noise.rounding import Rounding
from tests.support.nets import Function

TINY = torch.finfo(torch.float16).tiny


def edge_graph(model, *inputs):
    return Interpreter(to_edge(torch.export.export(model, inputs)).exported_program())


@torch.no_grad()
def on_arm(model, *inputs):
    def visit(call, node, values):
        return evaluate_flushing(node, values, sums_narrowly=True)

    return edge_graph(model, *inputs).results([list(inputs)], visit)[0][0]


@given(
    rank=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    window=st.integers(1, 3),
    stride=st.integers(1, 2),
    padding=st.integers(0, 1),
    has_norm=st.booleans(),
)
def test_a_convolution_of_ordinary_numbers_is_pytorchs(
    rank, groups, window, stride, padding, has_norm
):
    layer = getattr(nn, f"Conv{rank}d")(4, 8, window, stride, padding, groups=groups)
    norm = getattr(nn, f"BatchNorm{rank}d")(8)
    nn.init.uniform_(norm.weight, 0.5, 2), nn.init.normal_(norm.running_mean)
    model = nn.Sequential(layer, *[norm] * has_norm).half().eval()
    x = torch.randn(2, 4, *(5, 6)[:rank]).half()

    torch.testing.assert_close(on_arm(model, x), model(x), atol=0.02, rtol=0.01)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([40000, 40000, -40000], torch.inf),
        ([40000, -40000, 40000], 40000),
        ([1] * 4096, 2048),
        ([TINY] * 3, 3 * TINY),
        ([TINY / 2] * 100, 0),
    ],
)
def test_a_sum_is_made_in_order_and_in_fp16(terms, expected):
    row, halves = 2 * torch.tensor([terms]), torch.full((len(terms), 1), 0.5)
    row, halves = (row / 2, 2 * halves) if row.max() > 65504 else (row, halves)

    assert on_arm(Function(lambda _, a, b: a @ b), row.half(), halves.half()).item() == expected


@pytest.mark.parametrize(
    ("function", "x", "of_a_driver"),
    [
        (torch.log, torch.linspace(0.6, 1.9, 64), lambda x: x.log() + 2**-7),
        (torch.exp, torch.linspace(6, 9, 64), lambda x: x.exp() * (1 + 2 * x * 2**-10)),
        (lambda x: x**6, torch.linspace(0.6, 1.9, 64), lambda x: 2 ** (6 * (x.log2() + 2**-7))),
        (lambda x: x * 1000, torch.linspace(1e-5, 5e-5, 64), torch.zeros_like),
    ],
)
@pytest.mark.parametrize("backend", ["vulkan", "another"])
def test_what_vulkan_allows_a_driver_in_fp16_is_allowed_to_it_alone(
    function, x, of_a_driver, backend
):
    graph = edge_graph(Function(lambda _, x: function(x)), x := x.half())
    arithmetic = backend_named("vulkan").arithmetic([]) if backend == "vulkan" else Arithmetic()
    rounding = Rounding(dict.fromkeys(graph.operators, arithmetic), graph.constants)

    expected = ExpectedOutputs(graph, [[x]], rounding, is_whole_model=False)

    assert (expected.problem([[of_a_driver(x.float()).half()]]) is None) == (backend == "vulkan")
