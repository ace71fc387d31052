"""One run of a tapped program, held against the graph that it was lowered from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.backends import backend_for
from ettap.devtools.diagnose.influence import most_harmful
from ettap.devtools.diagnose.measure import FP16_MAX, Gauge, Measurement, trace
from ettap.devtools.diagnose.metrics import Tolerance, is_finite
from ettap.devtools.diagnose.outputs import OutputJudge, Results, worst_sqnr
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.diagnose.rounding import LAYER_UNITS, Rounding
from ettap.devtools.record.inputs import Call
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.report.findings import Cause, Culprit, Kind, Row
from ettap.passes.fusion import is_no_op, same_dequantizations
from ettap.passes.nodes import (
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
from ettap.passes.stretches import is_move, is_product

_NEAR_OVERFLOW = 4.0
# An error counts as blown up if it grows tenfold, and alone makes half of the outputs' error.
_BLOWN_UP_DB, _HALF_DB = 20.0, 6.0


class Examination:
    """The measurements of one run, and what follows from them alone.

    Attributes:
        results: The program's outputs in each call.
        problem: Why those are wrong for the graph, or None.
    """

    def __init__(
        self,
        manifest: Manifest,
        reference: ExportedProgram,
        calls: Sequence[Call],
        taps: Sequence[Mapping[str, Tensor]],
        results: Results | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        self.manifest = manifest
        self.calls = calls
        self.replay = Replay(reference, zeroed=manifest.uninitialized)
        nodes = {node.name: node for node in self.replay.operators}
        self.instruction_of = {
            nodes[name]: instruction
            for instruction in manifest.instructions
            for name in instruction.nodes
            if name in nodes
        }
        arithmetic = {node: item.arithmetic for node, item in self.instruction_of.items()}
        rounding = Rounding(arithmetic, self.replay.constants, LAYER_UNITS)
        # Portable views and arithmetic on sizes run no kernel that could be at fault.
        ignored = self.replay.constants | {
            node
            for node in nodes.values()
            if node not in self.instruction_of
            and (is_move(node) or not (is_tensor(node) or has_several_outputs(node)))
        }

        self.observed = [{nodes[name]: value for name, value in call.items()} for call in taps]
        twins = {
            twin: node
            for node in self.observed[0]
            for twin in self._same_value(node)
            if twin not in self.observed[0]
        }
        for call in self.observed:
            call.update({twin: call[node] for twin, node in twins.items()})
        self.traces = trace(self.replay, calls, self.observed)
        gauge = Gauge(self.replay, rounding, ignored, tolerance)
        self.measurements = [
            item
            for item in gauge.measure(self.traces, self.observed)
            if not (item.stretch.end in twins and is_dequantize(item.stretch.end))
        ]
        self.is_random = any(item.status == "random" for item in self.measurements)

        expected = [self.replay.outputs_in(run.eager) for run in self.traces]
        self.judge = OutputJudge(self.replay, rounding, calls, expected)
        self.results = self.own(results or [self.replay.outputs_in(r.forced) for r in self.traces])
        self.problem = None if self.is_random else self.judge.problem(self.results)
        if self.problem:
            self.measurements = [
                replace(m, status="wrong")
                if m.status == "suspect" and self._reaches_outputs(m)
                else m
                for m in self.measurements
            ]

    def _same_value(self, node: Node) -> list[Node]:
        """The nodes that were left untapped because `node` shows their value to other readers."""
        same = same_dequantizations(node) if is_dequantize(node) else []
        if is_no_op(node) and len(first_input(node).users) > 1:
            same = [first_input(node)]
        return [n for n in same if self.instruction_of.get(n) is self.instruction_of[node]]

    def own(self, results: Results) -> Results:
        """Without the updated inputs, which the runtime returns ahead of a method's outputs."""
        return [call[len(call) - len(self.replay.outputs) :] for call in results]

    def at_fault(self) -> list[Measurement]:
        """The stretches that are wrong by themselves, one for each operator."""
        found = [item for item in self.measurements if item.status == "wrong"]
        by_operator: dict[Node, Measurement] = {}
        for item in sorted(found, key=lambda item: item.local.sqnr):
            by_operator.setdefault(item.stretch.main, item)
        return list(by_operator.values())

    def _reaches_outputs(self, item: Measurement) -> bool:
        """Whether this value's disagreement over NaN or Inf is enough to spoil the outputs."""
        end = item.stretch.end
        forced = trace(
            self.replay,
            self.calls,
            [{end: self._only_the_undefined(end, i)} for i in range(len(self.calls))],
        )
        return (
            self.judge.problem([self.replay.outputs_in(run.forced) for run in forced]) is not None
        )

    def _only_the_undefined(self, node: Node, call: int) -> Tensor:
        """The eager value, but the runtime's wherever the stretch itself went astray."""
        run = self.traces[call]
        astray = ~torch.isclose(run.forced[node], run.local[node], rtol=1e-2, equal_nan=True)
        return run.forced[node].where(astray, run.eager[node])  # type: ignore[no-any-return]

    def culprit(self, item: Measurement, problem: str | None = None) -> Culprit:
        kind, who = self._author(item.stretch.end)
        if problem is None:
            problem = f"is computed wrongly by {who}"
            if item.makes == "Inf" and item.float_type == torch.float16:
                problem += ": an fp16 overflow makes Inf from finite inputs"
            elif item.exceeds_half:  # Some hardware saturates, and makes no Inf.
                problem += ": an fp16 overflow, since its values are larger than 65504"
            elif item.makes:
                problem += f": it makes {item.makes} from finite inputs"
        return item.culprit(kind, problem)

    def blown_up(self) -> Culprit | None:
        """For wrong outputs with no wrong stretch: the small error that grows into them."""
        items = {item.stretch.end: item for item in self.measurements if item.status == "ok"}
        sqnr = worst_sqnr(reference=self.judge.expected, actual=self.results)
        harmful = most_harmful(self.replay, self.calls, self.traces, list(items))
        first_bad = next((m for m in self.measurements if m.makes and m.eager_is_finite), None)
        if harmful and harmful[1] <= sqnr + _HALF_DB:
            item = items[harmful[0]]
            if item.local.sqnr - sqnr >= _BLOWN_UP_DB:
                amplifier = (first_bad or self._largest_jump(after=item)).stretch.main
                return self.culprit(
                    item,
                    f"has a small error from {self._author(item.stretch.end)[1]}, which "
                    f"{module_of(amplifier) or amplifier.name} blows up"
                    + (f" into {first_bad.makes}" if first_bad else ""),
                )
        if first_bad:
            overflow = first_bad.makes == "Inf" and first_bad.float_type == torch.float16
            made = "an fp16 overflow" if overflow else first_bad.makes
            return self.culprit(first_bad, f"turns the small errors before it into {made}")
        return None

    def _largest_jump(self, after: Measurement) -> Measurement:
        sqnr = {item.stretch.end: item.accumulated.sqnr for item in self.measurements}

        def jump(item: Measurement) -> float:
            before = min(
                (sqnr.get(node, math.inf) for node in item.stretch.inputs), default=math.inf
            )
            return before - item.accumulated.sqnr if math.isfinite(before) else -math.inf

        later = self.measurements[self.measurements.index(after) + 1 :]
        return max(later, key=jump, default=after)

    def _author(self, node: Node) -> tuple[Kind, str]:
        instruction = self.instruction_of[node]
        if is_control_flow(producer(node)):
            return "kernel", f"something inside its {instruction.name}, where there are no taps"
        if instruction.kind == "kernel":
            return "kernel", f"the portable kernel {instruction.name}"
        return "backend", backend_for(instruction.name).title

    def rows(self) -> list[Row]:
        return [self._row(item) for item in self.measurements]

    def _row(self, item: Measurement) -> Row:
        stretch, instruction = item.stretch, self.instruction_of[item.stretch.end]
        # A mask is filled with the lowest finite value on purpose.
        is_near = FP16_MAX / _NEAR_OVERFLOW < item.peak < FP16_MAX * 0.999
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
            headroom=FP16_MAX / item.peak if is_near else None,
        )

    def buffer_causes(self) -> Iterator[Cause]:
        """Mutable buffers that start as zeros in the runtime, where that changes the outputs."""
        program = self.replay.program
        stored = {**program.state_dict, **program.constants}
        names = [name for name in self.manifest.uninitialized if stored[name].any()]
        if names and self.judge.problem(
            Replay(program).results(self.calls), even_if_quantized=True
        ):
            yield Cause(
                "uninitialized_buffer",
                f"The initial value of the mutable buffer {', '.join(map(repr, names))} is not in "
                "the program, so the runtime starts without it. Add InitializedMutableBufferPass "
                "to the passes of ExecutorchBackendConfig, or set the buffer in the model.",
                breaks_outputs=True,
            )

    def doubts(self) -> Iterator[str]:
        """What could not be judged."""
        outputs = [output for call in self.judge.expected for output in call]
        origin = next((m for m in self.measurements if m.makes and not m.eager_is_finite), None)
        overflow = origin is not None and _is_overflow(origin)
        if any(not is_finite(out) and (overflow or out.isnan().any()) for out in outputs):
            what = "overflows fp16" if overflow else "makes NaN"
            place = f", first in {_place(origin)}" if origin else ""
            yield (
                f"PyTorch itself {what} on these inputs{place}, and that reaches the outputs. "
                "That is no fault of lowering; mend the model or the inputs, and run again."
            )
        if self.judge.is_quantized and not self.problem:
            for item in self.measurements:
                if item.status == "suspect":
                    yield f"{_place(item)} treats NaN or Inf otherwise than PyTorch does."
                    break

    def notes(self) -> Iterator[str]:
        if all(instruction.kind != "delegate" for instruction in self.manifest.instructions):
            yield (
                "Nothing was delegated, so only portable kernels were checked. Make sure that the "
                "partitioner supports this model's operators and dtypes."
            )
        for item in self.measurements:
            if item.status == "unreliable":
                yield (
                    f"The tap on {_place(item)} shows another value than the next layers used; "
                    "it was checked through them."
                )
        rows = [row for row in self.rows() if row.headroom is not None]
        if rows:
            row = min(rows, key=lambda row: row.headroom or 0.0)
            yield (
                f"{row.module or row.name} is near an fp16 overflow: its headroom is a factor of "
                f"{row.headroom:.2f}. Larger inputs would make Inf."
            )


def _is_overflow(item: Measurement) -> bool:
    """A mask's -inf is put there; an overflow comes out of arithmetic."""
    arithmetic = {"add", "sub", "mul", "exp", "pow", "sum", "mean", "avg_pool2d"}
    is_computed = is_product(item.stretch.main) or op_name(item.stretch.main) in arithmetic
    return item.makes == "Inf" and item.float_type == torch.float16 and is_computed


def _place(item: Measurement) -> str:
    return module_of(item.stretch.main) or item.stretch.main.name
