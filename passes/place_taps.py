"""From the nodes that the user selected to the nodes that are tapped."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from ettap.passes.graph.fusion import Groups
from ettap.passes.graph.nodes import (
    has_several_outputs,
    is_call,
    is_quantization,
    is_tensor,
    module_of,
)
from ettap.passes.graph.stretches import calculates
from ettap.passes.selectors import Selection

_MOST_NAMED = 6


@dataclass(frozen=True)
class Placement:
    """The nodes that are tapped, and what the user is told about that."""

    taps: list[Node]
    """Nodes inside partitions whose values must be outputs of their delegates."""
    notices: list[str]
    """Where that is not what was selected."""


def default_placement(nodes: Iterable[Node], groups: Groups) -> Placement:
    """A tap at the end of every fused group."""
    return Placement(_unique(end for node in nodes for end in groups.places(node)), [])


def selected_placement(nodes: Iterable[Node], groups: Groups, selection: Selection) -> Placement:
    """A tap on each selected node, or at the end of its group unless it is forced."""

    def places_of(node: Node) -> list[Node]:
        is_forced = node in selection.forced
        if is_forced and node in groups.constants and calculates(node):
            return values_of(node)
        return groups.places(node, force=is_forced)

    places = {node: places_of(node) for node in nodes if node in selection.nodes}
    taps = _unique(end for ends in places.values() for end in ends)
    # A tap that lands on another selected node loses a row too, so the user hears of each one.
    moves = {
        node: f"{_label(node)} -> {', '.join(end.name for end in ends)}"
        for node, ends in places.items()
        if ends and ends != values_of(node) and not is_quantization(node)
    }
    moved = [text for node, text in moves.items() if not groups.bars(node)]
    barred = [text for node, text in moves.items() if groups.bars(node)]
    dropped = [_label(node) for node, ends in places.items() if not ends]
    splitting = [_label(tap) for tap in taps if groups.places(tap) != [tap]]
    notices = [
        f"{len(items)} {text}: {_listed(items)}. {advice}".rstrip()
        for items, text, advice in (
            (
                moved,
                "selected node(s) are inside a fused group or have a twin with the same value, "
                "so the tap moved",
                "To force a tap inside a group, select it with `everything() & ...`.",
            ),
            (
                barred,
                "selected node(s) are where a tap could make the backend compute wrongly, so the "
                "tap moved",
                "",
            ),
            (
                dropped,
                "selected node(s) are not tapped, since they hold only weights, no tensor, or an "
                "input of their delegate",
                "",
            ),
            (
                splitting,
                "forced tap(s) split a fused group",
                "The backend may now compute other results, or fail to lower.",
            ),
        )
        if items
    ]
    return Placement(taps, notices)


def repeated_taps(taps: Iterable[Node], partition_of: Mapping[Node, str]) -> dict[str, str]:
    """For each tap that repeats the computation of another output of its partition: that output.

    `partition_of` has the nodes to look at, in the graph's order.
    """
    original: dict[Node, Node] = {}
    seen: dict[tuple[str, Any, str], Node] = {}
    for node, tag in partition_of.items():
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_call(node) and not node.is_impure() and not is_random:
            arguments = map_arg((node.args, node.kwargs), lambda each: original.get(each, each))
            original[node] = seen.setdefault((tag, node.target, repr(arguments)), node)
    leaving = [n for n in original if any(partition_of.get(u) != partition_of[n] for u in n.users)]
    shown = {original[node]: node for node in leaving}
    inner = [tap for tap in taps if tap in original and tap not in leaving]
    kept = {tap: shown.setdefault(original[tap], tap) for tap in inner}
    return {tap.name: other.name for tap, other in kept.items() if other is not tap}


def values_of(node: Node) -> list[Node]:
    """The nodes that hold the tensors which `node` computes."""
    return list(filter(is_tensor, node.users if has_several_outputs(node) else [node]))


def _unique(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(nodes))


def _label(node: Node) -> str:
    module = module_of(node)
    return f"{node.name} ({module})" if module else node.name


def _listed(items: list[str]) -> str:
    rest = len(items) - _MOST_NAMED
    return "; ".join(items[:_MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")
