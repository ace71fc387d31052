"""Take nodes out of their partitions, and leave partitions that can still be lowered."""

import math
from collections.abc import Mapping, Set

from torch.fx import Graph, Node

from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import first_input, is_call, is_dequantize, is_dynamic_quantization
from ettap.passes.graph.stretches import is_layer

_TAG = "delegation_tag"


def untag(
    graph: Graph,
    tags: Mapping[Node, str],
    off: Set[Node],
    constants: Set[Node],
    apart: Set[Node] = frozenset(),
) -> dict[str, str]:
    """Rewrite the tags of `graph`, and return the old tag of each new one.

    A partition must not wait for a node that waits for it, so it is split by how many of the nodes
    in `off` lie on the longest path to each of its nodes. A constant follows its first
    reader. The nodes in `apart` stay delegated, in partitions of their own.
    """
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        steps = (depth[n] + ((n in apart) != (node in apart)) for n in node.all_input_nodes)
        depth[node] = max(steps, default=0) + (node in off)
    place: dict[Node, tuple[str, int]] = {}
    # Of each node that leaves: the depth of the first node in `off` that waits for it.
    wanted_by: dict[Node, float] = {node: depth[node] for node in graph.nodes if node in off}
    for node in filter(tags.__contains__, reversed(graph.nodes)):
        readers = [place[user] for user in node.users if user in place]
        if node in off:
            continue
        if node in constants:
            own = [reader for reader in readers if reader[0] == tags[node]]
            # From another partition, it could reach a reader that this one waits for.
            may_move = len(readers) == len(node.users) and len({tag for tag, _ in readers}) == 1
            followed = own or (readers if may_move or not is_call(node) else [])
            first = min(followed, default=(tags[node], depth[node]))
            wanted = min((wanted_by.get(user, math.inf) for user in node.users), default=math.inf)
            is_read = bool(readers) or not any(user in tags for user in node.users)
            if is_read and (first[1] < wanted or not is_call(node)):
                place[node] = first
            else:
                wanted_by[node] = wanted
        elif (is_dequantize(node) or is_dynamic_quantization(node)) and all(
            place.get(user, ("", 0))[0] == tags[node] for user in node.users
        ):
            place[node] = min(readers, default=(tags[node], depth[node]))
        else:
            place[node] = tags[node], depth[node]

    members: dict[str, set[tuple[str, int] | None]] = {}
    for node, tag in tags.items():
        if is_call(node) and (node not in constants or node in off):
            members.setdefault(tag, set()).add(place.get(node))
    changed = {tag for tag, places in members.items() if len(places) > 1 or None in places}
    for node in filter(place.__contains__, graph.nodes):
        # Backends refuse an input that is only copied, and a buffer apart from its update.
        is_idle = is_call(node) and is_no_op(node) and place.get(first_input(node)) != place[node]
        if tags[node] in changed and node not in constants and (is_idle or not is_call(node)):
            del place[node]
    busy = {spot for n, spot in place.items() if is_call(n) and n not in constants and is_layer(n)}

    origins = {}
    for node in tags:
        spot = place.get(node)
        if spot is None or (spot[0] in changed and spot not in busy):
            del node.meta[_TAG]
        else:
            node.meta[_TAG] = f"{spot[0]}_part{spot[1]}" if spot[0] in changed else spot[0]
            origins[node.meta[_TAG]] = spot[0]
    return origins
