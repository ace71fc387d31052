"""Are an export's example inputs real? Often they only have the right shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ettap.devtools.build.model import Subject
from ettap.devtools.record.inputs import Slot, slots_of_graph

_SPECIAL_TOKENS = 16
"""Vocabularies begin with tokens that stand for no text."""
_WAY_OUT = (
    "and many faults show only on real data. Give --inputs or --prompt, or let the command run the "
    "program on real data."
)


def as_examples(subject: Subject) -> Subject:
    """Placeholders prove nothing. A random call beside them may still show a fault."""
    (call,), slots = subject.given, slots_of_graph(subject.exported)
    dummies = [
        (slot, what) for index, slot in enumerate(slots) if (what := _dummy(call, slots, index))
    ]
    if subject.made_up or not dummies:
        return subject
    named = " and ".join(f"{slot.name!r} is {what}" for slot, what in dummies[:2])
    doubt = f"The export's example inputs are placeholders ({named}), {_WAY_OUT}"
    first, random = call[0], torch.Generator().manual_seed(0)
    if dummies[0][0] is slots[0] and first.is_floating_point():
        drawn = torch.empty_like(first).copy_(torch.rand(first.shape, generator=random))
        return subject.with_calls([call, [drawn, *call[1:]]], doubt)
    return subject.with_calls([call], doubt)


def _dummy(call: Sequence[object], slots: Sequence[Slot], index: int) -> str:
    """Integers after the first input are masks and positions, which are regular in real use too."""
    value, is_first = call[index], not any(slot.dtype for slot in slots[:index])
    if not isinstance(value, Tensor) or not value.numel() or value.is_complex():
        return ""
    if not is_first and (not value.is_floating_point() or value.numel() == 1):
        return ""
    flat = value.flatten().double()
    if (flat == flat[0]).all() and (len(flat) > 1 or flat[0] == flat[0].round()):
        return f"all {flat[0]:g}"
    if value.is_floating_point() or value.dtype == torch.bool:
        return ""
    counts_up = value.dim() and value.shape[-1] > 1 and (value.diff() == 1).all()
    return "dummy tokens" if counts_up or flat.abs().max() < _SPECIAL_TOKENS else ""
