"""A call carried on in PyTorch from the runtime's values. Nothing is held longer than needed."""

from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap import _upstream
from ettap.eager.interpreter import Interpreter, Step, Values, evaluate, interpret
from ettap.etrecord.inputs import Call, has_layout, in_layout
from ettap.passes.graph.nodes import is_call
from ettap.passes.graph.stretches import stretch_of
from ettap.targets.tensor_file import LazyTensors

Observed = Mapping[Node, Tensor]


class ForcedCall:
    """One call, in which each observed node has the runtime's value.

    Attributes:
        state: The mutable buffers, as the call found them.
    """

    def __init__(self, graph: Interpreter, inputs: Call, observed: Observed, state: Observed):
        self.inputs = inputs
        self.observed = observed
        self.state = state
        self._given = graph.given(inputs)

    def value(self, node: Any) -> Any:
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

    def run(self, stretch: Sequence[Node], step: Step = evaluate) -> Values | None:
        """A stretch's inputs and all its values.

        None if PyTorch refuses to go on, as when an earlier fault has made a bad index.
        """
        inputs = {source for node in stretch for source in node.all_input_nodes}.difference(stretch)
        values = {node: self.value(node) for node in inputs}
        try:
            interpret(stretch, values, step)
        except (RuntimeError, IndexError):
            return None
        return values


def forced_calls(
    graph: Interpreter,
    calls: Sequence[Call],
    observed: Sequence[Observed],
    seen_state: Sequence[Observed] = (),
) -> list[ForcedCall]:
    """A buffer is what the runtime was seen to have, or else what the call before wrote to it."""
    forced: list[ForcedCall] = []
    for index, (call, values) in enumerate(zip(calls, observed, strict=True)):
        if forced:
            before, seen = forced[-1], seen_state[index] if seen_state else {}
            state: Observed = LazyTensors(
                {
                    buffer: partial(seen.__getitem__, buffer)
                    if buffer in seen
                    else _reader(before, update, buffer)
                    for buffer, update in graph.mutable.values()
                }
            )
        else:
            state = graph.initial_state()
        forced.append(ForcedCall(graph, call, values, state))
    return forced


def _reader(before: ForcedCall, update: Node, buffer: Node) -> Any:
    if update in before.observed:
        return partial(before.value, update)
    value = before.value(update)  # Now, or each call would reach back through all before it.
    value = before.state[buffer] if value is None else value
    return lambda: value


def _laid_out_like(tensor: Tensor, node: Node) -> Tensor:
    """Later views may rely on the strides that the graph was traced with."""
    strides = [_upstream.example_of(stride) for stride in node.meta["val"].stride()]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    fits = len(order) != tensor.dim() or has_layout(tensor, order)
    return tensor if fits else in_layout(tensor, order)
