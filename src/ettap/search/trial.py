"""One trial: lower a model with only some of its nodes delegated, run it, and judge the outputs."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap._logs import logs_hidden
from ettap.backends import Arithmetic, backend_for
from ettap.eager.interpreter import Interpreter, functional
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call
from ettap.etrecord.pte import Program
from ettap.lowering.lowering import Lowering
from ettap.measure.arithmetic import on_target
from ettap.measure.outputs import ExpectedOutputs, Results, all_problems
from ettap.model.criteria import Criteria
from ettap.noise.constants import FP32_DB
from ettap.noise.rounding import Rounding
from ettap.partitioner_wrappers.restricting import Restricting, delegated_units
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.passes.graph.nodes import all_operators, ancestors, module_of
from ettap.passes.graph.units import Unit
from ettap.report.words import decibels_or_why
from ettap.search.outcome import Outcome, in_worker, outcome_of
from ettap.targets.session import Session
from ettap.targets.target import Target
from ettap.workers.shared_value import NotSentError, SharedValue

DEFAULT_TIMEOUT = 600.0
_NOT = "~"
_NOT_SENT = ("expected", "partitions", "made")
_LOWERING_HERE = threading.Lock()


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
    lowered_here: str = ""
    """Why no worker can stand in for this process, if so. Then only the runs are isolated."""
    made: list[Outcome] = field(default_factory=list)
    """Of each lowering that this process has asked for. Copies of these trials add to it too."""

    @cached_property
    def edge(self) -> ExportedProgram:
        return self.lowering.before_partitioning(self.method, self.exported)

    @property
    def has_edge(self) -> bool:
        """Whether `edge` was asked for, and could be made."""
        return "edge" in vars(self)

    @cached_property
    def partitions(self) -> list[tuple[DelegationSpec, list[str]]]:
        """What each partitioner takes of `edge` by itself."""
        edge, found = self.edge, []
        for partitioner in self.lowering.partitioners:
            try:  # On a copy: one that fails may keep its SDK open, and could not be sent then.
                own, graph = copy.copy(unwrapped(partitioner)), _upstream.copy_without_weights(edge)
                result = _upstream.to_edge_transform_and_lower(partial(own, graph))
            except Exception:  # Every trial will meet this error too, and report it.
                continue
            tagged = defaultdict[str, list[str]](list)
            for unit in delegated_units(result.tagged_exported_program, result.partition_tags):
                tagged[unit[0].meta["delegation_tag"]] += (node.name for node in unit)
            found += [(result.partition_tags[tag], names) for tag, names in tagged.items()]
        return found

    @property
    def is_simulated(self) -> bool:
        return self.lowering.is_simulated_on(self.target)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """That of the first partitioner's backend."""
        first = unwrapped(self.lowering.partitioners[0])
        return self._arithmetic_of(getattr(first, "delegation_spec", None))

    @cached_property
    def other_arithmetic(self) -> dict[tuple[str, str], Arithmetic]:
        """That of the nodes which later partitioners take, by their keys in `_lineage`."""
        if len(self.lowering.partitioners) == 1:
            return {}
        specs = {name: spec for spec, names in self.partitions[::-1] for name in names}
        taken = (node for node in all_operators(self.edge.graph_module) if node.name in specs)
        own = ((node, self._arithmetic_of(specs[node.name])) for node in taken)
        return {key: of for node, of in own if of != self.arithmetic for key in _lineage(node)}

    def _arithmetic_of(self, spec: DelegationSpec | None) -> Arithmetic:
        backend = backend_for(spec.backend_id) if spec else self.lowering.backend
        own = backend.arithmetic(spec.compile_specs if spec else [])
        return on_target(own, backend.backend_id, self.target, self.precision)

    @cached_property
    def expected(self) -> ExpectedOutputs:
        graph = Interpreter(functional(self.exported))

        def arithmetic_of(node: Node) -> Arithmetic:
            others = map(self.other_arithmetic.get, _lineage(node))
            return next(filter(None, others), self.arithmetic)

        rounding = Rounding({n: arithmetic_of(n) for n in graph.operators}, graph.constants)
        return ExpectedOutputs(graph, self.calls, rounding, is_whole_model=self.is_whole_model)

    def __call__(self, delegated: Set[str] | None = None) -> Outcome:
        """With these nodes of `edge`, or with all that the partitioners take."""
        return self.tried(partial(_trial, delegated=delegated))

    def tried(self, work: Callable[["Trials"], Outcome]) -> Outcome:
        """`work` is pickled, and is given the worker's copy of these trials."""
        self.made.append(outcome := self.uncounted(work))
        return outcome

    def uncounted(self, work: Callable[["Trials"], Outcome]) -> Outcome:
        """As `tried`, for work that lowers no part of the model."""
        if not self.lowered_here:
            try:
                return _SentTrials(self._shared, self._limit).tried(work)
            except NotSentError as error:
                self.lowered_here = str(error)
        with _LOWERING_HERE, logs_hidden():
            return outcome_of(partial(work, self))

    def here(self, why: str) -> "Trials":
        """The same, lowered in this process."""
        vars(twin := object.__new__(Trials)).update(vars(self), lowered_here=why)
        return twin

    @property
    def _limit(self) -> float:
        """A runner's own time must run out first, or its hang would pass for the lowering's."""
        if not self.target.runner:
            return self.timeout
        runs = len(self.calls) * (self.target.timeout or DEFAULT_TIMEOUT)
        return max(self.timeout, DEFAULT_TIMEOUT) + runs

    def program(self, delegated: Set[str] | None = None) -> ExecutorchProgramManager:
        if delegated is None:
            return self.lowering.program({self.method: self.exported})
        known = {node.name for node in all_operators(self.edge.graph_module)}
        if not known.issuperset(name.removeprefix(_NOT) for name in delegated):
            raise EttapError(
                "A worker lowers the model otherwise. Install the same versions on it."
            )
        only = [
            AllowlistPartitioner(partitioner, delegated)
            for partitioner in self.lowering.partitioners
        ]
        return replace(self.lowering, partitioners=only).from_edge({self.method: self.edge})

    def run(self, program: Program) -> Results:
        with Session(program, self.method, self.target, graph=self.exported) as session:
            count = len(self.expected.values[0])
            return [call[len(call) - count :] for call in session.call(self.calls)]

    def judged(self, actual: Results) -> Outcome:
        """A trial that passes has a message if that proves little."""
        found = all_problems(self.expected, self.criteria, actual)
        if found.problems:
            return Outcome("wrong", f"The outputs {found.problems[0]}.")
        is_known = all(of.is_known for of in (self.arithmetic, *self.other_arithmetic.values()))
        if found.is_close and (is_known or found.sqnr >= FP32_DB):
            return Outcome("passed")
        cure = "ettap diagnose can tell" if is_known else "give precision="
        said = f"The outputs are at {decibels_or_why(found.sqnr)}, by rounding or by a fault"
        # A part was cut out around a culprit, so what rounding allows there is that culprit's loss.
        is_wrong = not (self.is_whole_model or found.is_close)
        return Outcome("wrong" if is_wrong else "passed", f"{said}; {cure}.")

    @cached_property
    def _shared(self) -> SharedValue:
        state = {name: value for name, value in vars(self).items() if name not in _NOT_SENT}
        state["lowering"] = self.lowering.for_a_worker()
        state["criteria"] = replace(self.criteria, evaluate=(), samples=None)
        return SharedValue.of(state, [type(unwrapped(each)) for each in self.lowering.partitioners])

    def pack(self) -> None:
        """Before threads or other machines are given trials."""
        try:
            self._shared  # noqa: B018
        except NotSentError as error:
            self.lowered_here = self.lowered_here or str(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SentTrials, (self._shared, self._limit)


@dataclass(frozen=True)
class _SentTrials:
    """All that another machine needs of some trials."""

    value: SharedValue
    limit: float

    def __call__(self, delegated: Set[str] | None = None) -> Outcome:
        return self.tried(partial(_trial, delegated=delegated))

    def tried(self, work: Callable[[Trials], Outcome]) -> Outcome:
        return in_worker(partial(_unpacked, work), self.value, self.limit)


def _unpacked(work: Callable[[Trials], Outcome], state: dict[str, Any]) -> Outcome:
    vars(trials := object.__new__(Trials)).update(state)
    trials.lowering.backend.set_up()
    return work(trials)


def _lineage(node: Node) -> list[tuple[str, str]]:
    """Its module with each name that it has had, by which it is known in an earlier graph."""
    names = (node.name, *(source.name for source in ancestors(node)))
    return [(module_of(node), name) for name in names]


def _trial(trials: Trials, delegated: Set[str] | None) -> Outcome:
    return trials.judged(trials.run(trials.program(delegated)))


def negated(tables: Sequence[Unit]) -> set[str]:
    """The names that keep these units on constants alone out of a trial."""
    return {_NOT + node.name for table in tables for node in table}


class AllowlistPartitioner(Restricting):
    """A partitioner that delegates only the units that have one of these nodes.

    A unit on constants alone follows its readers, unless its names are there `negated`.
    """

    def __init__(self, inner: Partitioner, names: Set[str]) -> None:
        super().__init__(inner)
        self._names = names

    def kept_off(self, operators: Sequence[Node], units: Sequence[Unit]) -> Sequence[Unit]:
        return [unit for unit in units if self._names.isdisjoint(node.name for node in unit)]

    def constants_kept_off(
        self, operators: Sequence[Node], units: Sequence[Unit]
    ) -> Sequence[Unit]:
        return [unit for unit in units if not self._names.isdisjoint(negated([unit]))]
