"""ExcludingPartitioner and FlagBasedPartitioner."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ettap
from ettap import taps
from ettap.passes.graph.nodes import module_of, op_name
from ettap.passes.graph.stretches import computes
from tests.support.lowering import delegates, lower, quantized, tapping
from tests.support.nets import Function, mlp, net, residual, with_a_table
from tests.support.random_graphs import lower_plainly, random_graphs, random_inputs
from tests.support.reports import assert_healthy

pytestmark = pytest.mark.slow


def delegated(program, describe=module_of):
    graphs = [module.original_module.graph for module in delegates(program)]
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return {describe(node) for node in nodes if computes(node)}


def excluding(selector):
    return ettap.ExcludingPartitioner(XnnpackPartitioner(), selector)


def assert_right(program, model, inputs, **tolerance):
    expected = model(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(list(ettap.run(program, inputs)), expected, **tolerance)


@pytest.mark.core
@pytest.mark.parametrize("module", ["stem", "left"])
def test_a_block_list_by_module(module):
    model, inputs = net()

    program = lower(model, inputs, [excluding(taps.modules(module))])

    assert delegated(program) >= {"act", "pool", "right", "head", ""}
    assert module not in delegated(program)
    assert_right(program, model, inputs)


@pytest.mark.core
def test_operators_that_were_kept_whole_for_the_backend_are_decomposed():
    def forward(self, x):
        h = nn.functional.max_pool2d(self.act(self.conv(x)), 2)
        return self.out(nn.functional.interpolate(h, scale_factor=2, mode="bilinear"))

    model = Function(forward, conv=nn.Conv2d(2, 3, 1), act=nn.PReLU(3), out=nn.Linear(6, 2))
    shapes = (({0: torch.export.Dim("batch", max=4)},),)

    program = lower(model, (torch.randn(2, 2, 4, 6),), [excluding(~taps.ops("conv2d"))], shapes)

    assert delegated(program, op_name) == {"convolution"}
    kernels = {op.name for op in program.executorch_program.execution_plan[0].operators}
    assert kernels.isdisjoint({"aten::linear", "aten::prelu", "aten::max_pool2d"})
    assert_right(program, model, (torch.randn(3, 2, 4, 6),))


def test_a_quantized_group_stays_whole_and_its_neighbours_stay_delegated():
    model, inputs = residual()
    model = quantized(model, inputs)

    report = ettap.diagnose(model, inputs, partitioner=excluding(taps.modules("stem.2")))

    assert_healthy(report)
    portable = {
        row.module
        for row in report.rows
        if row.computed_by == "portable" and "quantize" not in row.ops[0]
    }
    assert portable == {"stem.0", "stem.2", ""}  # XNNPACK has no such mean.


@pytest.mark.parametrize(
    "chosen, left",
    [
        (["table"], {"first", "act", "second"}),
        (["first"], {"act", "second"}),
        (["second"], {"table", "first", "act"}),
        (["table", "act"], {"first", "second"}),
    ],
)
def test_a_table_of_constants_leaves_if_it_is_chosen_or_its_first_reader_is(chosen, left):
    model, inputs = with_a_table()

    program = lower(model, inputs, [excluding(taps.modules(*chosen))])

    assert {module.removesuffix(".fc") for module in delegated(program)} == left
    assert_right(program, model, inputs)


@pytest.mark.parametrize("when", ["edge", "exported"])
def test_an_allow_list_through_flags(when):
    from executorch.exir import to_edge_transform_and_lower

    model, inputs = mlp()
    flag = ettap.FlagNodes(taps.node_range(1, 2))
    exported = torch.export.export(model, inputs)

    program = to_edge_transform_and_lower(
        flag(exported) if when == "exported" else exported,
        transform_passes=[flag] if when == "edge" else None,
        partitioner=[ettap.FlagBasedPartitioner(XnnpackPartitioner())],
    ).to_executorch()

    assert delegated(program) == {"act", "last"}
    assert_right(program, model, inputs)


def test_without_flags_the_user_is_told():
    with pytest.warns(ettap.EttapWarning, match="No node is flagged"):
        program = lower(*mlp(), [ettap.FlagBasedPartitioner(XnnpackPartitioner())])

    assert not delegates(program)


def test_taps_go_outermost():
    with pytest.raises(ettap.EttapError, match=r"TappingPartitioner\(ExcludingPartitioner"):
        ettap.ExcludingPartitioner(tapping(), taps.ops("relu"))


@settings(max_examples=4)
@given(model=random_graphs(), data=st.data())
def test_any_layers_of_any_graph_can_be_kept_off(model, data):
    inputs = random_inputs()
    plain, outputs = lower_plainly(model, inputs)
    off = data.draw(st.sets(st.sampled_from(sorted(delegated(plain))), min_size=1, max_size=3))

    program = lower(model, inputs, [excluding(lambda node: module_of(node) in off)])

    assert delegated(program) == delegated(plain) - off
    torch.testing.assert_close(ettap.run(program, inputs), outputs, atol=1e-3, rtol=1e-3)
