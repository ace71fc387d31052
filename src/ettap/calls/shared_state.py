"""Buffers that one method writes and another reads, and the calls that show whether that works."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.calls.choose import additions_for
from ettap.eager.interpreter import Interpreter, functional, interpret
from ettap.etrecord.inputs import Call
from ettap.jobs.job import Method


@dataclass(frozen=True)
class MethodBuffer:
    """A buffer, as one method has it."""

    method: str
    name: str
    node: Node
    is_written: bool


@dataclass(frozen=True)
class SharedBuffer:
    """A buffer that one method writes and another has too."""

    holders: tuple[MethodBuffer, ...]
    is_certain: bool
    """Whether it is one tensor in PyTorch. Otherwise only its name says that it is shared."""


@dataclass(frozen=True)
class Turn:
    """One call of one method, in a sequence of several methods' calls."""

    method: str
    inputs: Call


def shared_buffers(
    methods: Mapping[str, Method], edges: Mapping[str, ExportedProgram], *, by_name: bool
) -> list[SharedBuffer]:
    """`by_name` says that the lowering makes one buffer of those that have the same name."""
    holders = [
        MethodBuffer(
            method, name, node, name in edges[method].graph_signature.buffers_to_mutate.values()
        )
        for method, each in methods.items()
        for node in each.subject.exported.graph.find_nodes(op="placeholder")
        if node.users
        and (name := each.subject.exported.graph_signature.inputs_to_buffers.get(node.name))
    ]

    def address(holder: MethodBuffer) -> Hashable:
        return methods[holder.method].buffer_addresses.get(holder.name)

    def is_one_tensor(one: MethodBuffer, other: MethodBuffer) -> bool:
        return address(one) is not None and address(one) == address(other)

    def is_shared(one: MethodBuffer, other: MethodBuffer) -> bool:
        like = [(h.name, h.node.meta["val"].shape, h.node.meta["val"].dtype) for h in (one, other)]
        is_unknown = None in (address(one), address(other))
        return is_one_tensor(one, other) or ((by_name or is_unknown) and like[0] == like[1])

    found: dict[tuple[MethodBuffer, ...], SharedBuffer] = {}
    for writer in (holder for holder in holders if holder.is_written):
        group = tuple(holder for holder in holders if holder is writer or is_shared(writer, holder))
        if len({holder.method for holder in group}) > 1:
            is_asked = by_name and None in map(address, group)
            is_certain = is_asked or all(is_one_tensor(writer, holder) for holder in group)
            found.setdefault(group, SharedBuffer(group, is_certain))
    return list(found.values())


def turns_for(
    buffers: Sequence[SharedBuffer],
    methods: Mapping[str, Method],
    edges: Mapping[str, ExportedProgram],
) -> list[Turn]:
    """Two rounds, the writers first. The second has each method's next call, if it has one."""
    holders = [holder for buffer in buffers for holder in buffer.holders]
    writers = {holder.method for holder in holders if holder.is_written}
    names = [name for name in methods if any(holder.method == name for holder in holders)]
    rounds: dict[str, list[Call]] = {}
    for name in sorted(names, key=lambda name: name not in writers):
        additions, given = additions_for(methods[name], edges[name]), methods[name].subject.calls
        added = [call.inputs for call in additions.calls]
        rounds[name] = (added if additions.are_invented else [*given, *added])[:2]
    return [Turn(name, calls[index]) for index in (0, -1) for name, calls in rounds.items()]


class EagerMethods:
    """Methods called in turn, each on its exported graph."""

    def __init__(self, methods: Mapping[str, Method], turns: Sequence[Turn]) -> None:
        names = dict.fromkeys(turn.method for turn in turns)
        self.graphs = {n: Interpreter(functional(methods[n].subject.exported)) for n in names}
        self._turns = turns

    def results(self, shared: Sequence[SharedBuffer]) -> list[list[Any]]:
        """The outputs of each turn, if just these buffers are shared."""
        places = {(h.method, h.name): each for each in shared for h in each.holders}
        state: dict[Hashable, Tensor] = {}
        results = []
        for turn in self._turns:
            graph, method = self.graphs[turn.method], turn.method
            values = graph.given(turn.inputs)
            buffers = graph.program.graph_signature.inputs_to_buffers
            keys = {name: places.get((method, name), (method, name)) for name in buffers.values()}
            for node in [node for node in values if node.name in buffers]:
                values[node] = state.get(keys[buffers[node.name]], values[node])
            interpret(graph.operators, values)
            state |= {keys[name]: values[update] for name, (_, update) in graph.mutable.items()}
            results.append(graph.outputs_in(values))
        return results
