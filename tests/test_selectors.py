import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.dialects._ops import ops
from torch import nn

import ettap
from ettap import taps
from ettap.passes.graph.nodes import is_call, module_of
from ettap.passes.selectors import as_selector
from tests.support.nets import Function


@pytest.fixture(scope="module")
def graph():
    model = Function(
        lambda self, x: self.head(self.blocks[1](self.blocks[0](x))),
        blocks=nn.ModuleList(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh()) for _ in range(2)),
        head=nn.Sigmoid(),
    )
    edge = to_edge(torch.export.export(model, (torch.randn(1, 2, 3, 3),)))
    return list(filter(is_call, edge.exported_program().graph.nodes))


CONVS = ["blocks.0.0", "blocks.1.0"]


@pytest.mark.parametrize(
    ("selector", "modules"),
    [
        (taps.modules("blocks.1"), ["blocks.1.0", "blocks.1.1"]),
        (taps.modules("blocks.*.0", "head"), [*CONVS, "head"]),
        (taps.modules("blocks") & ~taps.ops("tanh"), CONVS),
        (taps.ops("convolution"), CONVS),
        (taps.ops("conv2d"), CONVS),
        (taps.ops("aten.convolution.default"), CONVS),
        (taps.ops(torch.ops.aten.conv2d), CONVS),
        (taps.ops(ops.edge.aten.convolution.default), CONVS),
        (taps.nodes("aten_tanh_default_1") | taps.modules("head"), ["blocks.1.1", "head"]),
        (
            taps.node_range("aten_tanh_default", "aten_convolution_default_1"),
            ["blocks.0.1", CONVS[1]],
        ),
        (taps.node_range(3, -1), ["blocks.1.1", "head"]),
        ((lambda node: "conv" in node.name) & taps.modules("blocks.0"), ["blocks.0.0"]),
    ],
    ids=str,
)
def test_what_a_selector_picks(graph, selector, modules):
    assert sorted(map(module_of, selector.select(graph).nodes)) == modules


def test_only_everything_forces(graph):
    selection = ((taps.everything() & taps.modules("head")) | taps.ops("tanh")).select(graph)

    assert len(selection.nodes) == 3
    assert [module_of(node) for node in selection.forced] == ["head"]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (taps.modules("haed"), "nearest names are: head"),
        (taps.modules("head") | taps.modules("block.1"), r"nearest names are: blocks\.1"),
        (taps.ops("sigmod"), "nearest names are: sigmoid"),
        (taps.nodes("aten_tanh"), "nearest names are: aten_tanh_default"),
        (taps.modules("head") & taps.ops("tanh"), "matches no node"),
        (as_selector(lambda node: False), "matches no node"),
        (taps.node_range(3, 1), "Swap them"),
        (taps.node_range(0, 9), "has 5 operators"),
    ],
    ids=str,
)
def test_a_selector_that_matches_nothing_is_an_error(graph, selector, message):
    with pytest.raises(ettap.EttapError, match=message):
        selector.select(graph)


@pytest.mark.parametrize(
    "make",
    [
        taps.modules,
        lambda: taps.ops(["relu"]),
        lambda: as_selector("head"),
        lambda: as_selector(taps.everything),
    ],
)
def test_what_is_no_selector_is_refused(make):
    with pytest.raises(ettap.EttapError):
        make()
