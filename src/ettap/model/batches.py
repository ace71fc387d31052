"""The user's batches, as calls of the size that the program was exported with."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ettap._upstream import pytree
from ettap.errors import EttapError
from ettap.etrecord.arguments import Signature
from ettap.etrecord.inputs import Call, flat_calls, laid_out


class Piece(NamedTuple):
    """One call that was cut from the user's batch."""

    call: Call
    rows: int | None = None
    """How many of its rows are the user's, if it was cut from a batch. The others are padding."""

    @property
    def samples(self) -> int:
        batches = (len(value) for value in self.call if isinstance(value, Tensor) and value.dim())
        return self.rows or next(batches, 1)

    def own(self, outputs: Sequence[Any]) -> list[Any]:
        if self.rows is None:
            return list(outputs)
        size = next(len(value) for value in self.call if isinstance(value, Tensor) and value.dim())
        if not all(isinstance(out, Tensor) and out.shape[:1] == (size,) for out in outputs):
            raise EttapError(
                f"The model takes batches of {size}, and its outputs have no such first dimension "
                "by which others could be joined. Give batches of that size."
            )
        return [out[: self.rows] for out in outputs]


def pieces_of(signature: Signature, call: Any, kwargs: Mapping[str, Any]) -> Iterator[Piece]:
    flat, slots = pytree.tree_leaves(signature.ordered(call, kwargs)), signature.slots
    batched = [i for i, slot in enumerate(slots) if slot.sizes] if len(flat) == len(slots) else []
    if batched and all(isinstance(flat[i], Tensor) for i in batched):
        if all(flat[i].dim() == len(slots[i].sizes) - 1 for i in batched):
            flat = [value[None] if i in batched else value for i, value in enumerate(flat)]
        lengths, sizes = {flat[i].shape[:1] for i in batched}, {slots[i].sizes[0] for i in batched}
        count, size = sum(min(lengths)), next(iter(sizes))
        if len(lengths) == len(sizes) == 1 and count and count not in size:
            for start in range(0, count, size.stop - 1):
                rows = min(size.stop - 1, count - start)
                taken = torch.arange(max(rows, size.start)).clamp(max=rows - 1) + start
                part = tuple(
                    value[taken] if i in batched else value for i, value in enumerate(flat)
                )
                yield Piece(laid_out(flat_calls(part, slots)[0], slots), rows)
            return
    yield Piece(laid_out(flat_calls(tuple(flat), slots)[0], slots))


def streamed(signature: Signature, samples: Any) -> Iterator[Piece]:
    """Of one call, of an iterable of them, of a function that gives such, or of files."""
    if hasattr(samples, "pieces"):  # Files, which are read for the signature.
        for _, piece in samples.pieces(signature, pads=True):
            yield piece._replace(call=laid_out(piece.call, signature.slots))
        return
    given: Iterable[Any] = samples() if callable(samples) else samples
    takes_a_dict = len(signature.structure) == 1 and isinstance(signature.structure[0], Mapping)
    for batch in [given] if isinstance(given, tuple | Mapping | Tensor) else given:
        if isinstance(batch, list) and not isinstance(signature.structure[0], list):
            batch = tuple(batch)  # As a DataLoader gives it.
        is_call = isinstance(batch, tuple) or (isinstance(batch, Mapping) and not takes_a_dict)
        yield from pieces_of(signature, batch if is_call else (batch,), {})
