"""The graph edits that make a value come out of a program."""

from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream


def showing(program: ExportedProgram, node: Node, operator: str = "alias_copy") -> Node:
    """The node itself; or a copy, if it updates a buffer that its delegate takes over.

    Such an update stays inside the delegate, whoever else reads it. `operator` makes the copy.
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
    if operator == "view_copy":
        shape = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
        copy.target, copy.args = _upstream.VIEW_COPY, (node, shape)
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
