"""Extra outputs for a delegate, which a `PartitionResult` has no way to ask for."""

import functools
from collections.abc import Iterable

import torch
from torch.fx import Graph, GraphModule, Node

from ettap._upstream import ALIAS_COPY

__all__ = ["add_lasting_sinks", "add_sinks"]


def add_sinks(module: GraphModule, tapped: Iterable[Node]) -> None:
    """Give each node a user outside its partition, so that lowering makes it a delegate output.

    A sink erases itself when its node moves into the delegate. Left in the graph, it would break
    the sorting in executorch 1.5.1, and a later partitioner could claim it.
    """
    sinks = {node.name: _sink(node).name for node in tapped}
    if not sinks:
        return

    # Nodes are known by name here, because sorting replaces the graph with a copy.
    @functools.lru_cache(maxsize=1)
    def aliases_in(graph: Graph) -> dict[str, Node]:
        aliases = graph.find_nodes(op="call_function", target=ALIAS_COPY, sort=False)
        return {alias.name: alias for alias in aliases}

    def erase_sink(node: Node) -> None:
        if node.graph is module.graph and (name := sinks.pop(node.name, None)):
            if not sinks:
                module._unregister_erase_node_hook(erase_sink)
            sink = aliases_in(node.graph)[name]
            item = sink.all_input_nodes[0]
            node.graph.erase_node(sink)
            if item is not node and not item.users:
                node.graph.erase_node(item)

    module._register_erase_node_hook(erase_sink)


def add_lasting_sinks(tapped: Iterable[Node]) -> None:
    """As `add_sinks`, but each stays until `to_executorch` has run the user's own passes.

    It is an assertion of nothing: no pass takes that for dead code, and the emitter drops it.
    """
    for node in tapped:
        with node.graph.inserting_after(node):
            sink = node.graph.call_function(torch.ops.aten._assert_tensor_metadata.default, (node,))
        sink.meta["val"] = None


def _sink(node: Node) -> Node:
    with node.graph.inserting_after(node):
        sink = node.graph.create_node(
            "call_function", ALIAS_COPY, (node,), name=f"{node.name}_sink"
        )
    sink.meta["val"] = node.meta["val"]
    return sink
