"""Choosing the calls to add: random values, a further call, and the smallest and largest size.

A call is kept only if the program's guards allow it, and PyTorch runs it to finite outputs.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import sympy
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.calls import blind_spots
from ettap.calls.additions import AddedCall, AddedCalls
from ettap.calls.placeholders import Placeholder, placeholders_in, redrawn, varied
from ettap.calls.roles import roles_of
from ettap.calls.sizes import MOST_BYTES, Point, Sizes, on_the_way_back
from ettap.calls.state import (
    from_the_start,
    has_python_state,
    moved_on,
    only_at_their_start,
)
from ettap.eager.interpreter import Interpreter, evaluate
from ettap.eager.metrics import is_finite, same_bits
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call, fits, laid_out, slots_of_graph
from ettap.jobs.job import Method
from ettap.noise.constants import FP16_MAX, NEAR_OVERFLOW

_MOST_FURTHER_CALLS = 8
"""A delay line hands a value on by one buffer or row in each call."""
_SHARES_OF_THE_WAY = (1, 1 / 2, 1 / 4, 0.01)
"""To an extreme size. Each is tried only if PyTorch refuses the one before."""
_MOST_STEPS_BACK = 64
"""To a size that the guards allow, such as a multiple of 32."""


def additions_for(method: Method, edge: ExportedProgram, *, are_small: bool = False) -> AddedCalls:
    """`edge` is the method's edge graph. `are_small` asks for random values near zero."""
    return _Chooser(method, Interpreter(edge)).additions(are_small)


def placeholders_of(method: Method) -> list[Placeholder]:
    """A prompt's tokens are real, whatever they look like."""
    subject = method.subject
    roles = roles_of(subject.exported, subject.calls[0])
    return [] if method.prompt else placeholders_in(subject.calls, roles)


