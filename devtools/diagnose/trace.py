"""A run's observed values, and what PyTorch makes of them. Nothing is held longer than needed."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap import _upstream
from ettap.devtools.diagnose.metrics import compare, is_finite
from ettap.devtools.diagnose.replay import Replay, Values, evaluate
from ettap.devtools.record.inputs import Call, has_layout, in_layout
from ettap.devtools.report.findings import Error
from ettap.devtools.run.stored import LazyTensors
from ettap.passes.nodes import is_call
from ettap.passes.stretches import stretch_of

Observed = Mapping[Node, Tensor]


class Trace:
    """One call, carried on in PyTorch from the runtime's value at each observed node.

    Attributes:
        state: The mutable buffers, as the call found them.
    """

    def __init__(self, replay: Replay, call: Call, observed: Observed, state: Observed) -> None:
        self.observed = observed
        self.state = state
        self._given = replay.given(call)
        self._constants = replay.constants

    def forced(self, node: Any) -> Any:
        """The runtime's value if it is observed; else what follows from those that are."""
        if node in self.observed:
            return _laid_out_like(self.observed[node], node)
        if not isinstance(node, Node):
            return node
        if not is_call(node):
            return self.state[node] if node in self.state else self._given[node]
        return (self.run(self.stretch(node)) or {}).get(node)

    def local(self, node: Node) -> Tensor:
        """What an observed node comes to in PyTorch, on the runtime's inputs to its stretch."""
        values = self.run(self.stretch(node))
        return self.observed[node] if values is None else values[node]

    def stretch(self, end: Node, skipped: Set[Node] = frozenset()) -> list[Node]:
        return stretch_of(end, self.observed.keys() - skipped if skipped else self.observed)

    def run(self, stretch: Sequence[Node], weights: Values | None = None) -> Values | None:
        """A stretch's inputs and all its values. `weights` keeps the constant ones for reuse.

        None if PyTorch refuses to go on, as when an earlier fault has made a bad index.
        """
        values: Values = {}
        weights = {} if weights is None else weights
        for node in stretch:
            if node in weights:
                values[node] = weights[node]
            values.update({n: self.forced(n) for n in node.all_input_nodes if n not in values})
            if node not in values:
                try:
                    values[node] = evaluate(node, values.__getitem__)
                except (RuntimeError, IndexError):
                    return None
                if node in self._constants:
                    weights[node] = values[node]
        return values


def _laid_out_like(tensor: Tensor, node: Node) -> Tensor:
    """Later views may rely on the strides that the graph was traced with."""
    strides = [_upstream.example_of(stride) for stride in node.meta["val"].stride()]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    fits = len(order) != tensor.dim() or has_layout(tensor, order)
    return tensor if fits else in_layout(tensor, order)


def trace(
    replay: Replay,
    calls: Sequence[Call],
    observed: Sequence[Observed],
    seen_state: Sequence[Observed] = (),
) -> list[Trace]:
    """A buffer is what the runtime was seen to have, or else what the call before wrote to it."""
    traces: list[Trace] = []
    for index, (call, values) in enumerate(zip(calls, observed, strict=True)):
        if traces:
            before, seen = traces[-1], seen_state[index] if seen_state else {}
            state: Observed = LazyTensors(
                {
                    buffer: partial(seen.__getitem__, buffer)
                    if buffer in seen
                    else _reader(before, update, buffer)
                    for buffer, update in replay.mutable.values()
                }
            )
        else:
            state = replay.initial_state()
        traces.append(Trace(replay, call, values, state))
    return traces


def _reader(before: Trace, update: Node, buffer: Node) -> Any:
    if update in before.observed:
        return partial(before.forced, update)
    value = before.forced(update)  # Now, or each call would reach back through all before it.
    value = before.state[buffer] if value is None else value
    return lambda: value


@dataclass(frozen=True)
class Drift:
    """An observed value beside that of a run in PyTorch alone."""

    error: Error
    eager_is_finite: bool
    is_spoiled: bool
    """Whether it has NaN or Inf where PyTorch's is finite."""

    @staticmethod
    def of(*, reference: Tensor, actual: Tensor) -> "Drift":
        spoiled = not is_finite(actual) and (
            reference.shape != actual.shape or (~actual.isfinite() & reference.isfinite()).any()
        )
        return Drift(
            compare(reference=reference, actual=actual), is_finite(reference), bool(spoiled)
        )


def drifts(
    replay: Replay, calls: Sequence[Call], traces: Sequence[Trace]
) -> tuple[list[dict[Node, Drift]], list[list[Any]]]:
    """From a run in PyTorch alone: the drift of each call's values, and its outputs."""
    found: list[dict[Node, Drift]] = [{} for _ in calls]

    def visit(call: int, node: Node, values: Values) -> Any:
        result = evaluate(node, values.__getitem__)
        if node in traces[call].observed:
            found[call][node] = Drift.of(reference=result, actual=traces[call].observed[node])
        return result

    expected = []
    for call, values in enumerate(replay.run(calls, visit)):
        for buffer, actual in traces[call].state.items():
            found[call][buffer] = Drift.of(reference=values[buffer], actual=actual)
        expected.append(replay.outputs_in(values))
    return found, expected
