"""One stretch as the backend read it, and the perturbed runs of that.

A fused kernel leaves out the Q/DQ pair between its parts. Taking that as noise would hide every
fault of a step or so. So the stretch is run with and without the pair, and only a pair that the
result does not settle is noise.
"""

import copy
import functools
import itertools
import math
import random
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import Step, Values, evaluate, interpret
from ettap.eager.metrics import as_real
from ettap.noise import constants
from ettap.noise.bounds import Explanation, explain
from ettap.noise.int8_kernels import with_int8_kernels
from ettap.noise.perturb import Perturbation
from ettap.noise.rounding import Rounding
from ettap.passes.graph.nodes import first_input, is_dequantize, is_quantize, is_tensor, op_name
from ettap.passes.graph.qparams import is_static
from ettap.passes.graph.stretches import calculates, computes, only_copies


class FusedStretch:
    """A stretch on the runtime's inputs, without the Q/DQ pairs that `actual` shows were left out.

    Attributes:
        values: Its inputs and all its values.
    """

    def __init__(
        self, rounding: Rounding, stretch: Sequence[Node], values: Values, actual: Tensor
    ) -> None:
        self.values = values
        self._stretch = stretch
        self._rounding = with_int8_kernels(rounding, stretch, values, actual)
        self._skipped = frozenset[Node]()
        self._ranges: dict[Node, tuple[Tensor, Tensor]] = {}
        self._unsettled = _optional_pairs(stretch, rounding)
        if actual.numel() and actual.shape == values[stretch[-1]].shape:
            # Each head of a cache has a pair of its own, and one alone changes too little.
            if len(moves := list(filter(_is_between_moves, self._unsettled))) > 1:
                self._settle(moves, as_real(actual), may_keep=False)
            for pair in self._unsettled[-constants.MOST_PAIRS_TRIED :]:
                self._settle([pair], as_real(actual))

    def explain(self, actual: Tensor, float_type: torch.dtype) -> Explanation:
        """A fault can be why a pair is unsettled. So if few are, some choice must explain it."""
        as_noise = self._explained(actual, float_type)
        if (
            as_noise.unexplained is not None
            or not 0 < len(self._unsettled) <= constants.MOST_PAIRS_CHOSEN
        ):
            return as_noise
        for choice in itertools.product((True, False), repeat=len(self._unsettled)):
            variant = copy.copy(self)
            variant._unsettled = []
            for pair in itertools.compress(self._unsettled, choice):
                variant._skip(pair, as_real(actual))
            if (found := variant._explained(actual, float_type)).unexplained is None:
                return as_noise
        return found

    def lacks_only_clipping(self, actual: Tensor, where: Tensor) -> bool:
        """Whether these elements lie past the range of the result, where PyTorch's saturate."""
        if not _is_pair_in(self._stretch, end := self._stretch[-1]):
            return False
        clipped = as_real(actual).clamp(*_range_of(end, self.values))
        return torch.equal(clipped[where], as_real(self.values[end])[where])

    def values_with(self, node: Node, value: Any) -> Values:
        """The values that follow if `node` has this one."""
        changed = {node}
        for later in self._stretch:
            if not changed.isdisjoint(later.all_input_nodes):
                changed.add(later)
        values = {**self.values, node: value}
        nodes = [later for later in self._stretch if later in changed and later is not node]
        interpret(nodes, values, self._step(self._skipped, self._rounding.evaluate))
        return values

    def _explained(self, actual: Tensor, float_type: torch.dtype) -> Explanation:
        return explain(
            self._perturbed,
            reference=self.values[self._stretch[-1]],
            actual=actual,
            float_type=float_type,
            jumps=self._jumps(),
        )

    def _skip(self, pair: Node, actual: Tensor) -> None:
        """A kernel that leaves a pair out may yet clamp the value to its range."""
        value, limits = self.values[_before(pair)], _range_of(pair, self.values)
        free = self.values_with(pair, value)
        if not torch.equal(clamped := value.clamp(*limits), value):
            held = self.values_with(pair, clamped)
            if _size(self._error(held, actual)) < _size(self._error(free, actual)):
                free, self._ranges = held, {**self._ranges, pair: limits}
        self.values = free
        self._skipped |= {pair}

    def _step(self, skipped: Set[Node], otherwise: Step) -> Step:
        def step(node: Node, values: Mapping[Node, Any]) -> Any:
            if node not in skipped:
                return otherwise(node, values)
            value = values[_before(node)]
            return value.clamp(*self._ranges[node]) if node in self._ranges else value

        return step

    def _error(self, values: Values, actual: Tensor) -> Tensor:
        return as_real(values[self._stretch[-1]]) - actual

    def _jumps(self) -> bool:
        """Whether it computes on from a value that it quantizes itself."""
        skipped = set(map(first_input, self._skipped))
        return bool(self._unsettled) or any(
            any(computes(later) for later in self._stretch[index:])
            for index, node in enumerate(self._stretch)
            if is_quantize(node) and node not in skipped
        )

    def _perturbed(self) -> Iterator[list[Tensor]]:
        """Perturbed results: a few alone, and then in pairs.

        The second of a pair tells nothing new of a linear layer, so most stretches need none.
        """
        stretch = self._stretch
        fixed = (
            set() if stretch[-1] in self._rounding.constants else _fixed(stretch, self._rounding)
        )

        @functools.lru_cache(constants.LONE_RUNS + 1)
        def run(seed: int, sign: int) -> Any:
            coin, values = random.Random(seed), dict(self.values)
            tossed = (pair for pair in self._unsettled if seed == 1 or coin.getrandbits(1))
            perturbed = Perturbation(self._rounding, seed, sign).evaluate
            nodes = (node for node in stretch if node not in fixed)
            interpret(nodes, values, self._step(self._skipped.union(tossed), perturbed))
            return values[stretch[-1]]

        yield from ([run(seed, 1)] for seed in range(constants.LONE_RUNS))
        yield from ([run(seed, 1), run(seed, -1)] for seed in range(constants.MOST_PAIRS))

    def _settle(self, pairs: Sequence[Node], actual: Tensor, *, may_keep: bool = True) -> None:
        without = copy.copy(self)
        for pair in pairs:
            without._skip(pair, actual)
        kept, skipped = self._error(self.values, actual), self._error(without.values, actual)
        if not (may_keep and _is_clearly_less(kept, than=skipped)):
            unclamped = actual != actual.min()
            if not (
                _is_clearly_less(skipped, than=kept)
                # A fault that shifts every element outweighs the pair, but not in their spread.
                or _is_clearly_less(_spread(skipped[unclamped]), than=_spread(kept[unclamped]))
            ):
                return
            self.values, self._skipped = without.values, without._skipped
            self._ranges = without._ranges
        self._unsettled = [pair for pair in self._unsettled if pair not in pairs]


