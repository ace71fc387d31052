"""The search for an item that fails alone, where a failure shows its place. It knows no models."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

MOST_GROUPS = 64
"""Each is a delegate, and a lowering takes longer with every one."""


def failing_alone(
    items: Sequence[Item],
    suspect: Item | None,
    failing_among: Callable[[list[list[Item]]], Sequence[Item]],
) -> Item | None:
    """The item that failed in the last trial, as a group of its own. None if there is none.

    The suspect only goes first. Without one there is one trial for up to 64 items, and there are
    two for up to 4,096.

    Args:
        failing_among: Makes one trial with these groups, each kept apart, and returns the items of
            the one that fails: none if it passes, or fails in another way or elsewhere.
    """
    if suspect is not None and failing_among([[suspect]]):
        return suspect
    left = [item for item in items if item != suspect]
    while left:
        fewer = list(failing_among(_split(left)))
        if len(fewer) == 1:
            return fewer[0]
        left = fewer if len(fewer) < len(left) else []
    return None


def _split(items: list[Item]) -> list[list[Item]]:
    """Into as many groups as the later rounds will have, with as few rounds as can be."""
    size = len(items)
    rounds = next(n for n in itertools.count(1) if MOST_GROUPS**n >= size)
    count = next(n for n in itertools.count(1) if n**rounds >= size)
    return [items[size * i // count : size * (i + 1) // count] for i in range(count)]
