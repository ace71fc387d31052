"""The graph edits that make a value come out of a program."""

import functools
from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ettap import _upstream


def add_sinks(module: GraphModule, tapped: Iterable[Node]) -> None:
    """Give each node a user outside its partition, so that lowering makes it a delegate output.

    A sink erases itself when its node moves into the delegate. Left in the graph, it would break
    the sorting in executorch 1.5.1, and a later partitioner could claim it.
    """
    sinks = {node.name: _alias(node, f"{node.name}_sink").name for node in tapped}
    if not sinks:
        return

    # Nodes are known by name here, because sorting replaces the graph with a copy.
    @functools.lru_cache(maxsize=1)
    def aliases_in(graph: Graph) -> dict[str, Node]:
        aliases = graph.find_nodes(op="call_function", target=_upstream.ALIAS_COPY, sort=False)
        return {alias.name: alias for alias in aliases}

    def erase_sink(node: Node) -> None:
        if node.graph is module.graph and (name := sinks.pop(node.name, None)):
            if not sinks:
                stop()
            sink = aliases_in(node.graph)[name]
            item = sink.all_input_nodes[0]
            node.graph.erase_node(sink)
            if item is not node and not item.users:
                node.graph.erase_node(item)

    stop = _upstream.on_erase(module, erase_sink)


def showing(program: ExportedProgram, node: Node) -> Node:
    """The node itself; or a copy, if it updates a buffer that its delegate takes over.

    Such an update stays inside the delegate, whoever else reads it.
    """
    signature = program.graph_signature
    if (buffer := signature.buffers_to_mutate.get(node.name)) is None:
        return node
    holders = program.graph.find_nodes(op="placeholder")
    held = (n for n in holders if signature.inputs_to_buffers.get(n.name) == buffer)
    if next(held).meta.get("delegation_tag") != node.meta["delegation_tag"]:
        return node
    copy = _alias(node, f"{node.name}_tap")
    copy.meta = dict(node.meta)
    return copy


def add_alias(program: ExportedProgram, node: Node, name: str) -> Node:
    """Put a copy of `node` between it and all its users, and return the copy."""
    alias = _alias(node, name)
    alias.meta = dict(node.meta)
    node.replace_all_uses_with(alias, delete_user_cb=lambda user: user is not alias)
    for spec in program.graph_signature.output_specs:
        if spec.arg.name == node.name:
            spec.arg.name = alias.name
    return alias


def _alias(node: Node, name: str) -> Node:
    with node.graph.inserting_after(node):
        alias = node.graph.create_node("call_function", _upstream.ALIAS_COPY, (node,), name=name)
    alias.meta["val"] = node.meta["val"]
    return alias
