"""One run of a tapped program, held against the graph that it was lowered from."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.backends import Interior
from ettap.devtools.build.criteria import Tolerance
from ettap.devtools.eager.forced import ForcedCall, forced_calls
from ettap.devtools.eager.interpreter import Interpreter, evaluate
from ettap.devtools.eager.metrics import is_finite
from ettap.devtools.measure.arithmetic import rounding_of
from ettap.devtools.measure.calls import measure_call
from ettap.devtools.measure.evidence import CallEvidence, Comparison, Measurement, Run
from ettap.devtools.measure.influence import Influence
from ettap.devtools.measure.layers import Authors
from ettap.devtools.measure.outputs import Expected, Results
from ettap.devtools.measure.stretches import Drift, Meter
from ettap.devtools.noise.constants import MOST_FLOAT_LOSS
from ettap.devtools.noise.rounding import Rounding
from ettap.devtools.record.manifest import Record
from ettap.devtools.run.stored import LazyTensors
from ettap.devtools.run.trace import Trace
from ettap.passes.graph.fusion import is_no_op, same_dequantizations
from ettap.passes.graph.nodes import first_input, is_call, is_dequantize
from ettap.passes.graph.stretches import Stretch


@dataclass(frozen=True)
class Measured:
    """A run's evidence, and the tensors behind it for whoever looks closer."""

    run: Run
    meters: Sequence[Meter]
    """One for each call."""
    expected: Expected
    outputs: Results

    @property
    def graph(self) -> Interpreter:
        return self.expected.graph

    @property
    def influence(self) -> Influence:
        return Influence(self.graph, [meter.call for meter in self.meters], self.expected.values)

    @property
    def measurements(self) -> list[Measurement]:
        return [item for call in self.run.calls for item in call.measurements]

    @property
    def is_random(self) -> bool:
        return any(item.is_random for item in self.measurements)

    def stretch(self, item: Measurement) -> Stretch:
        nodes = self.graph.program.graph.nodes
        return self.meters[0].stretch(next(n for n in nodes if n.name == item.suspect.node))

    def with_each(self, change: Callable[[Measurement], Measurement]) -> "Measured":
        """With `change(measurement)` in place of each measurement."""
        calls = (
            replace(c, measurements=tuple(map(change, c.measurements))) for c in self.run.calls
        )
        return replace(self, run=replace(self.run, calls=tuple(calls)))


def measure(
    record: Record, trace: Trace, tolerance: Tolerance | None = None, precision: str | None = None
) -> Measured:
    manifest, traced = record.manifest, trace.calls
    graph = Interpreter(record.reference, zeroed=manifest.uninitialized)
    authors = Authors.of(graph, manifest)
    names = {node: node.name for node in graph.operators if node.name in traced[0].taps}
    merged = {n: manifest.twins[n.name] for n in graph.operators if n.name in manifest.twins}
    names |= {node: name for node, name in merged.items() if name in traced[0].taps}
    twins = {t: names[n] for n in names for t in _same_value(n, authors) if t not in names}
    buffers = {node: name for name, (node, _) in graph.mutable.items() if name in traced[0].state}
    calls = forced_calls(
        graph,
        [call.inputs for call in traced],
        [_by_node(call.taps, names | twins) for call in traced],
        [_by_node(call.state, buffers) for call in traced],
    )
    rounding, unknown = rounding_of(authors, calls, trace, precision)
    measured = measure_calls(
        authors,
        rounding,
        calls,
        [None if call.outputs is None else graph.own([call.outputs])[0] for call in traced],
        # A buffer must still hold what a call wrote when the next one reads it.
        [*(call.state for call in traced[1:]), traced[-1].written],
        aliases={twin: name for twin, name in twins.items() if is_dequantize(twin)},
        unverified={graph.inputs[position] for position in trace.unverified},
        tolerance=tolerance,
        interiors=[call.interiors for call in traced],
        skipped_taps=set(manifest.skipped or ()),
    )
    run = replace(measured.run, has_delegates=authors.has_delegates, unknown_precision=unknown)
    return replace(measured, run=run)


