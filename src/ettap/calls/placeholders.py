"""Inputs that only have the right shape, such as zeros, and random values in their place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ettap.calls.roles import Role, counts_up
from ettap.etrecord.inputs import Call

_SPECIAL_TOKENS = 16
"""Vocabularies begin with tokens that stand for no text."""
_SMALL = 1 / 32
_Style = Literal["signed", "positive", "binary"]


@dataclass(frozen=True)
class Placeholder:
    """An input that has only the right shape, such as one of zeros."""

    index: int
    role: Role
    looks: str
    """Such as "all 0"."""
    proves_nothing: bool
    """Otherwise real data may look like that too, as a mask of ones does."""

    def __str__(self) -> str:
        return f"{self.role.name!r} is {self.looks}"


def placeholders_in(calls: Sequence[Call], roles: Sequence[Role]) -> list[Placeholder]:
    """The inputs that are placeholders in every call."""
    found = (_placeholder(i, role, [call[i] for call in calls]) for i, role in enumerate(roles))
    return list(filter(None, found))


def _placeholder(index: int, role: Role, values: list[Tensor]) -> Placeholder | None:
    if role.kind == "other" or not (values := [value for value in values if value.numel()]):
        return None
    first, is_float = values[0].flatten()[0].item(), values[0].is_floating_point()
    if all(value.numel() == 1 for value in values):
        is_dummy = first in (0, 1) and all(value.item() == first for value in values)
        can_vary = role.kind == "data" and bool(is_float or role.is_main or role.rows)
        return (
            Placeholder(index, role, f"{first:g}", role.is_main) if is_dummy and can_vary else None
        )
    if all((value == value.flatten()[0]).all() for value in values):
        if role.kind == "data" and not (is_float or role.is_main or role.rows):
            return None  # Lengths or sizes, whose valid values are not known.
        hides_all = role.is_main or (role.kind == "data" and is_float and first == 0)
        return Placeholder(index, role, f"all {first:g}", hides_all)
    if (role.rows or 0) > _SPECIAL_TOKENS and role.is_main:
        are_dummies = all(counts_up(value) or value.max() < _SPECIAL_TOKENS for value in values)
        return Placeholder(index, role, "dummy tokens", True) if are_dummies else None
    return None


def redrawn(call: Call, placeholders: Sequence[Placeholder], *, is_small: bool) -> Iterator[Call]:
    """Versions of a call with seeded random values, from the most telling to the most modest."""
    styles: list[tuple[_Style, float]] = [("signed", 1.0), ("positive", 1.0)] * (not is_small)
    styles += [("signed", _SMALL), ("positive", _SMALL), ("binary", 1.0)]
    for style, scale in styles:
        random, drawn = torch.Generator().manual_seed(0), list(call)
        for each in placeholders:
            like = call[each.index]
            drawn[each.index] = torch.empty_like(like).copy_(
                _drawn(like, each.role, style, scale, random)
            )
        yield drawn


def _drawn(
    like: Tensor, role: Role, style: _Style, scale: float, random: torch.Generator
) -> Tensor:
    if not like.numel():
        return like
    if role.kind == "positions":
        return like + torch.arange(like.shape[-1])
    if role.kind == "mask":
        return _padded(like, marks_padding="pad" in role.name and not like.any())
    if style == "binary":
        return torch.randint(2, like.shape, generator=random)
    if not like.is_floating_point():
        most = role.rows or (256 if like.dtype == torch.uint8 else 100 if scale == 1 else 8)
        return torch.randint(min(most, torch.iinfo(like.dtype).max), like.shape, generator=random)
    low, high = role.limits or (-torch.inf, torch.inf)
    if style == "positive" or like.numel() == 1:
        return (0.1 + 0.9 * torch.rand(like.shape, generator=random)) * scale * min(1, high)
    middle, spread = ((low + high) / 2, (high - low) / 6) if role.limits else (0.0, 1.0)
    return (middle + spread * torch.randn(like.shape, generator=random)).clamp(low, high) * scale


def _padded(like: Tensor, *, marks_padding: bool) -> Tensor:
    """A mask whose last quarter is padding."""
    length = like.shape[-1]
    kept = torch.arange(length) < max(1, length * 3 // 4)
    return (~kept if marks_padding else kept).expand(like.shape)


def varied(call: Call, roles: Sequence[Role], seed: int) -> Call:
    """A call whose float data is shrunk at random, so that it differs and stays in its range."""
    random = torch.Generator().manual_seed(seed)

    def shrunk(value: Tensor) -> Tensor:
        factors = 1 - torch.rand(value.shape, generator=random) / 2
        return value * factors.to(value.dtype)

    def is_measurement(value: Tensor, role: Role) -> bool:
        """Whole numbers may be masks, labels or counts."""
        is_data = role.kind == "data" and value.is_floating_point()
        return is_data and (role.is_main or bool((value != value.round()).any()))

    return [shrunk(v) if is_measurement(v, r) else v for v, r in zip(call, roles, strict=True)]