class _Chooser:
    """Chooses the calls to add for one method."""

    def __init__(self, method: Method, edge: Interpreter) -> None:
        self._method, self._edge, self._given = method, edge, method.subject.calls
        program = method.subject.exported
        self._graph, self._sizes = Interpreter(program), Sizes(program)
        self._slots, self._roles = slots_of_graph(program), roles_of(program, self._given[0])
        self._has_python_state = len(self._given) == 1 and has_python_state(method.given)
        self._has_state = bool(edge.mutable) or self._has_python_state
        self._added: list[AddedCall] = []

    @property
    def _all(self) -> list[Call]:
        return [*self._given, *(call.inputs for call in self._added)]

    def additions(self, are_small: bool) -> AddedCalls:
        placeholders = placeholders_of(self._method)
        is_blind = any(each.proves_nothing for each in placeholders)
        are_invented = self._add_random_values(placeholders, are_small)
        for_values = len(self._added)
        lacks = [*self._add_further_calls(), *self._add_other_sizes()]
        if is_blind:
            lacks += blind_spots.of_the_calibration(self._method, self._edge)
            lacks += () if are_invented else blind_spots.of_the_values(self._graph, self._given)
        return AddedCalls(
            len(self._given),
            tuple(self._given) if self._has_state else (),
            tuple(self._added),
            tuple(lacks),
            are_invented,
            are_needed=is_blind or len(self._added) > for_values,
        )

    def _add_random_values(self, placeholders: list[Placeholder], are_small: bool) -> bool:
        """The first version that keeps to the range of fp16 is preferred, as real data would."""
        needed = [each for each in placeholders if each.proves_nothing]
        for chosen in filter(None, [placeholders, needed if needed != placeholders else []]):
            usable = []
            for call in _distinct(redrawn(self._given[-1], chosen, is_small=are_small)):
                if (large := self._tried(call)) is not None:
                    usable.append((len(large - self._large_as_given), call))
                    if not usable[-1][0]:
                        break
            if usable:
                named = " and ".join(map(str, chosen[:2]))
                self._add(
                    min(usable, key=lambda pair: pair[0])[1], f"with random values, as {named}"
                )
                return True
        return False

    def _add_further_calls(self) -> Iterator[str]:
        """Yields what is still lacking."""
        for seed in range(_MOST_FURTHER_CALLS):
            # Placeholders may have left the state as it was, or a cache without a later position.
            is_first = seed == 0 and self._has_state and len(self._given) == 1
            if not is_first and not only_at_their_start(self._edge, self._all):
                return
            following = moved_on(varied(self._all[-1], self._roles, seed), self._roles)
            if not self._add_first_usable(following, "from the state that the call before left"):
                break
        yield from blind_spots.of_the_state(self._edge, self._all)

    def _add_other_sizes(self) -> Iterator[str]:
        """All symbols move together, or else one at a time. Yields what is still lacking."""
        if not (symbols := self._sizes.at_one_value(self._given)):
            return
        base = self._all[-1]
        for is_largest in (False, True):
            if not self._add_size(base, symbols, is_largest) and len(symbols) > 1:
                for symbol in symbols:
                    self._add_size(base, [symbol], is_largest)
        yield from blind_spots.of_the_sizes(self._sizes, self._all)

    def _add_size(self, base: Call, symbols: Sequence[sympy.Symbol], is_largest: bool) -> bool:
        sizes = self._sizes
        start = sizes.point(base)
        if (extreme := (sizes.largest if is_largest else sizes.smallest)(start, symbols)) == start:
            return True
        end = sizes.within_memory(start, extreme) if is_largest else extreme
        tried: list[Point] = []
        for share in _SHARES_OF_THE_WAY:
            points = itertools.islice(on_the_way_back(start, end, share), _MOST_STEPS_BACK)
            resized = ((point, sizes.resized(base, self._roles, point)) for point in points)
            point, call = next((pair for pair in resized if self._is_allowed(pair[1])), (start, []))
            if point in (start, *tried):
                continue
            tried.append(point)
            which = "the largest size" if is_largest else "the smallest size"
            if share < 1:
                which = f"a {'larger' if is_largest else 'smaller'} size that PyTorch runs"
            elif end != extreme:
                which += f" whose values fit in {MOST_BYTES // 2**20} MiB"
            elif is_largest and any(map(sizes.is_unbounded, symbols)):
                which = "twice the example's size, as there is no upper bound"
            call = varied(call, self._roles, len(self._added))
            purpose = f"at {which}, with {sizes.described(call, symbols)}"
            if self._add_first_usable([call, from_the_start(call, self._roles)], purpose):
                return True
        return False

    def _add_first_usable(self, calls: Iterable[Call], purpose: str) -> bool:
        usable = next((call for call in _distinct(calls) if self._tried(call) is not None), None)
        if usable is not None:
            self._add(usable, purpose)
        return usable is not None

    def _add(self, call: Call, purpose: str) -> None:
        self._added.append(AddedCall(laid_out(call, self._slots), purpose))

    @cached_property
    def _guards(self) -> list[Callable[[Call], bool]]:
        """Of the program as it was given too: quantizing exports it again, without its branches."""
        subjects = {id(each): each for each in (self._method.given, self._method.subject)}
        return [
            _upstream.guards_of(each.exported, each.arguments(self._given[0]))
            for each in subjects.values()
        ]

    def _is_allowed(self, call: Call) -> bool:
        slots = slots_of_graph(self._method.given.exported)
        return all(map(fits, call, slots)) and all(holds(call) for holds in self._guards)

    @cached_property
    def _as_given(self) -> tuple[set[Node], list[Any]]:
        return self._watched(self._given[:1])

    @property
    def _large_as_given(self) -> set[Node]:
        return self._as_given[0]

    def _tried(self, call: Call) -> set[Node] | None:
        """The values that are too large for fp16 in it. None if PyTorch cannot make this call."""
        calls = [*(self._all if self._has_state else ()), laid_out(call, self._slots)]
        try:
            large, outputs = self._watched(calls)
            self._method.given.with_calls(calls).run_module()
        except EttapError:
            return None
        for index, output in enumerate(outputs):
            # Masked logits are infinite by design, and then so in the given call too.
            if not is_finite(output) and (
                output.isnan().any() or is_finite(self._as_given[1][index])
            ):
                return None
        return large

    def _watched(self, calls: list[Call]) -> tuple[set[Node], list[Any]]:
        """Of the last call: the values that are too large for fp16, and the outputs."""
        large: set[Node] = set()

        def visit(index: int, node: Node, values: Mapping[Node, Any]) -> Any:
            value = evaluate(node, values)
            if index == len(calls) - 1 and node not in self._graph.constants and _is_large(value):
                large.add(node)
            return value

        return large, self._graph.results(calls, visit)[-1]


def _is_large(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return False
    return not float(value.float().abs().max()) < FP16_MAX / NEAR_OVERFLOW


def _distinct(calls: Iterable[Call]) -> Iterator[Call]:
    seen: list[Call] = []
    for call in calls:
        if not any(same_bits(call, other) for other in seen):
            seen.append(call)
            yield call
