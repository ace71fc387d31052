"""Feeders: how a language model's method takes tokens, positions, masks and caches, by steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.errors import EttapError
from ettap.etrecord.inputs import Call, Slot, inputs_and_outputs, laid_out, slots_of_graph
from ettap.passes.graph.nodes import arguments_of, is_quantization, op_name

Run = Callable[[list[Call]], Sequence[Sequence[Any]]]
"""Makes calls in order."""

_INTEGERS = (torch.int32, torch.int64)
_ROLES = {"attention_mask": "mask", "token_type_ids": "type", "pos": "position"}
_HIDDEN = -255.0
"""What Qualcomm's masks add to a score that is to be ignored."""
_UNLIMITED = 2**62


class Step(NamedTuple):
    """One call, and the positions that it brings in."""

    span: range
    call: Call
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Feeder:
    """For a method without a cache, which is given the whole text each time."""

    slots: Sequence[Slot]
    roles: Sequence[str]
    has_every_row: bool
    """Whether it returns logits for each token of a call, and not for the last alone."""
    context: int
    """The most tokens of a text."""
    hidden: float

    @property
    def lengths(self) -> range:
        """How many tokens a call takes."""
        return self.slots[0].sizes[1]

    def spans(self, start: int, stop: int) -> list[range]:
        """The fewest calls that bring in these positions."""
        return [range(start, stop)]

    def spans_for_every_row(self, count: int) -> list[range]:
        singles = [range(position, position + 1) for position in range(count)]
        return self.spans(0, count) if self.has_every_row else singles

    def has_room_for(self, span: range) -> bool:
        return span.stop <= self.context

    def steps(self, run: Run, tokens: Sequence[int], spans: Iterable[range]) -> Iterator[Step]:
        """Each is made when it is asked for, so `tokens` may grow meanwhile."""
        for span in spans:
            yield Step(span, call := self._call(tokens, span), run([call])[0])

    def logits(self, run: Run, tokens: Sequence[int], spans: Sequence[range]) -> Tensor:
        """All the `rows` of a text. `run` need not keep any state from one use to the next."""
        results = run([self._call(tokens, span) for span in spans])
        return torch.cat(list(map(self.rows, spans, results)))

    def rows(self, span: range, outputs: Sequence[Any]) -> Tensor:
        """The logits of the span's positions; or of its last, if the method returns no others."""
        logits, first = outputs[0], self._first_position(span)
        if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.dim() < 2:
            raise EttapError(
                "A prompt needs a model whose first output is logits. Give inputs instead."
            )
        rows = logits[0].float().reshape(-1, logits.shape[-1])
        return rows[span.start - first : span.stop - first] if self.has_every_row else rows[-1:]

    def _first_position(self, span: range) -> int:
        return 0

    def _call(self, tokens: Sequence[int], span: range, caches: Iterable[Tensor] = ()) -> Call:
        """Padded on the right, if the method takes no fewer tokens."""
        start, held = self._first_position(span), iter(caches)
        own = tokens[start : span.stop]
        padding = [0] * max(0, self.lengths.start - len(own))
        rows = {
            "tokens": [*own, *padding],
            "mask": [1] * len(own) + padding,
            "type": [0] * len(own) + padding,
            "position": list(range(start, span.stop + len(padding))),
        }

        def value(slot: Slot, role: str) -> Any:
            if role in ("fixed", "cache"):
                return slot.fixed[0] if slot.fixed else next(held)
            if role == "scores":
                return self._mask_of_scores(slot, start)
            row = torch.tensor(rows[role], dtype=slot.dtype)
            if not slot.sizes:
                return row[0]
            row = row if len(row) in slot.sizes[-1] else row[:1]  # Only where the tokens begin.
            return row.expand(*(max(1, size.start) for size in slot.sizes[:-1]), -1)

        return laid_out(list(map(value, self.slots, self.roles)), self.slots)

    def _mask_of_scores(self, slot: Slot, past: int) -> Tensor:
        """The past fills its columns from the left. The call's own tokens have the last ones."""
        *_, count, columns = shape = [size.start for size in slot.sizes]
        mask = torch.full(shape, self.hidden, dtype=slot.dtype).triu(columns - count + 1)
        mask[..., past : columns - count] = self.hidden
        return mask


