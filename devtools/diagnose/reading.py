"""One stretch as the backend read it, and the shaken runs of that.

A fused kernel leaves out the grid between its parts. Taking that as noise would hide every fault of
a step or so. So both readings are tried, and only a grid that the result does not settle is noise.
"""

import functools
import math
import random
from collections import ChainMap
from collections.abc import Iterator, Sequence, Set
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.devtools.diagnose.int8_kernels import with_int8_kernels
from ettap.devtools.diagnose.metrics import as_real
from ettap.devtools.diagnose.quantized import is_static
from ettap.devtools.diagnose.replay import Values, evaluate
from ettap.devtools.diagnose.rounding import Rounding, Shaker
from ettap.passes.nodes import first_input, is_dequantize, is_quantize, op_name
from ettap.passes.stretches import weight_of

_LONE_RUNS, _MOST_PAIRS = 2, 16
_FUSED_READERS = {"add", "relu", "hardtanh"}
_MOST_TRIED = 8
# Errors add in squares, so by this factor a grid's own share is more than all the rest.
_CLEARLY = math.sqrt(2)
_LEAST_EVIDENCE = 64


class Reading:
    """A stretch on the runtime's inputs, without the grids that `actual` shows were left out.

    Attributes:
        values: Its inputs and all its values.
    """

    def __init__(
        self, rounding: Rounding, stretch: Sequence[Node], values: Values, actual: Tensor
    ) -> None:
        self.values = values
        self._stretch = stretch
        self._constants = rounding.constants
        self._rounding = with_int8_kernels(rounding, stretch, values)
        self._skipped = set[Node]()
        self._unsettled = _optional_grids(stretch, rounding.constants)
        if actual.shape == values[stretch[-1]].shape:
            for grid in self._unsettled[-_MOST_TRIED:]:
                self._settle(grid, as_real(actual))

    @property
    def jumps(self) -> bool:
        """Whether it computes on from a result or weight that it puts on a grid itself."""
        skipped = set(map(first_input, self._skipped))
        return bool(self._unsettled) or any(
            any(weight_of(later) > 1 for later in self._stretch[index:])
            for index, node in enumerate(self._stretch)
            if is_quantize(node) and is_static(node) and node not in skipped
            if node in self._constants or first_input(node) in self._stretch
        )

    def shaken_pairs(self) -> Iterator[list[Tensor]]:
        """Shaken results: a few alone, and then in pairs.

        The second of a pair tells nothing new of a linear layer, so most stretches need none.
        """
        stretch = self._stretch
        fixed = set() if stretch[-1] in self._constants else _fixed(stretch, self._constants)

        @functools.lru_cache(_LONE_RUNS + 1)
        def shaken(seed: int, sign: int) -> Any:
            shaker, own = Shaker(self._rounding, seed, sign), ChainMap[Node, Any]({}, self.values)
            coin = random.Random(seed)
            tossed = (grid for grid in self._unsettled if seed == 1 or coin.getrandbits(1))
            skipped = self._skipped.union(tossed)
            for node in stretch:
                if node in skipped:
                    own[node] = own[_before(node)]
                elif node not in fixed:
                    own[node] = shaker.evaluate(node, own)
            return own[stretch[-1]]

        yield from ([shaken(seed, 1)] for seed in range(_LONE_RUNS))
        yield from ([shaken(seed, 1), shaken(seed, -1)] for seed in range(_MOST_PAIRS))

    def _settle(self, grid: Node, actual: Tensor) -> None:
        without = self._without(grid)
        kept, skipped = (
            (as_real(values[self._stretch[-1]]) - actual).abs() for values in (self.values, without)
        )
        if _is_clearly_less(skipped, than=kept):
            self.values = without
            self._skipped.add(grid)
        elif not _is_clearly_less(kept, than=skipped):
            return
        self._unsettled.remove(grid)

    def _without(self, grid: Node) -> Values:
        """The values with one more grid left out, which comes after those that are already."""
        changed = {grid: self.values[_before(grid)]}
        values = ChainMap(changed, self.values)
        for node in self._stretch:
            if not changed.keys().isdisjoint(node.all_input_nodes):
                changed[node] = evaluate(node, values.__getitem__)
        return dict(values)


def _is_clearly_less(error: Tensor, *, than: Tensor) -> bool:
    return bool(than.count_nonzero() >= _LEAST_EVIDENCE and _CLEARLY * error.sum() < than.sum())


def _before(grid: Node) -> Node:
    return first_input(first_input(grid))


def _optional_grids(stretch: Sequence[Node], constants: Set[Node]) -> list[Node]:
    """The dequantize nodes that a fused sum or activation may do without, in order."""
    inside = {node for node in stretch[:-1] if node not in constants}
    return [
        node
        for node in stretch
        if node in inside and is_dequantize(node) and is_static(node)
        if first_input(node) in inside and is_quantize(first_input(node))
        if any(op_name(user) in _FUSED_READERS for user in node.users)
    ]


def _fixed(stretch: Sequence[Node], constants: Set[Node]) -> set[Node]:
    """The weights, but not those that the backend quantizes: it may round a tie the other way."""
    fixed, unsettled = set[Node](), set[Node]()
    for node in filter(constants.__contains__, stretch):
        is_unsettled = is_quantize(node) or unsettled.intersection(node.all_input_nodes)
        (unsettled if is_unsettled else fixed).add(node)
    return fixed
