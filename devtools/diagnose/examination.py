"""One run of a tapped program, held against the graph that it was lowered from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.backends import backend_for
from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.measure import FP16_MAX, Gauge, Measurement
from ettap.devtools.diagnose.metrics import Tolerance
from ettap.devtools.diagnose.outputs import OutputJudge, Results
from ettap.devtools.diagnose.reading import Reading
from ettap.devtools.diagnose.replay import Replay, Values, evaluate
from ettap.devtools.diagnose.rounding import LAYER_UNITS, Rounding
from ettap.devtools.diagnose.trace import drifts, trace
from ettap.devtools.record.inputs import Call
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.report.findings import Culprit, Kind, Row
from ettap.devtools.run.stored import LazyTensors
from ettap.passes.fusion import is_no_op, same_dequantizations
from ettap.passes.nodes import (
    all_operators,
    branches_of,
    first_input,
    has_several_outputs,
    is_control_flow,
    is_dequantize,
    is_tensor,
    module_of,
    op_name,
    producer,
    source_of,
)
from ettap.passes.snapshot import BRANCH_TAG
from ettap.passes.stretches import is_move, stretch_of

OR_ANOTHER = "(or another layer of its stretch) "
_NEAR_OVERFLOW = 4.0

ByName = Mapping[str, Tensor]


class Examination:
    """The measurements of one run, and what follows from them alone.

    Attributes:
        results: The program's outputs in each call.
        problem: Why those are wrong for the graph, or None.
        seen_buffers: The mutable buffers that were observed at the start of each call.
        was_split: Whether the layers of its blurred stretches passed one by one, in another build.
    """

    def __init__(
        self,
        manifest: Manifest,
        reference: ExportedProgram,
        calls: Sequence[Call],
        taps: Sequence[ByName],
        *,
        state: Sequence[ByName] = (),
        results: Results | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        self.manifest = manifest
        self.calls = calls
        self.was_split = False
        self.replay = replay = Replay(reference, zeroed=manifest.uninitialized)
        nodes = {node.name: node for node in replay.operators}
        self.instruction_of = {
            nodes[name]: instruction
            for instruction in manifest.instructions
            for name in instruction.nodes
            if name in nodes
        }
        arithmetic = {node: item.arithmetic for node, item in self.instruction_of.items()}
        self._rounding = rounding = Rounding(arithmetic, replay.constants, LAYER_UNITS)
        # Portable views and arithmetic on sizes run no kernel that could be at fault.
        ignored = replay.constants | {
            node
            for node in nodes.values()
            if node not in self.instruction_of
            and (is_move(node) or not (is_tensor(node) or has_several_outputs(node)))
        }

        names = {nodes[name]: name for name in taps[0]}
        twins = {
            t: name for n, name in names.items() for t in self._same_value(n) if t not in names
        }
        # A buffer can be held to its last update only if that is known to the bit.
        buffers = {
            buffer: name
            for name, (buffer, update) in replay.mutable.items()
            if state and name in state[0]
            if update in names or all(map(is_move, stretch_of(update, names)))
        }
        self.seen_buffers = set(buffers)
        self.traces = trace(
            replay,
            calls,
            [_by_node(call, names | twins) for call in taps],
            [_by_node(call, buffers) for call in state],
        )
        drift, expected = drifts(replay, calls, self.traces)
        found, self._details = Gauge(
            replay, rounding, ignored, self.traces, drift, tolerance
        ).measure()
        self.measurements = [
            m for m in found if not (m.stretch.end in twins and is_dequantize(m.stretch.end))
        ]
        self.is_random = any(item.status == "random" for item in self.measurements)

        self.judge = OutputJudge(replay, rounding, calls, expected)
        self.results = replay.own(
            results or [list(map(r.forced, replay.outputs)) for r in self.traces]
        )
        self.problem = None
        if not self.is_random:
            self.problem = self.judge.problem(self.results, is_expected=bool(self.at_fault()))
        if self.problem:
            self.measurements = [
                replace(m, status="wrong")
                if m.status == "suspect" and self._reaches_outputs(m.stretch.end)
                else m
                for m in self.measurements
            ]

    def _same_value(self, node: Node) -> list[Node]:
        """The nodes that were left untapped because `node` shows their value to other readers."""
        same = same_dequantizations(node) if is_dequantize(node) else []
        if is_no_op(node) and len(first_input(node).users) > 1:
            same = [first_input(node)]
        return [n for n in same if self.instruction_of.get(n) is self.instruction_of[node]]

    def at_fault(self) -> list[Measurement]:
        """The stretches that are wrong by themselves, one for each operator."""
        found = [item for item in self.measurements if item.status == "wrong"]
        by_operator: dict[Node, Measurement] = {}
        for item in sorted(found, key=lambda item: item.local.sqnr):
            by_operator.setdefault(item.stretch.main, item)
        return list(by_operator.values())

    def reading(self, stretch: Stretch, call: int) -> Reading | None:
        """None if PyTorch cannot run the stretch on the runtime's values."""
        run = self.traces[call]
        values, actual = run.run(stretch.nodes), run.observed[stretch.end]
        return None if values is None else Reading(self._rounding, stretch.nodes, values, actual)

    def _reaches_outputs(self, suspect: Node) -> bool:
        """Whether this value's disagreement over NaN or Inf is enough to spoil the outputs."""

        def visit(call: int, node: Node, values: Values) -> Any:
            result = evaluate(node, values.__getitem__)
            if node is not suspect:
                return result
            actual, local = self.traces[call].forced(node), self.traces[call].local(node)
            return result.where(torch.isclose(actual, local, rtol=1e-2, equal_nan=True), actual)

        return self.judge.problem(self.replay.results(self.calls, visit)) is not None

    def culprit(self, item: Measurement, problem: str | None = None) -> Culprit:
        kind, who = self.author(item)
        if problem is None:
            problem = f"is computed wrongly by {who}"
            if item.overflows_half:
                problem += ": an fp16 overflow makes Inf from finite inputs"
            elif item.exceeds_half:  # Some hardware saturates, and makes no Inf.
                problem += ": an fp16 overflow, since its values are larger than 65504"
            elif item.makes:
                problem += f": it makes {item.makes} from finite inputs"
            for name, (buffer, _) in self.replay.mutable.items():
                if item.call and buffer in item.stretch.inputs and buffer not in self.seen_buffers:
                    problem += f", or else the buffer {name!r} lost what the call before wrote"
        is_unsure = item.stretch.is_unclear(count_moves=False)
        return item.culprit(kind, OR_ANOTHER * is_unsure + problem)

    def author(self, item: Measurement) -> tuple[Kind, str]:
        """Who computes a stretch's main operator."""
        main, end = item.stretch.main, item.stretch.end
        if is_control_flow(producer(end)):
            kind: Kind = "backend" if _has_delegates(producer(end)) else "kernel"
            return kind, f"something inside its {op_name(producer(end))}, where there are no taps"
        instruction = self.instruction_of.get(main) or self.instruction_of[end]
        if instruction.kind == "kernel":
            return "kernel", f"the portable kernel {instruction.name}"
        return "backend", backend_for(instruction.name).title

    def row(self, item: Measurement) -> Row:
        stretch, instruction = item.stretch, self.instruction_of[item.stretch.end]
        return Row(
            name=stretch.end.name,
            module=module_of(stretch.main),
            ops=stretch.ops,
            source=source_of(stretch.main),
            computed_by=instruction.name if instruction.kind == "delegate" else "portable",
            precision=stretch.precision(item.float_type),
            shape=item.shape,
            call=item.call,
            status=item.status,
            local=item.local,
            accumulated=item.accumulated,
            noise_floor=item.noise_floor,
            headroom=headroom(item),
            detail=self._details.get(stretch.end),
        )


def headroom(item: Measurement) -> float | None:
    """Only where an overflow is near. A mask is filled with the lowest finite value on purpose."""
    is_near = FP16_MAX / _NEAR_OVERFLOW < item.peak < FP16_MAX * 0.999
    return FP16_MAX / item.peak if is_near else None


def _by_node(values: ByName, names: Mapping[Node, str]) -> LazyTensors[Node]:
    return LazyTensors({node: partial(values.__getitem__, name) for node, name in names.items()})


def _has_delegates(control_flow: Node) -> bool:
    inside = (node for branch in branches_of(control_flow) for node in all_operators(branch))
    return any(BRANCH_TAG in node.meta.get("custom", {}) for node in inside)
