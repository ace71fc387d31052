"""Local and accumulated error of every observed value."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.metrics import (
    Tolerance,
    as_real,
    compare,
    first_mismatches,
    is_finite,
    unequal,
)
from ettap.devtools.diagnose.quantized import grid_step
from ettap.devtools.diagnose.replay import Replay, Values, evaluate
from ettap.devtools.diagnose.rounding import Rounding, coarsest, explain
from ettap.devtools.record.inputs import Call
from ettap.devtools.report.findings import Culprit, Error, Kind, Mismatch, Status
from ettap.errors import EttapError
from ettap.passes.stretches import stretch_of

Observed = Mapping[Node, Tensor]

FP16_MAX = torch.finfo(torch.float16).max
_LONGEST_BYPASS = 4
_SEVERITY: tuple[Status, ...] = ("ok", "victim", "random", "unreliable", "suspect", "wrong")


@dataclass(frozen=True)
class Measurement:
    """One observed value in one call."""

    stretch: Stretch
    call: int
    shape: tuple[int, ...]
    status: Status
    local: Error
    accumulated: Error
    noise_floor: float
    float_type: torch.dtype
    peak: float
    """The largest finite magnitude of an fp16 activation; 0 for other values."""
    makes: str | None
    """"NaN" or "Inf", if the value has one although all the stretch's inputs are finite."""
    exceeds_half: bool
    """Whether it is computed in fp16 and should be larger than that type can hold."""
    eager_is_finite: bool
    mismatches: tuple[Mismatch, ...] = ()
    mismatched_share: float = 0.0

    def culprit(self, kind: Kind, problem: str) -> Culprit:
        return self.stretch.culprit(
            kind,
            problem,
            self.local.sqnr,
            call=self.call,
            mismatches=self.mismatches,
            mismatched_share=self.mismatched_share,
        )


@dataclass(frozen=True)
class Trace:
    """One call, run twice in PyTorch."""

    eager: Values
    """On its own."""
    forced: Values
    """Carrying on from the runtime's value at each observed node."""
    local: Values
    """What each observed node came to in the second run, before it was replaced."""


def _evaluate_or(node: Node, values: Mapping[Node, Any], fallback: Any) -> Any:
    """An earlier fault may have made an index on which PyTorch refuses to go on."""
    try:
        return evaluate(node, values.__getitem__)
    except (RuntimeError, IndexError):
        return fallback


def trace(replay: Replay, calls: Sequence[Call], observed: Sequence[Observed]) -> list[Trace]:
    eager = list(replay.run(calls))
    local: list[Values] = [{} for _ in calls]

    def force(call: int, node: Node, values: Values) -> Any:
        if node in replay.constants and all(
            values[n] is eager[call][n] for n in node.all_input_nodes
        ):
            result = eager[call][node]
        else:
            result = _evaluate_or(node, values, observed[call].get(node, eager[call][node]))
        if node not in observed[call]:
            return result
        local[call][node], actual = result, observed[call][node]
        if actual.shape != result.shape:
            return result
        # Later views may rely on PyTorch's own strides.
        return (
            actual if actual.stride() == result.stride() else torch.empty_like(result).copy_(actual)
        )

    return list(map(Trace, eager, replay.run(calls, force), local))


