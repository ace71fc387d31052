"""Local and accumulated error of every observed value."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from ettap.devtools.diagnose.detail import detail_of
from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.metrics import (
    Tolerance,
    as_real,
    compare,
    first_mismatches,
    in_steps,
    is_finite,
    unequal,
)
from ettap.devtools.diagnose.quantized import grid_step
from ettap.devtools.diagnose.reading import Reading
from ettap.devtools.diagnose.replay import Replay, Values, evaluate
from ettap.devtools.diagnose.rounding import Rounding, coarsest
from ettap.devtools.diagnose.trace import Drift, Trace
from ettap.devtools.report.findings import Culprit, Detail, Error, Kind, Mismatch, Status
from ettap.errors import EttapError
from ettap.passes.nodes import op_name
from ettap.passes.stretches import CONVOLUTIONS

FP16_MAX = torch.finfo(torch.float16).max
_LONGEST_BYPASS = 4
_GARBAGE_DB = -20.0
_SEVERITY: tuple[Status, ...] = ("ok", "victim", "random", "unreliable", "suspect", "wrong")
_NOT_COMPARED = Error(*[math.nan] * 5)


@dataclass(frozen=True)
class Measurement:
    """One observed value in one call."""

    stretch: Stretch
    call: int
    shape: tuple[int, ...]
    status: Status
    local: Error
    accumulated: Error
    eager_is_finite: bool
    noise_floor: float = math.nan
    float_type: torch.dtype = torch.float32
    peak: float = 0.0
    """The largest finite magnitude of an fp16 activation; 0 for other values."""
    makes: str | None = None
    """"NaN" or "Inf", if the value has one although all the stretch's inputs are finite."""
    exceeds_half: bool = False
    """Whether it is computed in fp16 and should be larger than that type can hold."""
    mismatches: tuple[Mismatch, ...] = ()
    mismatched_share: float = 0.0

    @property
    def overflows_half(self) -> bool:
        return self.makes == "Inf" and self.float_type == torch.float16

    @property
    def is_blurred(self) -> bool:
        """Whether it passed, but only as several layers with a grid between them."""
        return (
            self.status == "ok"
            and math.isfinite(self.noise_floor)
            and self.stretch.has_grid_between_products
        )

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
class Gauge:
    """Measures the observed values of one graph, one stretch at a time."""

    replay: Replay
    rounding: Rounding
    ignored: Set[Node]
    """Nodes that are never a stretch's layers: weights, and what the program does not compute."""
    traces: Sequence[Trace]
    drifts: Sequence[Mapping[Node, Drift]]
    tolerance: Tolerance | None = None

    def measure(self) -> tuple[list[Measurement], dict[Node, Detail | None]]:
        """For each observed node, in the graph's order, its worst call; and that in detail."""
        ends = [node for node in self.replay.operators if node in self.traces[0].observed]
        if not ends:
            raise EttapError("No value of this program is observed, so nothing can be compared.")
        calls: list[dict[Node, Measurement]] = [{} for _ in self.traces]
        details = {}
        for end in ends:
            stretch = Stretch.of(self.traces[0].stretch(end), self.ignored)
            weights: Values = {}
            worst = None
            for call, run in enumerate(self.traces):
                actual = run.observed[end]
                item, reference = self._one(call, stretch, run.run(stretch.nodes, weights), actual)
                calls[call][end] = item
                is_worse = worst is None or self._badness(item) > self._badness(worst[0])
                if reference is not None and is_worse:
                    worst = item, reference, actual
            if worst:
                is_image = actual.dim() == 4 or op_name(stretch.main) in CONVOLUTIONS
                details[end] = detail_of(
                    reference=worst[1], actual=worst[2], channel_axis=1 if is_image else -1
                )
        calls = [self._cross_examined(_without_overflow_victims(call)) for call in calls]
        return [max((call[end] for call in calls), key=self._badness) for end in ends], details

    def _badness(self, item: Measurement) -> tuple[int, bool, float]:
        """With state, the call that matters is the first that goes wrong."""
        is_first = item.status == "wrong" and self.replay.mutable
        size = -item.call if is_first else -item.local.sqnr
        return _SEVERITY.index(item.status), item.makes is not None, size

    def _cross_examined(self, found: dict[Node, Measurement]) -> dict[Node, Measurement]:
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
            run, end = self.traces[item.call], item.stretch.end
            stretch = Stretch.of(run.stretch(end, skipped), self.ignored)
            return self._one(item.call, stretch, run.run(stretch.nodes), run.observed[end])[0]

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
        self, call: int, stretch: Stretch, values: Values | None, actual: Tensor
    ) -> tuple[Measurement, Tensor | None]:
        """A measurement, and the value that it was held against."""
        end, drift = stretch.end, self.drifts[call][stretch.end]
        item = Measurement(
            stretch,
            call,
            tuple(actual.shape),
            "victim",
            _NOT_COMPARED,
            drift.error,
            drift.eager_is_finite,
        )
        if values is None:
            return item, None
        reading = Reading(self.rounding, stretch.nodes, values, actual)
        values = reading.values
        reference, step = values[end], grid_step(end, values)
        item = replace(
            item,
            local=in_steps(compare(reference=reference, actual=actual), step),
            accumulated=in_steps(drift.error, step),
            float_type=self._float_type(stretch, values),
        )
        if not is_finite(actual) and not _non_finite_inputs(stretch, values):
            item = replace(item, makes="NaN" if actual.isnan().any() else "Inf")
        is_half = item.float_type == torch.float16 and actual.is_floating_point()
        if is_half and actual.numel() and end not in self.replay.constants:
            item = replace(item, peak=_peak(actual), exceeds_half=_peak(reference) > FP16_MAX)

        status, floor, where = self._judge(item, reading, actual)
        item = replace(item, status=status, noise_floor=floor)
        if where is None:
            return item, reference
        if self.tolerance is not None:
            where = self.tolerance.exceeded(reference=reference, actual=actual)
        mismatches = first_mismatches(where, reference=reference, actual=actual)
        share = float(where.float().mean())
        return replace(item, mismatches=mismatches, mismatched_share=share), reference

    def _judge(
        self, item: Measurement, reading: Reading, actual: Tensor
    ) -> tuple[Status, float, Tensor | None]:
        """A status, the noise floor, and the mismatching elements."""
        stretch, values = item.stretch, reading.values
        reference = values[stretch.end]
        drifts = [drift for n in stretch.inputs if (drift := self.drifts[item.call].get(n))]
        if any(drift.is_spoiled for drift in drifts):
            return "victim", math.nan, None
        if not item.local.differing:
            return "ok", math.inf, None
        if any(_draws_random_numbers(node, values) for node in stretch.nodes):
            return "random", math.nan, None
        if reference.shape != actual.shape:
            return "wrong", math.nan, None
        # An earlier fault may have made an input far larger than it should be.
        if not is_finite(actual) and any(drift.error.sqnr < _GARBAGE_DB for drift in drifts):
            return "victim", math.nan, None

        explanation = reading.explain(actual, item.float_type)
        floor, where = explanation.noise_floor, explanation.unexplained
        if where is not None:
            # Kernels need not agree on what NaN, or Inf less Inf, turns into.
            fed = _non_finite_inputs(stretch, values)
            undefined = any(x.isnan().any() for x in fed) or (fed and not is_finite(actual[where]))
            # Nor on where, in the last octave of a type's range, overflow begins.
            at_the_edge = (actual[where].isinf() & _in_last_octave(reference[where])).all()
            return "suspect" if undefined or at_the_edge else "wrong", floor, where
        if not is_finite(reference):
            where = unequal(reference, actual) & ~reference.isfinite()
            if where.any():
                return "suspect", floor, where
        return "ok", floor, None

    def _float_type(self, stretch: Stretch, values: Values) -> torch.dtype:
        """The coarsest float type that the stretch's activations pass through."""
        return coarsest(
            self.rounding.float_type(stretch.main, value.dtype)
            for node in (stretch.end, *stretch.layers, *stretch.inputs)
            if isinstance(value := values[node], Tensor) and value.is_floating_point()
        )


def _without_overflow_victims(found: dict[Node, Measurement]) -> dict[Node, Measurement]:
    """Hardware that saturates hands its overflow on as a finite number, which is Inf to it."""
    overflowed = {n for n, item in found.items() if item.exceeds_half and item.status == "wrong"}
    for node, item in found.items():
        if item.status == "wrong" and overflowed.intersection(item.stretch.inputs):
            found[node] = replace(item, status="victim")
            overflowed.add(node)
    return found


def _non_finite_inputs(stretch: Stretch, values: Values) -> list[Tensor]:
    return [values[node] for node in stretch.inputs if not is_finite(values[node])]


def _peak(tensor: Tensor) -> float:
    return float(as_real(tensor).nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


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
