"""Parts of a model, fed with the tensors of its run; and the smallest part that still fails."""

import math
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.diagnosis.procedure import Diagnosis
from ettap.eager.interpreter import Interpreter
from ettap.errors import EttapError
from ettap.jobs.job import Job
from ettap.model.criteria import Criteria
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.passes.extract import extract
from ettap.passes.graph.nodes import is_tensor, module_of
from ettap.passes.graph.stretches import stretch_of
from ettap.passes.graph.units import Unit, layers_in, units_of
from ettap.passes.restore_quantization import edge_name
from ettap.report.types import Culprit
from ettap.search.ablate import trials_of
from ettap.search.bisection import smallest_failing
from ettap.search.outcome import Outcome
from ettap.search.trial import Trials


@dataclass(frozen=True)
class SubgraphExtractor:
    """Cuts subgraphs out of a method's edge graph, fed with its values in one call."""

    graph: Interpreter
    value_of: Callable[[Node], Any]

    @staticmethod
    def of(job: Job, diagnosis: Diagnosis, method: str, call: int) -> "SubgraphExtractor":
        """The values are the runtime's; PyTorch's only if the program did not run."""
        calls = diagnosis.calls or job.methods[method].subject.calls
        measured = diagnosis.measured.get(method)
        if call >= len(calls) and method in diagnosis.added:
            additions, measured = diagnosis.added[method]
            calls, call = additions.run, call - additions.first
        if not 0 <= call < len(calls):
            raise EttapError(f"There is no call {call}: `inputs` has {len(calls)}.")
        if measured:
            return SubgraphExtractor(measured.graph, measured.meters[call].call.value)
        graph = Interpreter(trials_of(job, method).edge)
        *_, values = graph.run(calls[: call + 1], keep=set(graph.operators))
        return SubgraphExtractor(graph, values.__getitem__)

    def units(self, job: Job) -> list[Unit]:
        computed = [node for node in self.graph.operators if node not in self.graph.constants]
        units = units_of(computed, lambda node: job.lowering.backend.fusion)
        return [unit for unit in units if any(map(is_tensor, unit))]

    def constants_named(self, names: Collection[str]) -> list[Node]:
        constant = filter(self.graph.constants.__contains__, self.graph.operators)
        return [node for node in constant if edge_name(node) in names]

    def readers_of(self, constants: Collection[Node], units: Sequence[Unit]) -> list[Unit]:
        """A cut has an operator on constants alone only if it has one of these."""
        computed, wanted = set(self.graph.operators) - self.graph.constants, set(constants)
        return [u for u in units if any(wanted.intersection(stretch_of(n, computed)) for n in u)]

    def cut(self, nodes: Collection[Node], *, shielded: bool = False) -> ExportedProgram:
        return extract(nodes, self.value_of, self.graph.constants, shielded=shielded)[0]


@dataclass(frozen=True)
class FailingSubgraph:
    """The smallest subgraph that was found to fail by itself."""

    trials: Trials
    """Of the part as a model of its own."""
    outcome: Outcome
    nodes: list[Node]
    last: Unit
    """The last of its units that is the culprit's."""
    tried: int
    """How many parts were tried on the way."""

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(module_of, layers_in(self.nodes))))


def trials_of_part(job: Job, program: ExportedProgram) -> Trials:
    """The part comes from the edge graph, so the user's passes have done their work on it."""
    lowering = replace(
        job.lowering.as_arguments(),
        partitioners=list(map(unwrapped, job.lowering.partitioners)),
        transform_passes=None,
        compile_config=job.lowering.compile_config or _upstream.unchecked_config(),
    )
    return replace(
        trials_of(job, next(iter(job.methods))),
        exported=program,
        method="forward",
        calls=[list(program.example_inputs[0])],
        lowering=lowering,
        criteria=Criteria(),
        is_whole_model=False,
    )


def smallest_failing_part(
    job: Job,
    diagnosis: Diagnosis,
    culprit: Culprit,
    *,
    shielded: bool = False,
    reach: float = math.inf,
) -> FailingSubgraph | None:
    """The culprit's surroundings grow until they fail by themselves, and are then pared down.

    They grow by at most `reach` units at a time. `shielded` is as for `extract`.
    """
    cutter = SubgraphExtractor.of(job, diagnosis, culprit.method, culprit.call)
    failure, units = diagnosis.report.failure, cutter.units(job)
    tried: dict[frozenset[Node], tuple[Trials, Outcome] | None] = {}

    def failing(chosen: Sequence[Unit]) -> tuple[Trials, Outcome] | None:
        nodes = frozenset(node for unit in chosen for node in unit)
        if nodes not in tried:
            job.progress(f"Reducing the graph (trial {len(tried) + 1})")
            try:
                trials = trials_of_part(job, cutter.cut(nodes, shielded=shielded))
                fails = (outcome := trials()).kind == (failure.stage if failure else "wrong")
            except EttapError:  # This part does not export, or PyTorch cannot run it.
                fails = False
            tried[nodes] = (trials, outcome) if fails else None
        return tried[nodes]

    own = [unit for unit in units if any(edge_name(n) in culprit.nodes for n in layers_in(unit))]
    table = [] if own else cutter.constants_named(culprit.nodes)
    own = own or cutter.readers_of(table, units)[:1]
    around, step = own, 1
    while around and not failing(around):
        wider = _widened(around, units, step)
        if len(wider) == len(around) or step > reach:
            return None
        around, step = wider, step * 2
    if not around:
        return None
    # Another fault may lie in the surroundings, so a part counts only with some of the culprit.
    least = smallest_failing(
        around, lambda sets: [any(u in own for u in s) and bool(failing(s)) for s in sets]
    )
    found, last = failing(least), table or [unit for unit in least if unit in own][-1]
    assert found is not None
    return FailingSubgraph(*found, list(chain(table, *least)), last, len(tried))


def _widened(chosen: Sequence[Unit], units: Sequence[Unit], reach: int) -> list[Unit]:
    for _ in range(reach):
        near: Set[Node] = {
            other for unit in chosen for n in unit for other in (n, *n.all_input_nodes, *n.users)
        }
        chosen = [unit for unit in units if not near.isdisjoint(unit)]
    return list(chosen)
