"""What a pass after partitioning has rewired.

Such a pass runs after the reference graph was copied. If an instruction then reads another value
than the graph gives it, its result would look like its own fault. So that argument is observed too.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from executorch.exir import schema
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node

from ettap import _upstream
from ettap.etrecord.manifest import Instruction, LateRead
from ettap.etrecord.plans import expand
from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import (
    constant_nodes,
    first_input,
    is_delegate_call,
    is_getitem,
    is_tensor,
    op_name,
    producer,
    writes_in_place,
)
from ettap.passes.snapshot import lowered_module

Twin = Callable[[Any], Node | None]
"""From a node of the emitted program to the snapshot's node that it still is."""
_Argument = tuple[int, int, Any, list[tuple[Node, Any]]]
"""A position, an index in a list there, the emitted value, and the graph's readers and values."""


def late_reads(
    emitted: Graph,
    instructions: tuple[Instruction, ...],
    twin: Twin,
    plan: schema.ExecutionPlan,
    reference: ExportedProgram,
) -> Iterator[LateRead]:
    """For each, a copy of the value is put into `reference`, in front of its readers."""
    nodes = {node.name: node for node in reference.graph.nodes}
    constants = constant_nodes(reference.graph, reference.graph_signature)
    handles = itertools.count(1 + max(n.meta.get("debug_handle", 0) for n in nodes.values()))
    by_id = {item.id: item for item in instructions}

    def origin(value: Node) -> str | None:
        """The name in the reference of an emitted value; "" for an input, a weight or a buffer."""
        if value.op == "placeholder":
            return ""
        item = by_id.get(producer(value).meta.get("debug_handle", -1))
        if item and is_getitem(value) and (name := item.outputs[int(str(value.args[1]))].node):
            return _base(nodes[name])
        if own := twin(value):
            return _base(nodes[own.name])
        return origin(first_input(value)) if op_name(value) in ("view", "alias_copy") else None

    for node in emitted.nodes:
        item = by_id.get(node.meta.get("debug_handle", -1))
        if item is None or not (is_delegate_call(node) or (twin(node) and not is_getitem(node))):
            continue
        for position, index, value, readers in _arguments(node, twin):
            if not (isinstance(value, Node) and readers and isinstance(readers[0][1], Node)):
                continue
            source = nodes[readers[0][1].name]
            if source in constants or not _are_alike(value, source):
                continue
            if origin(value) == _base(source):
                continue
            with reference.graph.inserting_after(source):
                name = f"{source.name}_as_read"
                copy = reference.graph.create_node(
                    "call_function", _upstream.ALIAS_COPY, (source,), name=name
                )
            copy.meta = {**source.meta, "debug_handle": next(handles)}
            for reader, _ in readers:
                nodes[reader.name].replace_input_with(source, copy)
            reference.graph_module.recompile()
            given = plan.chains[0].instructions[item.id].instr_args.args[position]
            yield LateRead(
                copy.name, item.id, position, expand(plan, given)[index], op_name(producer(value))
            )


def _base(node: Node) -> str:
    """Views and plain copies are the value that they show, and the emitter may drop them."""
    while op_name(node) == "view_copy" or is_no_op(node):
        node = first_input(node)
    return "" if node.op == "placeholder" else node.name


def _are_alike(one: Node, other: Node) -> bool:
    if not (is_tensor(one) and is_tensor(other)):
        return False
    left, right = one.meta["val"], other.meta["val"]
    return bool(left.dtype == right.dtype and left.dim() == right.dim())


def _arguments(node: Node, twin: Twin) -> Iterator[_Argument]:
    if is_delegate_call(node):
        program = lowered_module(node).original_module
        held = program.graph.find_nodes(op="placeholder")
        specs = zip(held, program.graph_signature.input_specs, strict=True)
        inputs = [given for given, spec in specs if spec.kind == InputKind.USER_INPUT]
        for position, (given, value) in enumerate(zip(inputs, node.args[1:], strict=True)):
            readers = [
                (own, expected)
                for user in given.users
                if (own := twin(user))
                for _, _, argument, expected in _side_by_side(user, own)
                if argument is given
            ]
            yield position, 0, value, readers
    elif (own := twin(node)) and not is_getitem(own) and not writes_in_place(own):
        for position, index, value, expected in _side_by_side(node, own):
            yield position, index, value, [(own, expected)]


def _side_by_side(node: Node, twin: Node) -> Iterator[tuple[int, int, Any, Any]]:
    for position, sides in enumerate(zip(node.args, twin.args, strict=False)):
        lists = (side if isinstance(side, list | tuple) else [side] for side in sides)
        for index, (value, expected) in enumerate(zip(*lists, strict=False)):
            yield position, index, value, expected
