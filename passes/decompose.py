"""Decompose one operator of an edge graph, where it stands."""

from typing import Any

import torch
from executorch.exir.passes import MemoryFormatOpsPass, OpReplacePass
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from ettap import _upstream
from ettap.passes.graph.nodes import is_call, is_getitem, op_name

_OWN_META = ("val", "tensor_meta", "delegation_tag", "unbacked_bindings")


def is_torchaos(node: Node) -> bool:
    """Its quantization primitives have no portable kernels."""
    return (_upstream.qualified_name(node.target) or "").startswith("torchao::")


def decompose(program: ExportedProgram, node: Node) -> None:
    """Put core operators in place of one that was kept whole for a backend which did not get it.

    The last of them takes over its name, and all of them its place in the model. An operator that
    `to_edge` would not have decomposed stays, unless it is torchao's.
    """
    operator = _upstream.aten_of(node.target)
    is_aten = (_upstream.qualified_name(operator) or "").startswith("aten::")
    is_whole = (
        is_aten and not op_name(node).endswith("_copy") and operator in _upstream.decompositions()
    )
    if not (is_whole or is_torchaos(node)):
        return
    traced = _traced(node)
    parts = list(filter(is_call, traced.graph.nodes))
    if any(part.target is node.target for part in parts):
        return
    graph = node.graph
    twins = dict(zip(traced.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        for part in parts:
            twin = twins[part] = graph.node_copy(part, twins.__getitem__)
            twin.meta = {key: value for key, value in node.meta.items() if key not in _OWN_META}
            twin.meta["val"] = part.meta["val"]
            # Or `ConvertToLinearPass` would join the parts again, without their quantization.
            twin.meta["source_fn_stack"] = [(twin.name, twin.target)]
    made = {twins[part] for part in parts}
    results: Any = map_arg(traced.graph.output_node().args[0], twins.__getitem__)
    items = [user for user in node.users if is_getitem(user)]
    for old, new in [(item, results[item.args[1]]) for item in items] or [(node, results[0])]:
        old.replace_all_uses_with(new)
        graph.erase_node(old)
        if new in made:
            new.name = old.name
        elif graph is program.graph:
            program.graph_signature.replace_all_uses(old.name, new.name)
    if items:
        graph.erase_node(node)


def _traced(node: Node) -> GraphModule:
    def call(*values: Any) -> Any:
        value_of = dict(zip(node.all_input_nodes, values, strict=True)).__getitem__
        operator = _upstream.aten_of(node.target)
        result = operator(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
        return list(result) if isinstance(result, list | tuple) else [result]

    # The same fake tensor may stand for several nodes, and tracing would merge them.
    values = [_fresh(source.meta["val"]) for source in node.all_input_nodes]
    with torch.no_grad():
        core = make_fx(call, _upstream.decompositions(), tracing_mode="symbolic")(*values)
        pure = torch.func.functionalize(core, remove="mutations_and_views")
        traced: GraphModule = make_fx(pure, tracing_mode="symbolic")(*values)
    traced.graph.eliminate_dead_code()
    _wrap_numbers(traced)
    for step in (OpReplacePass(), MemoryFormatOpsPass()):
        traced = step(traced).graph_module
    return traced


def _fresh(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _wrap_numbers(module: GraphModule) -> None:
    """The runtime's kernels take no number in place of a tensor."""
    for node in filter(is_call, list(module.graph.nodes)):
        for index in _upstream.tensor_arguments(node.target):
            if index < len(node.args) and isinstance(number := node.args[index], int | float):
                like = node.all_input_nodes[0].meta["val"]
                options: Any = {"dtype": torch.result_type(like, number)}
                with module.graph.inserting_before(node), like.fake_mode:
                    maker = torch.ops.aten.scalar_tensor.default
                    wrapped = module.graph.call_function(maker, (number,), options)
                    wrapped.meta["val"] = maker(number, **options)
                node.update_arg(index, wrapped)
    module.recompile()
