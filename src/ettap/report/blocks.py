"""Repeated blocks: `layers.3.mlp` and `layers.4.mlp` are one line, `layers.{3-4}.mlp`."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ettap.report.types import Culprit, Row

Item = TypeVar("Item", Row, Culprit)

_BLOCK = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


@dataclass(frozen=True)
class Group(Generic[Item]):
    """Modules whose names differ only in the number of their block."""

    module: str
    worst: Item
    size: int


def pattern_of(module: str) -> str:
    """Only the outermost number counts blocks; those further in tell a block's layers apart."""
    return _BLOCK.sub("*", module, count=1)


def block_of(module: str) -> int | None:
    found = _BLOCK.search(module)
    return int(found[0]) if found else None


def margin(row: Row) -> float:
    """By how many dB the row is above its noise floor."""
    gap = math.inf if row.local_sqnr == math.inf else row.local_sqnr - row.noise_floor
    return -math.inf if math.isnan(gap) else gap


def grouped_rows(rows: Sequence[Row]) -> list[Group[Row]]:
    """A row that is not "ok" never hides among rows that are."""
    return _grouped(rows, lambda row: row.status, margin)


def by_cause(culprits: Sequence[Culprit]) -> list[list[Culprit]]:
    """One list for each cause: the same fault, in the same operators. The worst stay first.

    In it, a layer that repeats from block to block stands once, under the name of all.
    """

    def cause(c: Culprit) -> Hashable:
        origin = c.introduced_in, c.introduced_by, c.cores
        return c.method, c.kind, c.problem, c.ops, len(c.needs), origin

    causes: dict[Hashable, list[Culprit]] = {}
    for group in _grouped(culprits, lambda c: (cause(c), c.source), lambda c: 0):
        causes.setdefault(cause(group.worst), []).append(replace(group.worst, module=group.module))
    return list(causes.values())


def most_harmful(losses: Sequence[Culprit], share: float) -> list[Culprit]:
    """The first of the ranked losses, as many as do this share of all the harm."""
    errors = [10 ** (-max(x.harm.sqnr, -100) / 10) if x.harm else 0.0 for x in losses]
    before = itertools.accumulate(errors, initial=0.0)
    enough = share * sum(errors)
    return [loss for loss, done in zip(losses, before, strict=False) if done < enough]


def _grouped(
    items: Sequence[Item], kind: Callable[[Item], Hashable], merit: Callable[[Item], float]
) -> list[Group[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault((item.method, pattern_of(item.module), kind(item)), []).append(item)
    return [
        Group(_label([item.module for item in group]), min(group, key=merit), len(group))
        for group in groups.values()
    ]


def labels(modules: Sequence[str]) -> list[str]:
    """One name for each module that repeats from block to block."""
    groups: dict[str, list[str]] = {}
    for module in modules:
        groups.setdefault(pattern_of(module), []).append(module)
    return list(map(_label, groups.values()))


def _label(modules: list[str]) -> str:
    numbers = sorted({int(found[0]) for found in map(_BLOCK.search, modules) if found})
    if len(numbers) < 2:
        return modules[0]
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    spans = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return _BLOCK.sub(f"{{{spans}}}", modules[0], count=1)