def measure_calls(
    authors: Authors,
    rounding: Rounding,
    calls: Sequence[ForcedCall],
    outputs: Sequence[Sequence[Any] | None],
    written: Sequence[Mapping[str, Tensor]],
    *,
    unverified: Set[Node] = frozenset(),
    interiors: Sequence[Mapping[str, Interior]] = (),
    **settings: Any,
) -> Measured:
    """`settings` are those of each call's `Meter`."""
    graph = authors.graph
    drifts, values = _drifts(graph, calls, [{}, *written])
    meters = [
        Meter(authors, rounding, call, i, drifts[i], interiors[i] if interiors else {}, **settings)
        for i, call in enumerate(calls)
    ]
    taps = [
        node
        for node in graph.operators
        if node in calls[0].observed and node not in meters[0].aliases
    ]
    found = [
        measure_call(meter, taps, returned, seen, unverified)
        for meter, returned, seen in zip(meters, outputs, written, strict=True)
    ]
    expected = Expected(graph, [call.inputs for call in calls], rounding, values)
    actual = [
        list(map(call.value, graph.outputs)) if given is None else given
        for call, given in zip(calls, outputs, strict=True)
    ]
    return _with_the_outputs(tuple(found), meters, expected, actual)


def _with_the_outputs(
    calls: tuple[CallEvidence, ...], meters: list[Meter], expected: Expected, actual: Results
) -> Measured:
    spoiled = [out for call in expected.values for out in call if not is_finite(out)]
    run = Run(
        calls,
        Comparison("run", float("nan")),
        expected.format.harmless_db,
        has_state=bool(expected.graph.mutable),
        is_quantized=expected.is_quantized,
        eager_outputs_hold=("NaN" if any(x.isnan().any() for x in spoiled) else "Inf")
        if spoiled
        else None,
    )
    measured = Measured(run, meters, expected, actual)
    if measured.is_random:
        return measured
    found, influence = measured.measurements, measured.influence
    has_fault = any(item.excess > 1 for item in found)
    outputs = expected.compare_measured(actual, has_fault=has_fault)
    if outputs.problems and not any(item.excess > 1 and not item.fed_garbage for item in found):
        outputs = replace(outputs, suspects=influence.blown_up(found, outputs.sqnr))

    def matters(item: Measurement) -> bool:
        return item.is_disputed or (
            item.is_float and item.excess <= 1 and item.loss > MOST_FLOAT_LOSS
        )

    names = {item.name for item in found if matters(item)}
    harms = influence.harms(
        [n for n in expected.graph.operators if n.name in names], run.harmless_db
    )

    def with_harm(item: Measurement) -> Measurement:
        harm = harms.get(item.name) if item.row else item.suspect.local_sqnr
        return replace(item, harm=harm) if matters(item) else item

    return replace(measured, run=replace(run, outputs=outputs)).with_each(with_harm)


def _drifts(
    graph: Interpreter, calls: Sequence[ForcedCall], seen: Sequence[Mapping[str, Tensor]]
) -> tuple[list[dict[Node, Drift]], Results]:
    """From a run in PyTorch alone: the drift of each call's observed values, and its outputs."""
    found: list[dict[Node, Drift]] = [{} for _ in calls]

    def visit(call: int, node: Node, values: Mapping[Node, Any]) -> Any:
        result = evaluate(node, values)
        if node in calls[call].observed:
            found[call][node] = Drift.of(reference=result, actual=calls[call].observed[node])
        return result

    expected = []
    for call, values in enumerate(graph.run([call.inputs for call in calls], visit)):
        for buffer in (graph.mutable[name][0] for name in seen[call]):
            found[call][buffer] = Drift.of(
                reference=values[buffer], actual=calls[call].state[buffer]
            )
        expected.append(graph.outputs_in(values))
    return found, expected


def _same_value(node: Node, authors: Authors) -> list[Node]:
    """The nodes that were left untapped because `node` shows their value to other readers."""
    same = same_dequantizations(node) if is_dequantize(node) else []
    if is_no_op(node) and len(first_input(node).users) > 1:
        same = [first_input(node)]
    own = authors.instructions.get(node)
    return [other for other in same if own and authors.instructions.get(other) is own]


def _by_node(values: Mapping[str, Tensor], names: Mapping[Node, str]) -> LazyTensors[Node]:
    def read(node: Node) -> Tensor:
        """A backend may make one value of two that differ in their type, or in being a scalar."""
        value, like = values[names[node]], node.meta["val"]
        if names[node] == node.name or not is_call(node):
            return value
        return (value.reshape([1] * like.dim()) if value.numel() == 1 else value).to(like.dtype)

    return LazyTensors({node: partial(read, node) for node in names})
