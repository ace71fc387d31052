"""What harm a local error does at the outputs, when it alone is added to a run in PyTorch."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.forced import ForcedCall
from ettap.eager.interpreter import Interpreter, evaluate
from ettap.eager.metrics import is_finite, tensor_pairs
from ettap.errors import EttapError
from ettap.measure.evidence import Measurement
from ettap.measure.footprint import Footprint
from ettap.measure.outputs import Results, worst_sqnr
from ettap.noise import constants
from ettap.report.types import Culprit


@dataclass(frozen=True)
class Influence:
    """The harm that local errors do at the outputs, each added alone to a run in PyTorch."""

    graph: Interpreter
    calls: Sequence[ForcedCall]
    expected: Results
    unset: Mapping[Node, Tensor | None] | None = None
    """If only what buffers start with is tried: the elements of the first call that hang on that.

    It stays in a buffer until that is written, so then the buffers do not count as outputs.
    """

    def harm(self, nodes: Collection[Node], *, is_gross: bool = False) -> float:
        """The SQNR of the outputs, and of the buffers at the end, with these nodes' local errors.

        With `is_gross`, only of the elements that are off by more than rounding ever excuses.
        """
        return self.sqnr(self.results(nodes, is_gross=is_gross))

    def results(self, nodes: Collection[Node], *, is_gross: bool = False) -> Results:
        """Each call's outputs with these errors; and last, the buffers. Empty if PyTorch fails."""

        def visit(index: int, node: Node, values: Mapping[Node, Any]) -> Any:
            result = evaluate(node, values)
            if node not in nodes or (self.unset and index):
                return result
            actual, local = self.calls[index].value(node), self.calls[index].local(node)
            if not result.shape == actual.shape == local.shape:
                return actual
            if self.unset and (where := self.unset[node]) is not None:
                actual = actual.where(where, local)
            if not actual.is_floating_point():
                return result.where(actual == local, actual)
            # In this order, since beside a mask's huge values the other terms would vanish.
            moved = actual + (result - local).nan_to_num(0, math.inf, -math.inf)
            share = constants.MOST_FLOAT_LOSS * is_gross
            is_same = torch.isclose(actual, local, share, 0, equal_nan=True)
            return result.where(is_same, moved.where(local.isfinite(), actual))

        try:
            return self.graph.results_and_state([call.inputs for call in self.calls], visit)
        except EttapError:  # The error has made a bad index.
            return []

    def sqnr(self, results: Results) -> float:
        if not results:
            return -math.inf
        for ours, theirs in zip(results, self._without_errors, strict=True):
            for got, wanted in zip(ours, theirs, strict=True):
                if isinstance(got, Tensor) and not is_finite(got) and got.shape == wanted.shape:
                    got[got.isinf() & wanted.isnan()] = math.nan  # Neither is a result.
        counted = slice(-1 if self.unset else None)
        return worst_sqnr(reference=self._without_errors[counted], actual=results[counted])

    @cached_property
    def _without_errors(self) -> Results:
        return self.results(()) if self.graph.writes else [*self.expected, []]

    def harms(
        self, nodes: Sequence[Node], harmless: float, *, is_gross: bool = False
    ) -> dict[str, float]:
        """Of each node, or of a harmless group that it is in, as far as the tries last."""
        found, groups = dict[str, float](), [nodes] if nodes else []
        for _ in range(constants.MOST_HARMS_TRIED):
            if not groups:
                break
            sqnr = self.harm(set(group := groups.pop()), is_gross=is_gross)
            if sqnr >= harmless or len(group) == 1:
                found |= {node.name: sqnr for node in group}
            else:
                groups += group[len(group) // 2 :], group[: len(group) // 2]
        return found

    def effect(self, node: Node, actual: Results) -> tuple[float, bool]:
        """The harm of one node's error, and whether the runtime's outputs show just that error."""
        results = self.results({node})
        footprints = (
            Footprint.of(actual=got, with_error=torch.as_tensor(spoiled[index]), without=clean)
            for expected, spoiled, given in zip(self.expected, results, actual, strict=False)
            for index, clean, got in tensor_pairs(expected, given)
        )
        return self.sqnr(results), any(footprint.is_present for footprint in footprints)

    def most_harmful(self, nodes: Sequence[Node]) -> tuple[Node, float] | None:
        """The search halves the nodes, so it takes two runs for each doubling of their number."""
        left = [node for node in nodes if node.meta["val"].is_floating_point()]
        while len(left) > 1:
            halves = left[: len(left) // 2], left[len(left) // 2 :]
            left = min(halves, key=lambda half: self.harm(set(half)))
        return (left[0], self.harm(left)) if left else None

    def blown_up(self, found: Sequence[Measurement], sqnr: float) -> tuple[Culprit, ...]:
        """Outputs at `sqnr` are wrong, and no stretch is: a small error has grown into them."""
        rows = [(item, item.row) for item in found if item.row and not item.skips]
        inexact = {m.name: m for m, row in rows if row.local.differing > 0 and m.excess <= 1}
        harmful = self.most_harmful([n for n in self.graph.operators if n.name in inexact])
        first_bad = next((m for m, _ in rows if m.makes and m.eager_is_finite), None)
        if harmful and harmful[1] <= sqnr + constants.MAIN_SOURCE_DB:
            item = inexact[harmful[0].name]
            if item.suspect.local_sqnr - sqnr >= constants.BLOWN_UP_DB:
                amplifier = first_bad or _largest_jump([m for m, _ in rows], after=item)
                problem = (
                    f"has a small error from {item.suspect.computed_by}, which "
                    f"{amplifier.suspect.module or amplifier.main} blows up"
                ) + (f" into {first_bad.makes}" if first_bad else "")
                return (replace(item.suspect, problem=problem),)
        if first_bad is None:
            return ()
        made = "an fp16 overflow" if first_bad.overflows else first_bad.makes
        problem = f"turns the small errors before it into {made}"
        return (replace(first_bad.suspect, problem=problem),)


def _largest_jump(found: list[Measurement], after: Measurement) -> Measurement:
    sqnr = {item.name: item.row.accumulated_sqnr for item in found if item.row}

    def jump(item: Measurement) -> float:
        before = min((sqnr.get(name, math.inf) for name in item.reads), default=math.inf)
        return before - sqnr[item.name] if math.isfinite(before) else -math.inf

    later = (item for item in found if item.suspect.call == after.suspect.call)
    names = list(sqnr)
    return max(
        (m for m in later if names.index(m.name) > names.index(after.name)), key=jump, default=after
    )