class StateFeeder(Feeder):
    """For a method that keeps its cache in buffers, and is told the position."""

    def spans(self, start: int, stop: int) -> list[range]:
        most = self.lengths.stop - 1
        return [range(first, min(stop, first + most)) for first in range(start, stop, most)]

    def _first_position(self, span: range) -> int:
        return span.start


@dataclass(frozen=True)
class CacheFeeder(StateFeeder):
    """For a method that is given its cache, and returns the new entries behind its logits."""

    axes: Sequence[int] = ()
    """Of each cache: the one that counts positions."""

    def has_room_for(self, span: range) -> bool:
        length = self.slots[self.roles.index("cache")].sizes[self.axes[0]].start
        return span.start <= length and super().has_room_for(span)

    def steps(self, run: Run, tokens: Sequence[int], spans: Iterable[range]) -> Iterator[Step]:
        slots = (slot for slot, role in zip(self.slots, self.roles, strict=True) if role == "cache")
        caches = [torch.zeros([size.start for size in s.sizes], dtype=s.dtype) for s in slots]
        for span in spans:
            (outputs,) = run([call := self._call(tokens, span, caches)])
            yield Step(span, call, outputs)
            for cache, new, axis in zip(caches, outputs[1:], self.axes, strict=True):
                if (count := min(len(span), cache.shape[axis] - span.start)) > 0:
                    cache.narrow(axis, span.start, count).copy_(new.narrow(axis, 0, count))

    def logits(self, run: Run, tokens: Sequence[int], spans: Sequence[range]) -> Tensor:
        """Each call reads what the earlier ones returned, as in the app."""
        return torch.cat([self.rows(s.span, s.outputs) for s in self.steps(run, tokens, spans)])


def feeder_of(
    program: ExportedProgram, example: Call, constants: Mapping[str, Any]
) -> Feeder | None:
    """None if the method is no language model's. `constants` are the program's constant methods."""
    slots, (inputs, outputs) = slots_of_graph(program), inputs_and_outputs(program)
    if not slots or slots[0].dtype not in _INTEGERS or len(slots[0].sizes) != 2:
        return None
    axes = {node: axis for node in inputs[1:] if (axis := _joined_axis(node)) is not None}
    axes = axes if len(axes) == len(outputs) - 1 else {}
    roles = ["tokens"]
    for slot, node in zip(slots[1:], inputs[1:], strict=True):
        roles.append("cache" if node in axes else _role_of(slot, slots[0].sizes[1]))
    if not all(roles) or (axes and "scores" not in roles):
        return None
    shape: Any = getattr(getattr(outputs[0], "meta", {}).get("val"), "shape", ())
    has_every_row = len(shape) > 2 and not (isinstance(shape[1], int) and shape[1] == 1)
    masks = [x for x, role in zip(example, roles, strict=True) if role == "scores"]
    hidden = min((float(x.min()) for x in masks if x.min() < _HIDDEN), default=_HIDDEN)
    limits = [constants.get("get_max_context_len") or constants.get("get_max_seq_len")]
    limits += (x.shape[-1] for x in masks)
    if len(masks) > 1:  # The second is of a sliding window, and as the first inside that.
        limits.append(constants.get("get_sliding_window"))
    has_state = any(r == "position" and len(s.sizes) < 2 for r, s in zip(roles, slots, strict=True))
    if not (axes or has_state):
        limits.append(slots[0].sizes[1].stop - 1)
    common = slots, roles, has_every_row, min(filter(None, limits), default=_UNLIMITED), hidden
    if axes:
        return CacheFeeder(*common, list(axes.values()))
    return StateFeeder(*common) if has_state else Feeder(*common)


def _role_of(slot: Slot, lengths: range) -> str:
    if slot.fixed:
        return "fixed"
    if slot.dtype in _INTEGERS and len(slot.sizes) < 2:
        return "position"
    if slot.dtype and slot.dtype.is_floating_point and len(slot.sizes) > 2:
        is_static = all(len(size) == 1 for size in slot.sizes)
        return "scores" if is_static and "mask" in slot.name and slot.sizes[-2] == lengths else ""
    return next((role for word, role in _ROLES.items() if word in slot.name), "")


def _joined_axis(node: Node) -> int | None:
    """Of a float input that the graph appends to."""
    for user in node.users:
        if is_quantization(user):
            return _joined_axis(user)
        if op_name(user) == "cat" and user.all_input_nodes[0] is node:
            value = user.meta["val"]
            axis: int = arguments_of(user).get("dim", 0)
            return axis % value.dim() if value.is_floating_point() else None
    return None
