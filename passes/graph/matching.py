"""Which nodes of two graphs of one model hold the same value."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from ettap.passes.graph.nodes import (
    ancestors,
    first_input,
    has_several_outputs,
    is_getitem,
    is_quantization,
    is_tensor,
    module_of,
    op_name,
)
from ettap.passes.graph.stretches import is_move

Origins = dict[Node, set[Hashable]]


def match(
    reference: Sequence[Node], actual: Sequence[Node], *, is_one_export: bool = False
) -> dict[Node, Node]:
    """For each operator of `actual` that has one, its counterpart in `reference`.

    `is_one_export` says that both come from one export, if only through a copy of its graph.

    Either side may have split an original operator or merged several, so lineages overlap only in
    part. Two nodes match if each is the last that descends from an origin which they share, and
    neither has absorbed an origin that the other side computes later.
    """
    ours, theirs = _origins(actual), _origins(reference)
    if not set().union(*ours.values()) & set().union(*theirs.values()):
        ours, theirs = map(_names if is_one_export else _places, (actual, reference))
    our_last, their_last = _last_by_origin(ours), _last_by_origin(theirs)
    position = {node: index for nodes in (reference, actual) for index, node in enumerate(nodes)}

    def counterpart(origins: set[Hashable], last: dict[Hashable, Node]) -> Node | None:
        return max((last[o] for o in origins if o in last), key=position.__getitem__, default=None)

    pairs: dict[Node, Node] = {}
    for node, origins in ours.items():
        other = counterpart(origins, their_last)
        if other is None or counterpart(theirs[other], our_last) is not node:
            continue
        # Folding leaves the convolution with its own lineage and the batch norm's value.
        user = next(iter(other.users)) if len(other.users) == 1 else None
        if user in theirs and "batch_norm" in op_name(user) and not theirs[user] & our_last.keys():
            other = user
        candidates = list(_back_through_moves(node, ours))
        found = (_pairs_of_one_shape(candidate, other) for candidate in candidates)
        pairs |= next((each for each in found if each), {}) or _flattened(candidates[-1], other)
    return pairs


def _back_through_moves(node: Node, origins: Origins) -> Iterator[Node]:
    """A reshape that a pass put in for the next layer may have the lineage of the one before."""
    yield node
    if is_move(node):
        source = first_input(node)
        while is_getitem(source) or is_quantization(source):
            source = first_input(source)
        if origins.get(source) == origins[node]:
            yield from _back_through_moves(source, origins)


def _pairs_of_one_shape(node: Node, other: Node) -> dict[Node, Node]:
    ours, theirs = _values(node), _values(other)
    if _has_twin_outputs(node) != _has_twin_outputs(other):
        return {}  # Each piece has the same lineage, so it does not tell which one this is.
    shared = ours.keys() & theirs.keys()
    return {ours[i]: theirs[i] for i in shared if _shape(ours[i]) == _shape(theirs[i])}


def _has_twin_outputs(node: Node) -> bool:
    """Whether its first result is of the same kind as another, as with `unbind` and `split`."""
    if not has_several_outputs(node):
        return False
    first, *others = ((value.shape, value.dtype) for value in node.meta["val"] if value is not None)
    return str(first) in map(str, others)


def _flattened(node: Node, other: Node) -> dict[Node, Node]:
    """The same operator, on an input whose leading axes a pass has merged."""
    if (
        op_name(node) != op_name(other)
        or is_move(node)
        or not (is_tensor(node) and is_tensor(other))
    ):
        return {}
    ours, theirs = _shape(node), _shape(other)
    is_static = None not in ours + theirs and len(ours) != len(theirs)
    is_same = is_static and ours[-1:] == theirs[-1:] and math.prod(ours) == math.prod(theirs)  # type: ignore[arg-type]
    return {node: other} if is_same else {}


def in_the_shape_of(node: Node, value: Any) -> Any:
    """The value of a counterpart of `node`, with the axes that a pass has merged or dropped."""
    return value if value.dim() == len(shape := _shape(node)) else value.reshape(shape)


def _layers(nodes: Sequence[Node]) -> Iterator[Node]:
    return (node for node in nodes if not is_getitem(node) and not is_quantization(node))


def _origins(nodes: Sequence[Node]) -> Origins:
    """The oldest ancestors of each node, through every branch of `from_node`."""
    return {
        node: {(source.graph_id, source.name) for source in ancestors(node) if not source.from_node}
        or {(id(node.graph), node.name)}
        for node in _layers(nodes)
    }


def _names(nodes: Sequence[Node]) -> Origins:
    """Origins that outlive a copy of the graph."""
    return {node: {origin[1] for origin in own} for node, own in _origins(nodes).items()}  # type: ignore[index]


def _places(nodes: Sequence[Node]) -> Origins:
    """Origins that outlive an export: the nth of so many calls of an operator in a module.

    Where one graph has lost a call, the others cannot be told apart, and so match nothing.
    """
    counts: Counter[Hashable] = Counter()
    places: dict[Hashable, tuple[Hashable, int]] = {}
    found: dict[Node, set[tuple[Hashable, int]]] = {}
    for node in _layers(nodes):
        roots = {
            (s.graph_id, s.name): str(s.target).split(".")[1]
            for s in _oldest(node.meta.get("from_node"))
        }
        for root, op in (roots or {(0, node.name): op_name(node)}).items():
            if root not in places:
                counts[kind := (module_of(node), op.rstrip("_"))] += 1
                places[root] = (kind, counts[kind])
            found.setdefault(node, set()).add(places[root])
    return {node: {(*place, counts[place[0]]) for place in own} for node, own in found.items()}


def _oldest(sources: Any) -> Iterator[Any]:
    """Of those that are operators. Before them, a strict export has Python's functions."""
    for source in sources or ():
        is_operator = len(str(source.target).split(".")) == 3
        yield from list(_oldest(source.from_node)) or [source] * is_operator


def _last_by_origin(origins: Origins) -> dict[Hashable, Node]:
    return {origin: node for node, own in origins.items() for origin in own}


def _values(node: Node) -> dict[object, Node]:
    if has_several_outputs(node):
        return {user.args[1]: user for user in node.users if is_getitem(user) and is_tensor(user)}
    return {0: node} if is_tensor(node) else {}


def _shape(node: Node) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in node.meta["val"].shape]
