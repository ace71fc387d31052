"""A part of a graph as a program of its own."""

import copy
from collections.abc import Callable, Collection, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg

from ettap import _upstream
from ettap.errors import EttapError, first_line
from ettap.passes.graph.nodes import has_several_outputs, is_call, is_getitem, is_tensor, producer

_KEPT_META = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


def extract(
    chosen: Collection[Node],
    value_of: Callable[[Node], Any],
    constants: Set[Node],
    outputs: Sequence[Node] | None = None,
    *,
    shielded: bool = False,
) -> tuple[ExportedProgram, list[Node]]:
    """The operators as an ATen program with static shapes, and the nodes that are its inputs.

    Args:
        chosen: Operators of one graph. Their weights, and what prepares those, come along.
        value_of: Gives the value of any node. Those of the inputs become the program's example
            inputs; sizes and other numbers are baked in.
        constants: The nodes of the graph that depend on weights only.
        outputs: The default is each tensor that the rest of the graph reads.
        shielded: Put a flip behind each output. A converter spares outputs some of its rewrites.
    """
    members = _with_companions(chosen, constants)
    order = [node for node in next(iter(chosen)).graph.nodes if node in members]
    if outputs is None:
        outputs = [
            node
            for node in filter(is_tensor, order)
            if (node in chosen or producer(node) in chosen)
            and any(user not in members and not _is_about_sizes(user) for user in node.users)
        ]
    if not outputs:
        raise EttapError("These nodes compute no tensor that is used. Choose a wider range.")

    graph, root = Graph(), nn.Module()
    values: dict[Node, Any] = {}
    twins: dict[Node, Any] = {}
    inputs: list[Node] = []
    outside = dict.fromkeys(n for node in order for n in node.all_input_nodes if n not in members)
    for node in outside:
        value = values[node] = value_of(node)
        if isinstance(value, nn.Module):
            root.add_module(node.name, _in_aten(value))
            twins[node] = graph.get_attr(node.name)
        elif not isinstance(value, Tensor):
            twins[node] = value
        elif node in constants:
            root.register_buffer(node.name, value.detach())
            twins[node] = graph.get_attr(node.name)
        else:
            with graph.inserting_after(twins[inputs[-1]]) if inputs else graph.inserting_before():
                twins[node] = graph.placeholder(f"input_{len(inputs)}")
            inputs.append(node)
    for node in order:
        if _is_about_sizes(node):
            twins[node] = value_of(node)
        else:
            args, kwargs = map_arg(node.args, twins.get), map_arg(node.kwargs, twins.get)
            twins[node] = graph.call_function(_upstream.aten_of(node.target), args, kwargs)
            twins[node].meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
    for node in outputs if shielded else ():
        if axes := [axis for axis, size in enumerate(value_of(node).shape) if size > 1]:
            twins[node] = graph.call_function(torch.ops.aten.flip.default, (twins[node], axes[:1]))
    graph.output(tuple(twins[node] for node in outputs))
    examples = tuple(values[node].detach().clone() for node in inputs)
    try:
        return torch.export.export(GraphModule(root, graph), examples), inputs
    except Exception as error:
        raise EttapError(
            f"These nodes do not export on their own ({first_line(error)}). Choose another range."
        ) from error


def _is_about_sizes(node: Node) -> bool:
    return is_call(node) and not is_tensor(node) and not has_several_outputs(node)


def _with_companions(chosen: Collection[Node], constants: Set[Node]) -> set[Node]:
    members, pending = set[Node](), list(chosen)
    while pending:
        if (node := pending.pop()) not in members:
            members.add(node)
            pending += (producer(node), *filter(is_getitem, node.users))
            pending += (n for n in node.all_input_nodes if is_call(n) and n in constants)
    return members


def _in_aten(branch: nn.Module) -> nn.Module:
    branch = copy.deepcopy(branch)
    for module in branch.modules():
        if isinstance(module, GraphModule):
            for node in filter(is_call, module.graph.nodes):
                node.target = _upstream.aten_of(node.target)
            module.recompile()
    return branch
