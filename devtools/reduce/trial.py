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
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.backends import Arithmetic, backend_for
from ettap.devtools.build.criteria import Criteria
from ettap.devtools.build.lowering import Lowering
from ettap.devtools.eager.interpreter import Interpreter, functional
from ettap.devtools.measure.arithmetic import on_target
from ettap.devtools.measure.outputs import Expected, Results, all_problems
from ettap.devtools.noise.constants import FP32_DB
from ettap.devtools.noise.rounding import Rounding
from ettap.devtools.record.inputs import Call
from ettap.devtools.record.pte import Program
from ettap.devtools.reduce.child import Outcome, in_child
from ettap.devtools.report.words import decibels
from ettap.devtools.run.session import Session
from ettap.devtools.run.target import Target
from ettap.errors import EttapError, first_line
from ettap.partitioner_wrappers.restricting import Restricting
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.passes.graph.nodes import all_operators
from ettap.passes.graph.units import Unit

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
    precision: str | None = None
    is_whole_model: bool = True

    @cached_property
    def edge(self) -> ExportedProgram:
        return self.lowering.before_partitioning(self.method, self.exported)

    @property
    def is_simulated(self) -> bool:
        return self.lowering.is_simulated_on(self.target)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        spec = getattr(unwrapped(self.lowering.partitioners[0]), "delegation_spec", None)
        backend = backend_for(spec.backend_id) if spec else self.lowering.backend
        own = backend.arithmetic(spec.compile_specs if spec else [])
        simulated = backend.backend_id in self.target.simulated
        return on_target(
            own, on_host=not self.target.runner, precision=self.precision, simulated=simulated
        )

    @cached_property
    def expected(self) -> Expected:
        graph = Interpreter(functional(self.exported))
        rounding = Rounding(dict.fromkeys(graph.operators, self.arithmetic), graph.constants)
        return Expected(graph, self.calls, rounding, is_whole_model=self.is_whole_model)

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

    def run(self, program: Program, folder: Path) -> Results:
        """In this very process, so only for a child."""
        target = replace(self.target, trial_folder=folder)
        with Session(program, self.method, target, graph=self.exported) as session:
            count = len(self.expected.values[0])
            return [call[len(call) - count :] for call in session.call(self.calls)]

    def judged(self, actual: Results) -> Outcome:
        """A trial that passes has a message if that proves little."""
        found = all_problems(self.expected, self.criteria, actual)
        if found.problems:
            return Outcome("wrong", f"The outputs {found.problems[0]}.")
        if found.is_close and (self.arithmetic.is_known or found.sqnr >= FP32_DB):
            return Outcome("passed")
        cure = "ettap diagnose can tell" if self.arithmetic.is_known else "give precision="
        said = f"The outputs are at {decibels(found.sqnr)}, by rounding or by a fault"
        # A part was cut out around a culprit, so what rounding allows there is that culprit's loss.
        is_wrong = not (self.is_whole_model or found.is_close)
        return Outcome("wrong" if is_wrong else "passed", f"{said}; {cure}.")

    @cached_property
    def _packed(self) -> tuple[bytes, bytes, bytes]:
        try:
            torch.export.save(self.exported, file := io.BytesIO())
            sent = replace(self, lowering=self.lowering.as_arguments())
            rest = [getattr(sent, field.name) for field in fields(self)[1:]]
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