def _is_clearly_less(error: Tensor, *, than: Tensor) -> bool:
    return bool(
        than.count_nonzero() >= constants.LEAST_EVIDENCE
        and constants.CLEARLY * _size(error) < _size(than)
    )


def _spread(error: Tensor) -> Tensor:
    return error - error.median()


def _size(error: Tensor) -> float:
    return float(error.abs().sum())


def _is_pair_in(nodes: Container[Node], end: Node) -> bool:
    """Whether `end` dequantizes, with a fixed scale, what another of these nodes has quantized."""
    is_end = end in nodes and is_dequantize(end) and is_static(end)
    return is_end and first_input(end) in nodes and is_quantize(first_input(end))


def _before(pair: Node) -> Node:
    return first_input(first_input(pair))


def _range_of(pair: Node, values: Values) -> tuple[Tensor, Tensor]:
    def saturated(by: float) -> Any:
        quantize, source = first_input(pair), _before(pair)
        own = ChainMap[Node, Any]({source: torch.full_like(values[source], by)}, values)
        own[quantize] = evaluate(quantize, own)
        return evaluate(pair, own)

    return saturated(-math.inf), saturated(math.inf)


def _optional_pairs(stretch: Sequence[Node], rounding: Rounding) -> list[Node]:
    """The dequantize nodes that a fused sum, activation or move may do without, in order."""
    inside = {node for node in stretch[:-1] if node not in rounding.constants}
    return [
        node
        for node in stretch
        if _is_pair_in(inside, node)
        if any(op_name(user) in rounding.of(node).fuses_qdq_before for user in node.users)
        or (rounding.of(node).skips_rescaled_moves and _is_between_moves(node))
    ]


def _is_between_moves(pair: Node) -> bool:
    return all(map(only_copies, pair.users)) and _rescales_moved_data(pair)


def _rescales_moved_data(pair: Node) -> bool:
    """Whether its value had another scale, and has only been moved since."""
    is_moved = is_quantize(first_input(pair)) and only_copies(_before(pair))
    earlier = filter(is_dequantize, _before(pair).all_input_nodes) if is_moved else ()
    return any(each.args[1:] != pair.args[1:] or _rescales_moved_data(each) for each in earlier)


def _fixed(stretch: Sequence[Node], rounding: Rounding) -> set[Node]:
    """The weights, but not those that the backend calculates, or quantizes with ties of its own."""
    fixed, unsettled = set[Node](), set[Node]()
    for node in filter(rounding.constants.__contains__, stretch):
        is_rounded = rounding.of(node).quantizes_weights if is_quantize(node) else calculates(node)
        is_unsettled = is_rounded or unsettled.intersection(node.all_input_nodes)
        # An index that follows from such a table could leave its range.
        is_index = is_tensor(node) and node.meta["val"].dtype in (torch.int32, torch.int64)
        is_index &= not is_quantize(node)
        (unsettled if is_unsettled and not is_index else fixed).add(node)
    return fixed
