"""Put back the quantize and dequantize nodes that a backend's passes folded into `node.meta`."""

import itertools
from collections.abc import Callable, Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.passes.graph.nodes import constant_nodes, is_call, is_tensor
from ettap.passes.graph.qparams import Grid


def restore_quantization(
    program: ExportedProgram,
    inside: Collection[str],
    grid_of: Callable[[Node], Grid | None],
    reader_grid: Callable[[Node, Node], Grid | None] | None = None,
) -> list[str]:
    """Quantize the inputs and values of one delegate, whose nodes are named in `inside`.

    A dequantize node takes over the name and handle of the value, since that is what the delegate
    puts out. Returns the names of all the nodes that the delegate now computes.
    """
    graph = program.graph
    constants = constant_nodes(graph, program.graph_signature)
    handles = itertools.count(max(node.meta.get("debug_handle", 0) for node in graph.nodes) + 1)
    members = {node for node in graph.nodes if node.name in inside}
    for node in list(graph.nodes):
        readers = list(node.users) if node in members else [u for u in node.users if u in members]
        is_float = is_tensor(node) and node.meta["val"].is_floating_point()
        grid = grid_of(node) if readers and is_float and node not in constants else None
        if grid is None:
            continue
        # The dequantize node's first name becomes that of the value before it is rounded.
        pair = _pair_behind(node, grid, f"{node.name}_unrounded")
        added = list(pair)
        for reader in readers:
            second = reader_grid(node, reader) if reader_grid and reader in members else None
            again = _pair_behind(pair[1], second, f"{node.name}_regridded") if second else []
            reader.replace_input_with(node, (again or pair)[1])
            added += again
        for new in added:
            new.meta["debug_handle"] = next(handles)
        if node in members:
            node.name, pair[1].name = pair[1].name, node.name
            node.meta["debug_handle"], pair[1].meta["debug_handle"] = (
                pair[1].meta["debug_handle"],
                node.meta["debug_handle"],
            )
        members.update(added)
    program.graph_module.recompile()
    return [node.name for node in graph.nodes if node in members and is_call(node)]


def edge_name(node: Node) -> str:
    """The name that an operator had when it was partitioned."""
    return node.name.removesuffix("_unrounded")


def _pair_behind(node: Node, grid: Grid, last_name: str) -> list[Node]:
    graph, value = node.graph, node.meta["val"]
    place = node if is_call(node) else graph.find_nodes(op="placeholder")[-1]
    pair: list[Node] = []
    for op, wanted, dtype in zip(
        _upstream.per_tensor_pair(),
        (f"{node.name}_quantized", last_name),
        (grid.dtype, value.dtype),
        strict=True,
    ):
        with graph.inserting_after(pair[-1] if pair else place):
            source = pair[-1] if pair else node
            name = wanted.replace("getitem", "item")
            pair.append(graph.create_node("call_function", op, (source, *grid), name=name))
        with value.fake_mode:
            pair[-1].meta["val"] = torch.empty_like(value, dtype=dtype)
    return pair