@dataclass(frozen=True)
class Gauge:
    """Measures the observed values of one graph."""

    replay: Replay
    rounding: Rounding
    ignored: Set[Node]
    """Nodes that are never a stretch's layers: weights, and what the program does not compute."""
    tolerance: Tolerance | None = None

    def measure(self, traces: Sequence[Trace], observed: Sequence[Observed]) -> list[Measurement]:
        """For each observed node, in the graph's order, its worst call."""
        if not observed[0]:
            raise EttapError("No value of this program is observed, so nothing can be compared.")
        calls = [self._call(i, *pair) for i, pair in enumerate(zip(traces, observed, strict=True))]
        return [worst([call[node] for call in calls]) for node in calls[0]]

    def _call(self, call: int, run: Trace, observed: Observed) -> dict[Node, Measurement]:
        found = {
            node: self._one(call, stretch_of(node, observed), run, run.local[node], observed[node])
            for node in self.replay.operators
            if node in observed
        }
        # Hardware that saturates hands its overflow on as a finite number, which is Inf to it.
        overflowed = {
            n for n, item in found.items() if item.exceeds_half and item.status == "wrong"
        }
        for node, item in found.items():
            if item.status == "wrong" and overflowed.intersection(item.stretch.inputs):
                found[node] = replace(item, status="victim")
                overflowed.add(node)
        return self._cross_examined(found, run, observed)

    def _cross_examined(
        self, found: dict[Node, Measurement], run: Trace, observed: Observed
    ) -> dict[Node, Measurement]:
        """A value may be wrong only on its way out, while the next layers read the right one.

        Those layers then look wrong too, and are right again when their stretch is continued
        through it. If no reader used the wrong value, the tap is at fault and no layer.
        """
        wrong = {node for node, item in found.items() if item.status == "wrong"}

        def with_wrong_sources(node: Node) -> set[Node]:
            chain, pending = set[Node](), [node]
            while pending and len(chain) < _LONGEST_BYPASS:
                chain.add(link := pending.pop())
                pending += wrong.intersection(found[link].stretch.inputs) - chain
            return chain

        def without(skipped: Set[Node], item: Measurement) -> Measurement:
            end, values = item.stretch.end, ChainMap[Node, Any]({}, run.forced)
            nodes = stretch_of(end, observed.keys() - skipped)
            for node in nodes:
                values[node] = _evaluate_or(node, values, run.eager[node])
            return self._one(item.call, nodes, run, values[end], observed[end])

        result, bypassed = dict(found), set[Node]()
        for node in filter(wrong.__contains__, found):
            sources = [n for n in dict.fromkeys(found[node].stretch.inputs) if n in wrong]
            chains = list(map(with_wrong_sources, sources))
            tries = [*({n} for n in sources), *chains, set().union(*chains)]
            for skipped in filter(None, dict.fromkeys(map(frozenset, tries))):
                if (again := without(skipped, found[node])).status == "ok":
                    result[node] = again
                    bypassed |= skipped
                    break
        for node in bypassed.difference(self.replay.outputs):
            readers = [m for m in found.values() if m.status == "ok" and node in m.stretch.inputs]
            was_used = any(without({node}, reader).status == "wrong" for reader in readers)
            if result[node].status == "wrong" and not was_used:
                result[node] = replace(found[node], status="unreliable")
        return result

    def _one(
        self, call: int, nodes: list[Node], run: Trace, reference: Tensor, actual: Tensor
    ) -> Measurement:
        stretch = Stretch.of(nodes, self.ignored)
        end, float_type = stretch.end, self._float_type(stretch, run)
        step = grid_step(end, run.forced)
        local = compare(reference=reference, actual=actual, step=step)
        status: Status = "ok"
        floor, where = math.inf, None
        fed = [node for node in stretch.inputs if not is_finite(run.forced[node])]
        if any((~run.forced[node].isfinite() & run.eager[node].isfinite()).any() for node in fed):
            status, floor = "victim", math.nan
        elif local.differing:
            status, floor, where = self._judge(stretch, run, reference, actual, float_type)
        makes = None
        if not fed and not is_finite(actual):
            makes = "NaN" if actual.isnan().any() else "Inf"
        if where is not None and self.tolerance is not None:
            where = self.tolerance.exceeded(reference=reference, actual=actual)
        is_half = float_type == torch.float16 and actual.is_floating_point()
        may_overflow = is_half and actual.numel() and end not in self.replay.constants
        return Measurement(
            stretch=stretch,
            call=call,
            shape=tuple(actual.shape),
            status=status,
            local=local,
            accumulated=compare(reference=run.eager[end], actual=actual, step=step),
            noise_floor=floor,
            float_type=float_type,
            peak=float(as_real(actual).nan_to_num(0, 0, 0).abs().max()) if may_overflow else 0.0,
            makes=makes,
            exceeds_half=bool(
                may_overflow and (as_real(reference).nan_to_num(0, 0, 0).abs() > FP16_MAX).any()
            ),
            eager_is_finite=is_finite(run.eager[end]),
            mismatches=()
            if where is None
            else first_mismatches(where, reference=reference, actual=actual),
            mismatched_share=0.0 if where is None else float(where.float().mean()),
        )

    def _judge(
        self, stretch: Stretch, run: Trace, reference: Tensor, actual: Tensor, dtype: torch.dtype
    ) -> tuple[Status, float, Tensor | None]:
        """A status for a value that differs, its noise floor, and the mismatching elements."""
        if any(_draws_random_numbers(node, run.forced) for node in stretch.nodes):
            return "random", math.nan, None
        if reference.shape != actual.shape:
            return "wrong", math.nan, None
        fed = [node for node in stretch.inputs if not is_finite(run.forced[node])]
        if not is_finite(actual) and any(_is_garbage(node, run) for node in stretch.inputs):
            return "victim", math.nan, None

        explanation = explain(
            lambda: self.rounding.shaken_pairs(stretch.nodes, run.forced),
            reference=reference,
            actual=actual,
            float_type=dtype,
        )
        floor, where = explanation.noise_floor, explanation.unexplained
        if where is not None:
            # Kernels need not agree on what NaN, or Inf less Inf, turns into.
            undefined = any(run.forced[n].isnan().any() for n in fed) or (
                fed and not is_finite(actual[where])
            )
            # Nor on where, in the last octave of a type's range, overflow begins.
            at_the_edge = (actual[where].isinf() & _in_last_octave(reference[where])).all()
            return "suspect" if undefined or at_the_edge else "wrong", floor, where
        if not is_finite(reference):
            where = unequal(reference, actual) & ~reference.isfinite()
            if where.any():
                return "suspect", floor, where
        return "ok", floor, None

    def _float_type(self, stretch: Stretch, run: Trace) -> torch.dtype:
        """The coarsest float type that the stretch's activations pass through."""
        values = [
            (node, run.forced[node]) for node in (stretch.end, *stretch.layers, *stretch.inputs)
        ]
        types = [
            self.rounding.float_type(stretch.main, value.dtype)
            for node, value in values
            if isinstance(value, Tensor) and value.is_floating_point()
        ]
        return coarsest(types)


def worst(measurements: Sequence[Measurement]) -> Measurement:
    return max(
        measurements,
        key=lambda item: (_SEVERITY.index(item.status), item.makes is not None, -item.local.sqnr),
    )


def _draws_random_numbers(node: Node, values: Values) -> bool:
    """Attention and dropout carry the tag even when they draw nothing, so the node is tried."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    before = torch.get_rng_state()
    evaluate(node, values.__getitem__)
    return not torch.equal(before, torch.get_rng_state())


def _in_last_octave(tensor: Tensor) -> Tensor:
    largest = torch.finfo(tensor.dtype).max if tensor.is_floating_point() else math.inf
    return as_real(tensor).abs() > largest / 2 if not tensor.is_complex() else tensor.isinf()


def _is_garbage(node: Node, run: Trace) -> bool:
    """Whether an earlier fault has made this input far larger than it should be."""
    reference, actual = run.eager[node], run.forced[node]
    return isinstance(actual, Tensor) and compare(reference=reference, actual=actual).sqnr < -20
