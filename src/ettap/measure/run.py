"""One run of a tapped program, held against the graph that it was lowered from."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.backends import Interior
from ettap.eager.forced import ForcedCall, forced_calls
from ettap.eager.interpreter import Interpreter, evaluate
from ettap.eager.metrics import is_finite
from ettap.etrecord.manifest import Record
from ettap.measure.arithmetic import rounding_of
from ettap.measure.calls import hanging_on_the_start, measure_call
from ettap.measure.cancellation import find_cancellation
from ettap.measure.evidence import CallEvidence, Comparison, Measurement, Run, refuted
from ettap.measure.influence import Influence
from ettap.measure.layers import InstructionMap
from ettap.measure.outputs import ExpectedOutputs, Results
from ettap.measure.stretches import Drift, StretchMeter
from ettap.model.criteria import Tolerance
from ettap.noise import constants
from ettap.noise.rounding import Rounding
from ettap.passes.graph.fusion import is_no_op, same_dequantizations
from ettap.passes.graph.nodes import first_input, is_call, is_dequantize, is_dynamic_quantization
from ettap.passes.graph.stretches import Stretch
from ettap.targets.integer_interface import as_float
from ettap.targets.tensor_file import LazyTensors
from ettap.targets.trace import Trace, TracedCall


@dataclass(frozen=True)
class MeasuredRun:
    """A run's evidence, and the tensors behind it for whoever looks closer."""

    run: Run
    meters: Sequence[StretchMeter]
    """One for each call."""
    expected: ExpectedOutputs
    outputs: Results
    unlike_on_arm: Set[Node] = frozenset()
    """The nodes that an Arm processor would compute otherwise, unless the user chose the device."""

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
    def is_compressed(self) -> bool:
        """Whether a backend's converter was asked to quantize float weights."""
        return self.meters[0].rounding.compresses_weights

    @property
    def is_random(self) -> bool:
        return any(item.is_random for item in self.measurements)

    def stretch(self, item: Measurement) -> Stretch:
        nodes = self.graph.program.graph.nodes
        return self.meters[0].stretch(next(n for n in nodes if n.name == item.suspect.node))

    def with_each(self, change: Callable[[Measurement], Measurement]) -> "MeasuredRun":
        """With `change(measurement)` in place of each measurement."""
        calls = (
            replace(c, measurements=tuple(map(change, c.measurements))) for c in self.run.calls
        )
        return replace(self, run=replace(self.run, calls=tuple(calls)))


def measure(
    record: Record, trace: Trace, tolerance: Tolerance | None = None, precision: str | None = None
) -> MeasuredRun:
    manifest, traced = record.manifest, trace.calls
    graph = Interpreter(record.reference, zeroed=manifest.uninitialized)
    authors = InstructionMap.of(graph, manifest)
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
    # A buffer must still hold what a call wrote when the next one reads it.
    states = [*(call.state for call in traced[1:]), traced[-1].written]
    measured = measure_calls(
        authors,
        rounding,
        calls,
        [_own_outputs(graph, call) for call in traced],
        [_with_inputs(graph, *each) for each in zip(states, traced, strict=True)],
        aliases={twin: name for twin, name in twins.items() if is_dequantize(twin)},
        unverified={graph.inputs[position] for position in trace.unverified},
        tolerance=tolerance,
        interiors=[call.interiors for call in traced],
        skipped_taps=set(manifest.skipped or ()),
    )
    run = replace(
        measured.run,
        has_delegates=authors.has_delegates,
        unknown_precision=unknown,
        has_unverified_input=bool(trace.unverified),
    )
    gentle = () if trace.device else trace.half_precision.keeps_subnormals
    unlike = {n for n in graph.operators if authors.runtime_of(n) in gentle and rounding.is_fp16(n)}
    return replace(measured, run=run, unlike_on_arm=unlike)


def _own_outputs(graph: Interpreter, call: TracedCall) -> list[Any] | None:
    if call.outputs is None:
        return None
    return list(map(as_float, graph.own([call.outputs])[0], graph.outputs))


