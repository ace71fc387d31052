"""A serialized TOSA graph, read through the schema that comes with Arm's tools."""

import functools
from collections.abc import Callable
from typing import Any

from ettap.backends.base import Payload, Step

MOVES = frozenset({"IDENTITY", "RESHAPE", "TRANSPOSE"})
_CONSTANTS = ("CONST", "CONST_SHAPE")


@functools.cache
def operator_names() -> dict[int, str]:
    from tosa.Op import Op

    return {number: name for name, number in vars(Op).items() if name.isupper()}


def listed(table: Any, field: str) -> list[Any]:
    """A FlatBuffers vector."""
    item: Callable[[int], Any] = getattr(table, field)
    return list(map(item, range(getattr(table, f"{field}Length")())))


def blocks_of(graph: bytes) -> list[Any]:
    """The main block comes first. The others are the bodies of branches and loops."""
    from tosa.TosaGraph import TosaGraph

    regions = listed(TosaGraph.GetRootAs(graph), "Regions")
    return [block for region in regions for block in listed(region, "Blocks")]


def payload_of(graph: bytes) -> Payload:
    blocks = blocks_of(graph)
    steps = [
        Step(name, listed(op, "Inputs"), listed(op, "Outputs"), name in MOVES)
        for block in blocks
        for op in listed(block, "Operators")
        if (name := operator_names()[op.Op()]) not in _CONSTANTS
    ]
    return Payload(steps, listed(blocks[0], "Outputs"))
