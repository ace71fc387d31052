import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.dialects._ops import ops
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

import ettap
from ettap.passes.graph.nodes import ancestors, is_call
from tests.support.lowering import lower, lower_tapped, rows
from tests.support.nets import Function, mlp

pytestmark = pytest.mark.core


def test_every_node_and_output_gets_its_own_handle_and_keeps_its_lineage():
    model = Function(lambda self, x: torch.topk(self.proj(x), 2), proj=nn.Linear(4, 4))
    exported = torch.export.export(model, (torch.randn(2, 3, 4),))

    edge = to_edge(exported).transform([ettap.ResolveDebugHandle()])

    nodes = list(filter(is_call, edge.exported_program().graph.nodes))
    assert [node.meta["debug_handle"] for node in nodes] == [1, 2, 3, 4, 5, 6, 7]
    origins = [
        [source.name for source in ancestors(node) if source.graph_id == id(exported.graph)]
        for node in nodes
    ]
    assert origins == [["linear"]] * 4 + [["topk"]] * 3


def test_alone_it_gives_rows_for_delegate_and_kernel_outputs(tmp_path):
    model, inputs = mlp(norm=nn.LayerNorm(16))

    program = lower(model, inputs, transform_passes=[ettap.ResolveDebugHandle()])

    table = rows(program, inputs, tmp_path)
    assert list(table.op) == ["linear", "native_layer_norm", "linear"]
    assert table.gap.min() > 90


def editing(op, edit):
    def graph_pass(module):
        edit(next(node for node in module.graph.nodes if op in node.name and is_call(node)))
        module.recompile()
        return PassResult(module, True)

    return graph_pass


def negate(node):
    with node.graph.inserting_after(node):
        new = node.graph.call_function(ops.edge.aten.neg.default, (node,))
    new.meta = dict(node.meta)
    node.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)


def remove(node):
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)


def renumber(node):
    node.meta["debug_handle"] = 77


@pytest.mark.parametrize("edit", [negate, remove, renumber])
@pytest.mark.parametrize("op", ["tanh", "erf"], ids=["delegated", "portable"])
def test_a_later_pass_that_spoils_the_handles_is_detected(op, edit, tmp_path):
    model, inputs = mlp(erf=Function(lambda self, x: torch.erf(x)))
    program = lower(model, inputs, transform_passes=[ettap.ResolveDebugHandle(), editing(op, edit)])

    with pytest.raises(ettap.EttapError, match="spoiled its handles"):
        ettap.save_etrecord(program, tmp_path / "m.etrecord", inputs)


def test_the_wrapper_resolves_handles_after_the_last_pass(tmp_path):
    model, inputs = mlp()
    passes = [ettap.ResolveDebugHandle(), editing("tanh", negate)]

    table = rows(lower_tapped(model, inputs, transform_passes=passes), inputs, tmp_path)

    assert list(table.op) == ["linear", "tanh", "neg", "linear"]
    assert table.gap.min() > 90
