"""One trial: lower a model with only some of its nodes delegated, run it, and judge the outputs."""

import io
import pickle
from collections.abc import Sequence, Set
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.backends import backend_for
from ettap.devtools.diagnose.lowering import Lowering
from ettap.devtools.diagnose.outputs import Criteria, OutputJudge, Results
from ettap.devtools.diagnose.replay import Replay, functional
from ettap.devtools.diagnose.rounding import LAYER_UNITS, Rounding
from ettap.devtools.record.inputs import Call
from ettap.devtools.reduce.child import Outcome, in_child
from ettap.devtools.run.session import Session, Target
from ettap.errors import EttapError, first_line
from ettap.partitioner_wrappers.restricting import Restricting
from ettap.partitioner_wrappers.wrapper import Wrapper, unwrapped
from ettap.passes.nodes import all_operators
from ettap.passes.units import Unit

DEFAULT_TIMEOUT = 600.0


@dataclass(eq=False)
class Trials:
    """All that trials of one model share. It can be sent to another machine."""

    exported: ExportedProgram
    method: str
    calls: list[Call]
    lowering: Lowering
    target: Target
    criteria: Criteria
    timeout: float
    as_a_stretch: bool = False

    @cached_property
    def edge(self) -> ExportedProgram:
        """The graph that the partitioners are shown."""
        idle = [_Idle(partitioner) for partitioner in self.lowering.partitioners]
        edge = replace(self.lowering, partitioners=idle).edge({self.method: self.exported})
        program: ExportedProgram = edge.exported_program(self.method)
        return program

    @cached_property
    def judge(self) -> OutputJudge:
        replay = Replay(functional(self.exported))
        spec = getattr(unwrapped(self.lowering.partitioners[0]), "delegation_spec", None)
        arithmetic = backend_for(spec.backend_id).arithmetic(spec.compile_specs) if spec else None
        each = dict.fromkeys(replay.operators, arithmetic) if arithmetic else {}
        rounding = Rounding(each, replay.constants, LAYER_UNITS)
        expected = replay.results(self.calls)
        return OutputJudge(replay, rounding, self.calls, expected, as_a_stretch=self.as_a_stretch)

    def __call__(self, delegated: Set[str] | None = None) -> Outcome:
        """With these nodes of `edge`, or with all that the partitioners take."""
        return in_child(
            lambda folder: self.judged(self.run(self.program(delegated), folder)), self.timeout
        )

    def program(self, delegated: Set[str] | None = None) -> ExecutorchProgramManager:
        if delegated is None:
            return self.lowering.program({self.method: self.exported})
        if not delegated <= {node.name for node in all_operators(self.edge.graph_module)}:
            raise EttapError(
                "A worker lowers the model otherwise. Install the same versions on it."
            )
        only = [_Only(partitioner, delegated) for partitioner in self.lowering.partitioners]
        return replace(self.lowering, partitioners=only).from_edge({self.method: self.edge})

    def run(self, program: ExecutorchProgramManager, folder: Path) -> Results:
        """In this very process, so only for a child."""
        target = replace(self.target, trial_folder=folder)
        with Session(program, self.method, target, graph=self.exported) as session:
            count = len(self.judge.expected[0])
            return [call[len(call) - count :] for call in session.call(self.calls)]

    def judged(self, actual: Results) -> Outcome:
        expected, structure = self.judge.expected, self.exported.call_spec.out_spec
        score = self.criteria.score(structure, reference=expected, actual=actual)
        problem = self.judge.problem(actual, even_if_quantized=True) or next(
            self.criteria.problems(score, reference=expected, actual=actual), None
        )
        return Outcome("wrong", f"The outputs {problem}.") if problem else Outcome("passed")

    @cached_property
    def _packed(self) -> tuple[bytes, bytes, bytes]:
        try:
            torch.export.save(self.exported, file := io.BytesIO())
            rest = [getattr(self, field.name) for field in fields(self)[1:]]
            return (
                cloudpickle.dumps(self.lowering.backend),
                file.getvalue(),
                cloudpickle.dumps(rest),
            )
        except Exception as error:
            raise EttapError(
                f"The model or its partitioner cannot be sent to a worker ({first_line(error)}). "
                "Leave out executor=, so that trials run in local processes."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._packed


def _unpack(backend: bytes, program: bytes, rest: bytes) -> Trials:
    import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401  Registers the quantized operators.

    pickle.loads(backend).set_up()  # Before its partitioner imports an SDK.
    return Trials(torch.export.load(io.BytesIO(program)), *pickle.loads(rest))


class _Only(Restricting):
    def __init__(self, inner: Partitioner, names: Set[str]) -> None:
        super().__init__(inner)
        self._names = names

    def kept_off(self, operators: Sequence[Node], units: Sequence[Unit]) -> Sequence[Unit]:
        return [unit for unit in units if self._names.isdisjoint(node.name for node in unit)]


class _Idle(Wrapper):
    """Has a graph prepared for `inner`, and delegates none of it."""

    has_partitioned = False

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        ops, is_supported = self.inner.ops_to_not_decompose(ep)
        return ops, (lambda node: False) if self.has_partitioned else is_supported

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self.has_partitioned = True
        return PartitionResult(exported_program, {})
