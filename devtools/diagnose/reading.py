"""One stretch as the backend read it, and the shaken runs of that.

A fused kernel leaves out the grid between its parts. Taking that as noise would hide every fault of
a step or so. So both readings are tried, and only a grid that the result does not settle is noise.
"""

import copy
import functools
import itertools
import math
import random
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.devtools.diagnose.explanation import Explanation, explain
from ettap.devtools.diagnose.int8_kernels import with_int8_kernels
from ettap.devtools.diagnose.metrics import as_real
from ettap.devtools.diagnose.quantized import is_static
from ettap.devtools.diagnose.replay import Values, evaluate
from ettap.devtools.diagnose.rounding import Rounding, Shaker
from ettap.passes.nodes import first_input, is_dequantize, is_quantize, op_name
from ettap.passes.stretches import weight_of

_LONE_RUNS, _MOST_PAIRS = 2, 16
_FUSED_READERS = {"add", "relu", "hardtanh"}
_MOST_TRIED, _MOST_CHOSEN = 8, 2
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
        self._skipped = frozenset[Node]()
        self._ranges: dict[Node, tuple[Tensor, Tensor]] = {}
        self._unsettled = _optional_grids(stretch, rounding.constants)
        if actual.numel() and actual.shape == values[stretch[-1]].shape:
            for grid in self._unsettled[-_MOST_TRIED:]:
                self._settle(grid, as_real(actual))

    def explain(self, actual: Tensor, float_type: torch.dtype) -> Explanation:
        """A fault can be why a grid is unsettled. So if few are, some choice must explain it."""
        as_noise = self._explained(actual, float_type)
        if as_noise.unexplained is not None or not 0 < len(self._unsettled) <= _MOST_CHOSEN:
            return as_noise
        for choice in itertools.product((True, False), repeat=len(self._unsettled)):
            reading = copy.copy(self)
            reading._unsettled = []
            for grid in itertools.compress(self._unsettled, choice):
                reading._skip(grid, as_real(actual))
            if (found := reading._explained(actual, float_type)).unexplained is None:
                return as_noise
        return found

    def values_with(self, node: Node, value: Any) -> Values:
        """The values that follow if `node` has this one."""
        changed = {node: value}
        values = ChainMap(changed, self.values)
        for later in self._stretch:
            if not changed.keys().isdisjoint(later.all_input_nodes):
                changed[later] = (
                    self._unrounded(later, values)
                    if later in self._skipped
                    else evaluate(later, values.__getitem__)
                )
        return dict(values)

    def _explained(self, actual: Tensor, float_type: torch.dtype) -> Explanation:
        return explain(
            self._shaken_pairs,
            reference=self.values[self._stretch[-1]],
            actual=actual,
            float_type=float_type,
            jumps=self._jumps(),
        )

    def _skip(self, grid: Node, actual: Tensor) -> None:
        """A kernel that does not round a value to its grid may yet clamp it to the grid's range."""
        value, limits = self.values[_before(grid)], _range_of(grid, self.values)
        free = self.values_with(grid, value)
        if not torch.equal(clamped := value.clamp(*limits), value):
            held = self.values_with(grid, clamped)
            if _size(self._error(held, actual)) < _size(self._error(free, actual)):
                free, self._ranges = held, {**self._ranges, grid: limits}
        self.values = free
        self._skipped |= {grid}

    def _unrounded(self, grid: Node, values: Mapping[Node, Any]) -> Any:
        value = values[_before(grid)]
        return value.clamp(*self._ranges[grid]) if grid in self._ranges else value

    def _error(self, values: Values, actual: Tensor) -> Tensor:
        return as_real(values[self._stretch[-1]]) - actual

    def _jumps(self) -> bool:
        """Whether it computes on from a result or weight that it puts on a grid itself."""
        skipped = set(map(first_input, self._skipped))
        return bool(self._unsettled) or any(
            any(weight_of(later) > 1 for later in self._stretch[index:])
            for index, node in enumerate(self._stretch)
            if is_quantize(node) and is_static(node) and node not in skipped
            if node in self._constants or first_input(node) in self._stretch
        )

    def _shaken_pairs(self) -> Iterator[list[Tensor]]:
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
                    own[node] = self._unrounded(node, own)
                elif node not in fixed:
                    own[node] = shaker.evaluate(node, own)
            return own[stretch[-1]]

        yield from ([shaken(seed, 1)] for seed in range(_LONE_RUNS))
        yield from ([shaken(seed, 1), shaken(seed, -1)] for seed in range(_MOST_PAIRS))

    def _settle(self, grid: Node, actual: Tensor) -> None:
        without = copy.copy(self)
        without._skip(grid, actual)
        kept, skipped = self._error(self.values, actual), self._error(without.values, actual)
        if not _is_clearly_less(kept, than=skipped):
            unclamped = actual != actual.min()
            if not (
                _is_clearly_less(skipped, than=kept)
                # A fault that shifts every element outweighs the grid, but not in their spread.
                or _is_clearly_less(_spread(skipped[unclamped]), than=_spread(kept[unclamped]))
            ):
                return
            self.values, self._skipped = without.values, without._skipped
            self._ranges = without._ranges
        self._unsettled.remove(grid)


def _is_clearly_less(error: Tensor, *, than: Tensor) -> bool:
    return bool(than.count_nonzero() >= _LEAST_EVIDENCE and _CLEARLY * _size(error) < _size(than))


def _spread(error: Tensor) -> Tensor:
    return error - error.median()


def _size(error: Tensor) -> float:
    return float(error.abs().sum())


def _before(grid: Node) -> Node:
    return first_input(first_input(grid))


def _range_of(grid: Node, values: Values) -> tuple[Tensor, Tensor]:
    def saturated(by: float) -> Any:
        quantize, source = first_input(grid), _before(grid)
        own = ChainMap[Node, Any]({source: torch.full_like(values[source], by)}, values)
        own[quantize] = evaluate(quantize, own.__getitem__)
        return evaluate(grid, own.__getitem__)

    return saturated(-math.inf), saturated(math.inf)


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
