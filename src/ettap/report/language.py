"""What a report says of a language model: its sentences, and its heat map."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from ettap.report.types import Continuation, Language, Role, Source

_SOURCES: dict[Source, str] = {
    "rewrites": "the exporter's rewrites",
    "quantization": "the quantization",
    "backend": "the backend",
}
_MOST_BLOCKS = 5
_DECADES = 3
"""Below the largest loss, a heat map's colour fades over so many powers of ten."""


def lines(found: Language) -> Iterator[str]:
    if found.at_fault:
        yield f"At fault: {' and '.join(map(_SOURCES.__getitem__, found.at_fault))}."
    method = f" of {found.method}()" * (found.method != "forward")
    limit = "" if found.max_kl is None else f" (up to {found.max_kl:g} passes)"
    yield (
        f"Predictions{method}: KL divergence {nats(found.kl)}{limit} and top-1 agreement "
        f"{found.top1:.0%} with {found.against}, over {found.tokens} token(s) of {found.over}."
    )
    steps = [(name, found.sources[key]) for key, name in _SOURCES.items() if key in found.sources]
    roles = [(str(part.role), part.kl) for part in found.parts if part.block is None]
    blocks = [(str(part.block), part.kl) for part in found.parts if part.role is None]
    for title, losses, most in (
        ("step", steps, None),
        ("role", roles, None),
        ("block", blocks, _MOST_BLOCKS),
    ):
        if shown := sorted(losses, key=lambda pair: -pair[1])[:most]:
            listed = ", ".join(f"{name}: {nats(kl)}" for name, kl in shown)
            yield f"  Each {title} alone, on the prompt: {listed}"


def nats(kl: float) -> str:
    return f"{kl:.4f}" if kl < 0.01 else f"{kl:.3f}" if kl < 1 else f"{kl:.2f}"


def continued(text: Continuation) -> str:
    same = "".join(text.tokens[: text.departs_at])
    if text.departs_at is None:
        return f"Text: all {len(text.tokens)} new tokens are those of {text.against}: {same!r}."
    return (
        f"Text: it first departs at new token {text.departs_at + 1}. After {text.prompt + same!r}, "
        f"{text.against} says {text.tokens[text.departs_at]!r} and the program {text.instead!r}."
    )


@dataclass(frozen=True)
class Cell:
    """One cell of the heat map."""

    text: str
    heat: int
    """From 0 to 100."""


def heat_map(found: Language) -> tuple[list[int | None], dict[str, list[Cell | None]]]:
    """The blocks, and a row for each role. None is all blocks, or a cell that was not measured."""
    losses = {(part.role, part.block): part.kl for part in found.parts}
    blocks = [None, *sorted({block for _, block in losses if block is not None})]
    roles = [role for role in (*get_args(Role), None) if any(role == own for own, _ in losses)]
    largest = max(losses.values(), default=0.0)

    def cell(kl: float) -> Cell:
        heat = 1 + math.log10(kl / largest) / _DECADES if kl > 0 else 0
        return Cell(nats(kl), round(100 * max(0, heat)))

    return blocks, {
        role or "all roles": [
            cell(losses[role, b]) if (role, b) in losses else None for b in blocks
        ]
        for role in roles
    }