def _with_inputs(
    graph: Interpreter, state: Mapping[str, Tensor], call: TracedCall
) -> Mapping[str, Tensor]:
    """The runtime returns the inputs that it has written to, ahead of the outputs."""
    ahead = list(call.outputs or ())[: -len(graph.outputs) or None]
    if not ahead or len(ahead) != len(graph.written_inputs):
        return state
    return ChainMap(dict(zip(graph.written_inputs, ahead, strict=True)), state)  # type: ignore[arg-type]


def measure_calls(
    authors: InstructionMap,
    rounding: Rounding,
    calls: Sequence[ForcedCall],
    outputs: Sequence[Sequence[Any] | None],
    written: Sequence[Mapping[str, Tensor]],
    *,
    unverified: Set[Node] = frozenset(),
    interiors: Sequence[Mapping[str, Interior]] = (),
    **settings: Any,
) -> MeasuredRun:
    """`settings` are those of each call's `StretchMeter`."""
    graph = authors.graph
    drifts, values = _drifts(graph, calls, [{}, *written])
    meters = [
        StretchMeter(
            authors, rounding, call, i, drifts[i], interiors[i] if interiors else {}, **settings
        )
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
    expected = ExpectedOutputs(graph, [call.inputs for call in calls], rounding, values)
    actual = [
        list(map(call.value, graph.outputs)) if given is None else given
        for call, given in zip(calls, outputs, strict=True)
    ]
    return _with_the_outputs(tuple(found), meters, expected, actual)


def _with_the_outputs(
    calls: tuple[CallEvidence, ...],
    meters: list[StretchMeter],
    expected: ExpectedOutputs,
    actual: Results,
) -> MeasuredRun:
    spoiled = [out for call in expected.values for out in call if not is_finite(out)]
    is_quantized = expected.is_quantized
    run = Run(
        calls,
        Comparison("run", float("nan")),
        expected.format.harmless_db,
        constants.QUANTIZED_LOSSY_DB if is_quantized else constants.LOSSY_DB,
        has_state=bool(expected.graph.writes),
        is_rewrite=meters[0].authors.late_reads is None,
        is_quantized=is_quantized,
        eager_outputs_hold=("NaN" if any(x.isnan().any() for x in spoiled) else "Inf")
        if spoiled
        else None,
    )
    measured = MeasuredRun(run, meters, expected, actual)
    if measured.is_random:
        return measured
    found, bad_taps = measured.measurements, refuted(measured.measurements)
    wrong = [m for m in found if m.excess > 1 and not m.skips and m.name not in bad_taps]
    has_fault = any(not (item.overflows or item.unset_buffer) for item in wrong)
    outputs = expected.compare_measured(actual, has_fault=has_fault)
    near_db = constants.USELESS_DB if is_quantized else expected.format.near_db
    near_db = -math.inf if measured.is_compressed else near_db  # That is a loss to quantization.
    if (distance := expected.distance(actual)) < near_db and is_quantized:
        distance = max(distance, _with_finer_scales(expected, meters[0].rounding).distance(actual))
    run = replace(run, outputs=outputs, near_db=near_db, distance=distance)
    measured = _with_harms(replace(measured, run=run), bad_taps)

    # What is left to explain is a small error that has grown.
    found, influence = measured.measurements, measured.influence
    faults = (m for m in found if m.harm is not None and m.harm < run.lossy_db)
    sources = (m for m in faults if not m.fed_garbage)
    if any(m.excess > 1 or m.is_lossy or m.overflows or m.scale_by for m in sources):
        return measured
    is_ruined = run.distance < near_db and not (is_quantized or has_fault)
    if is_ruined and (item := find_cancellation(influence, found, actual)):
        return _with_the_cancellation(measured, item)
    if outputs.problems:
        outputs = replace(outputs, suspects=influence.blown_up(found, outputs.sqnr))
    return replace(measured, run=replace(measured.run, outputs=outputs))


def _with_finer_scales(expected: ExpectedOutputs, rounding: Rounding) -> ExpectedOutputs:
    """A backend that gives each row its own dynamic scale may do far better than the graph."""

    def visit(call: int, node: Node, values: Mapping[Node, Any]) -> Any:
        return (rounding.evaluate if is_dynamic_quantization(node) else evaluate)(node, values)

    graph, calls = expected.graph, expected.calls
    unrounded = {first_input(node) for node in graph.operators if is_dynamic_quantization(node)}
    results = list(map(graph.outputs_in, graph.run(calls, visit, keep=unrounded)))
    return ExpectedOutputs(graph, calls, values=results)


def _with_harms(measured: MeasuredRun, bad_taps: Set[str]) -> MeasuredRun:
    """Each large error says what it does to the outputs.

    The verdict on an overflow, a loss or a NaN hangs on that. Other errors are wrong anyway, and
    are tried only as far as it takes to show that.
    """
    influence, harmless = measured.influence, measured.run.harmless_db
    layers = [m for m in measured.measurements if m.row and not m.skips and m.name not in bad_taps]
    witnessed = {name for item in measured.measurements for name in item.follows}

    def nodes(chosen: Callable[[Measurement], bool]) -> list[Node]:
        names = {item.name for item in layers if chosen(item)}
        return [node for node in measured.graph.operators if node.name in names]

    def is_large(item: Measurement) -> bool:
        if item.scale_by > 0 and measured.run.outputs.sqnr < measured.run.lossy_db:
            return True
        return item.is_doubtful or (item.is_lossy and (item.is_float or item.rounds_scales))

    unset = nodes(lambda m: m.unset_buffer is not None)
    layers = [item for item in layers if item.unset_buffer is None]
    wrong = nodes(lambda m: m.excess > 1 and not (m.overflows or m.fed_garbage))
    overflowing = nodes(lambda m: m.is_doubtful and m.overflows and not m.fed_garbage)
    others = nodes(lambda m: is_large(m) and m.excess <= 1 and not m.overflows)
    others += [node for node in wrong if measured.run.is_rewrite and node not in others]
    harms = influence.harms(overflowing, harmless, is_gross=True)
    harms |= influence.harms(others, harmless)
    unseen = [n for n in (*wrong, *others) if n.name not in witnessed]
    unseen = [n for n in unseen if n in wrong or harms.get(n.name, harmless) < harmless]
    tried = list(dict.fromkeys([*unseen, *wrong]))[: constants.MOST_EFFECTS_TRIED]
    effects = {node.name: influence.effect(node, measured.outputs) for node in tried}
    first = measured.meters[0]
    starts = {node: hanging_on_the_start(first, first.stretch(node)) for node in unset}
    harms |= replace(influence, unset=starts).harms(unset, harmless)

    def with_harm(item: Measurement) -> Measurement:
        if item.skips or not is_large(item):
            return item
        if item.row is None:  # It is an output itself.
            return replace(item, harm=item.suspect.local_sqnr)
        harm, is_shown = effects.get(item.name, (harms.get(item.name), False))
        return replace(item, harm=harm, shows_in_outputs=is_shown)

    return measured.with_each(with_harm)


def _with_the_cancellation(measured: MeasuredRun, item: Measurement) -> MeasuredRun:
    """What it hands on is garbage, so a layer that makes something else of that is its victim."""
    harm = measured.run.outputs.sqnr

    def marked(each: Measurement) -> Measurement:
        if each is item:
            return replace(each, cancels=True, harm=harm)
        return replace(each, fed_garbage=True) if each.is_disputed else each

    return measured.with_each(marked)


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
        for buffer in (graph.mutable[name][0] for name in seen[call] if name in graph.mutable):
            found[call][buffer] = Drift.of(
                reference=values[buffer], actual=calls[call].state[buffer]
            )
        expected.append(graph.outputs_in(values))
    return found, expected


def _same_value(node: Node, authors: InstructionMap) -> list[Node]:
    """The nodes that were left untapped because `node` shows their value to other readers."""
    same = same_dequantizations(node) if is_dequantize(node) else []
    if is_no_op(node) and len(first_input(node).users) > 1:
        same = [first_input(node)]
    own = authors.instructions.get(node)
    return [other for other in same if own and authors.instructions.get(other) is own]


def _by_node(values: Mapping[str, Tensor], names: Mapping[Node, str]) -> LazyTensors[Node]:
    def read(node: Node) -> Tensor:
        """A backend may make one value of two that differ in their type, or in being a scalar."""
        value: Tensor = as_float(values[names[node]], node)
        like = node.meta["val"]
        if names[node] == node.name or not is_call(node):
            return value
        return (value.reshape([1] * like.dim()) if value.numel() == 1 else value).to(like.dtype)

    return LazyTensors({node: partial(read, node) for node in names})
