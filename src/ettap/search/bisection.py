"""The search for a smallest failing set. It knows nothing of models."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def smallest_failing(
    items: Sequence[Item], fail: Callable[[list[list[Item]]], list[bool]], width: int = 1
) -> list[Item]:
    """A part of `items` that still fails, given that all of them do and none of them does not.

    The shortest failing prefix ends in a needed item. That one is kept, and the search goes on
    before it, so k items that fail only together take about k log n trials. The result is in the
    order of `items`, and its last is the first whose inclusion breaks the whole.

    Args:
        fail: Tries up to `width` sets at once, and says which of them fail.
    """
    needed: list[Item] = []
    stop = len(items)
    while stop and not (needed and fail([needed])[0]):
        passes = 0
        while stop - passes > 1:
            steps = (passes + (stop - passes) * i // (width + 1) for i in range(1, width + 1))
            cuts = sorted({max(cut, passes + 1) for cut in steps})
            failed = fail([[*items[:cut], *needed] for cut in cuts])
            stop = next((cut for cut, fails in zip(cuts, failed, strict=True) if fails), stop)
            passes = max((cut for cut in cuts if cut < stop), default=passes)
        stop -= 1
        needed = [items[stop], *needed]
    return needed
