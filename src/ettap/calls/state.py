"""State that the calls only ever find at its initial value, and the call that follows another."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from ettap.calls.roles import Role
from ettap.eager.interpreter import Interpreter, interpret
from ettap.eager.metrics import same_bits
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call
from ettap.model.exported import ExportedModel
from ettap.passes.graph.nodes import is_getitem
from ettap.passes.graph.stretches import is_move, is_pick, stretch_of


def only_at_their_start(edge: Interpreter, calls: Sequence[Call]) -> list[str]:
    """The mutable buffers of which a part is read that every call finds with its initial value."""
    left = [(name, part) for name, (buffer, _) in edge.mutable.items() for part in _parts(buffer)]
    initial = edge.initial_state()

    def has_moved(name: str, part: Node, values: Mapping[Node, Any]) -> bool:
        buffer, update = edge.mutable[name]
        before, after = {buffer: initial[buffer]}, {buffer: values[update]}
        for each in (before, after) if part is not buffer else ():
            interpret(stretch_of(part, ()), each)
        return not (same_bits([before[part]], [after[part]]) and _can_change(edge, name))

    for values in edge.run(calls[:-1] if left else ()):
        if not (left := [pair for pair in left if not has_moved(*pair, values)]):
            break
    return list(dict.fromkeys(name for name, _ in left))


def _parts(node: Node) -> list[Node]:
    """The fixed pieces of a buffer that layers read, such as the oldest row of a delay line."""
    cuts = [
        user
        for user in node.users
        if user.all_input_nodes == [node] and (is_pick(user) or is_move(user) or is_getitem(user))
    ]
    return [node] * (len(cuts) < len(node.users)) + [part for cut in cuts for part in _parts(cut)]


def _can_change(edge: Interpreter, name: str) -> bool:
    """A buffer that follows only from itself, and is the same after one call, stays so."""
    sources = {*edge.inputs, *(pair[0] for other, pair in edge.mutable.items() if other != name)}
    seen, pending = set[Node](), [edge.mutable[name][1]]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return not sources.isdisjoint(seen)


def has_python_state(subject: ExportedModel) -> bool:
    """Whether a call changes an attribute of the module, which export would have baked in."""
    built_in, seen = vars(nn.Module()).keys(), list[tuple[nn.Module, list[Any]]]()

    def attributes(module: nn.Module) -> list[Any]:
        own = [v for each in module.modules() for k, v in vars(each).items() if k not in built_in]
        return [*own, *(len(value) for value in own if isinstance(value, list | dict | set))]

    def is_same(before: Any, after: Any) -> bool:
        return before is after or (isinstance(before, int | float | str) and before == after)

    with contextlib.suppress(EttapError):  # It may run only while it is being exported.
        subject.with_calls(subject.calls[:1]).run_module(lambda m: seen.append((m, attributes(m))))
    pairs = ((before, attributes(module)) for module, before in seen)
    return any(len(a) != len(b) or not all(map(is_same, a, b)) for a, b in pairs)


def moved_on(call: Call, roles: Sequence[Role]) -> Iterator[Call]:
    """The call with its positions after the ones it had, then one further, then as they were."""
    pairs = list(zip(call, roles, strict=True))
    runs = [v.shape[-1] for v, role in pairs if role.kind == "positions" and v.numel() > 1]
    tokens = [
        v.shape[1] for v, role in pairs if role.is_main and v.dim() > 1 + v.is_floating_point()
    ]
    for step in dict.fromkeys([*(runs or tokens)[:1], 1]):
        yield [value + step if role.kind == "positions" else value for value, role in pairs]
    yield call


def from_the_start(call: Call, roles: Sequence[Role]) -> Call:
    """The call with its positions counted from 0, where a cache has the most room."""

    def rewound(value: Tensor) -> Tensor:
        return value - value.min()

    return [rewound(v) if r.kind == "positions" else v for v, r in zip(call, roles, strict=True)]
