"""The dynamic sizes of a method's inputs, and calls at other sizes."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.calls.roles import Role, counts_up
from ettap.eager.interpreter import Interpreter
from ettap.etrecord.inputs import Call
from ettap.passes.graph.nodes import is_tensor

MOST_BYTES = 256 * 2**20
"""Of the values with a dynamic size in one added call. Twice the given call's is always allowed."""
_UNBOUNDED = 2**31

Point = Mapping[sympy.Symbol, int]
"""A value for each symbol of the inputs' sizes."""


@dataclass(frozen=True)
class _Place:
    """An axis of an input, or a whole input that is a dynamic integer."""

    index: int
    name: str
    axis: int | None
    size: sympy.Expr

    def of(self, call: Call) -> int:
        return int(call[self.index] if self.axis is None else call[self.index].shape[self.axis])


class Sizes:
    """The dynamic sizes of a program's inputs, by their symbols.

    Shared and derived dimensions follow from their symbols, so they always agree.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._places: list[_Place] = []
        self._examples: dict[sympy.Expr, int] = {}
        for index, node in enumerate(Interpreter(program).inputs):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if is_tensor(node) else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    self._places.append(_Place(index, node.name, axis, size.node.expr))
                    self._examples[size.node.expr] = _upstream.example_of(size)

    def point(self, call: Call) -> Point:
        found: dict[sympy.Symbol, int] = {}
        for place in sorted(self._places, key=lambda place: not place.size.is_Symbol):
            size = place.size.subs(found)
            if size.is_Symbol:
                found[size] = place.of(call)
            elif len(size.free_symbols) == 1:
                (symbol,) = size.free_symbols
                for root in sympy.solve(size - place.of(call), symbol):
                    found[symbol] = int(root)
        return found

    def at_one_value(self, calls: Sequence[Call]) -> list[sympy.Symbol]:
        """The symbols that could have another value, and have the same in all these calls."""
        return [
            symbol
            for symbol, value in self.point(calls[0]).items()
            if self._bounds(symbol) != (value, value)
            and all(
                place.of(call) == place.of(calls[0]) for call in calls for place in self._of(symbol)
            )
        ]

    def _of(self, symbol: sympy.Symbol) -> list[_Place]:
        return [place for place in self._places if symbol in place.size.free_symbols]

    def _bounds(self, symbol: sympy.Symbol) -> tuple[int, int]:
        bounds = self._program.range_constraints.get(symbol)
        if bounds is None:
            return 1, _UNBOUNDED
        return int(max(bounds.lower, 1)), int(min(bounds.upper, _UNBOUNDED))

    def is_unbounded(self, symbol: sympy.Symbol) -> bool:
        return self._bounds(symbol)[1] == _UNBOUNDED

    def smallest(self, start: Point, symbols: Sequence[sympy.Symbol]) -> Point:
        return {**start, **{s: min(start[s], self._bounds(s)[0]) for s in symbols}}

    def largest(self, start: Point, symbols: Sequence[sympy.Symbol]) -> Point:
        """Without a bound it is twice the example's size, for which memory is planned."""

        def most(symbol: sympy.Symbol) -> int:
            if self.is_unbounded(symbol):
                return 2 * max(start[symbol], self._examples.get(symbol, 1))
            return self._bounds(symbol)[1]

        return {**start, **{symbol: most(symbol) for symbol in symbols}}

    def within_memory(self, start: Point, end: Point) -> Point:
        """The point nearest to `end`, on the way there, whose values fit in `MOST_BYTES`."""
        limit, steps = max(MOST_BYTES, 2 * self._bytes(start)), _distance(start, end)
        fitting = bisect.bisect_right(
            range(1, steps + 1), limit, key=lambda step: self._bytes(_between(start, end, step))
        )
        return _between(start, end, max(1, fitting))

    @cached_property
    def _dynamic_bytes(self) -> Mapping[sympy.Expr, int]:
        """For each symbolic number of elements, the bytes of one element in all such values."""
        found = Counter[sympy.Expr]()
        for value in (node.meta["val"] for node in self._program.graph.nodes if is_tensor(node)):
            if not all(isinstance(size, int) for size in value.shape):
                sizes = (s if isinstance(s, int) else s.node.expr for s in value.shape)
                found[math.prod(sizes)] += value.itemsize
        return found

    def _bytes(self, point: Point) -> int:
        each = (count.subs(point) * size for count, size in self._dynamic_bytes.items())
        return sum(int(size) for size in each if size.is_Integer)  # Others depend on the data.

    def resized(self, call: Call, roles: Sequence[Role], point: Point) -> Call:
        """Positions count on. Other inputs are cut or stretched alike, so masks still fit."""
        resized = list(call)
        for place in self._places:
            size, value = int(place.size.subs(point)), resized[place.index]
            if place.axis is None:
                resized[place.index] = size
            elif size != value.shape[place.axis]:
                resized[place.index] = _resized(value, place.axis, size, roles[place.index])
        return resized

    def described(self, call: Call, symbols: Sequence[sympy.Symbol]) -> str:
        """Such as "'x' of shape [16, 4]", for the first input that has each symbol."""
        places = (self._of(symbol)[0] for symbol in symbols)
        texts = (
            f"{place.name!r} of {call[place.index]}"
            if place.axis is None
            else f"{place.name!r} of shape {list(call[place.index].shape)}"
            for place in places
        )
        return " and ".join(dict.fromkeys(texts))


def on_the_way_back(start: Point, end: Point, share: float) -> Iterator[Point]:
    """The points from that share of the way to `end`, back to the one next to `start`."""
    first = math.ceil(share * _distance(start, end))
    return (_between(start, end, step) for step in range(first, 0, -1))


def _distance(start: Point, end: Point) -> int:
    return max(abs(end[symbol] - start[symbol]) for symbol in start)


def _between(start: Point, end: Point, step: int) -> Point:
    """Each symbol that moves at all has moved after the first step."""
    steps = max(1, _distance(start, end))

    def value(first: int, last: int) -> int:
        moved = -(-abs(last - first) * step // steps)
        return first + moved if last > first else first - moved

    return {symbol: value(start[symbol], end[symbol]) for symbol in start}


def _resized(value: Tensor, axis: int, size: int, role: Role) -> Any:
    old = value.shape[axis]
    if not old:
        return value.new_ones([*value.shape[:axis], size, *value.shape[axis + 1 :]])
    if role.kind == "positions" and axis == value.dim() - 1 and (old == 1 or counts_up(value)):
        return value[..., :1] + torch.arange(size, dtype=value.dtype)
    return value.index_select(axis, torch.arange(size) * old // max(old, size))
