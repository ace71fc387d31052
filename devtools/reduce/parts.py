"""Parts of a model, fed with the tensors of its run; and the smallest part that still fails."""

from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.devtools.diagnose.case import Case
from ettap.devtools.diagnose.outputs import Criteria
from ettap.devtools.diagnose.procedure import Diagnosis
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.reduce.ablate import trials_of
from ettap.devtools.reduce.search import smallest_failing
from ettap.devtools.reduce.trial import Trials
from ettap.devtools.report.findings import Culprit
from ettap.errors import EttapError
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.passes.extract import extract
from ettap.passes.nodes import is_tensor, module_of
from ettap.passes.restore_quantization import edge_name
from ettap.passes.units import Unit, layers_in, units_of


@dataclass(frozen=True)
class Quarry:
    """A method's edge graph, and its values in one call."""

    replay: Replay
    value_of: Callable[[Node], Any]

    @staticmethod
    def of(case: Case, diagnosis: Diagnosis, method: str, call: int) -> "Quarry":
        """The values are the runtime's; PyTorch's only if the program did not run."""
        calls = case.methods[method].subject.calls
        if not 0 <= call < len(calls):
            raise EttapError(f"There is no call {call}: `inputs` has {len(calls)}.")
        if examination := diagnosis.examinations.get(method):
            return Quarry(examination.replay, examination.traces[call].forced)
        replay = Replay(trials_of(case, method).edge)
        *_, values = replay.run(calls[: call + 1], keep=set(replay.operators))
        return Quarry(replay, values.__getitem__)

    def units(self, case: Case) -> list[Unit]:
        computed = [node for node in self.replay.operators if node not in self.replay.constants]
        units = units_of(computed, lambda node: case.lowering.backend.fusion)
        return [unit for unit in units if any(map(is_tensor, unit))]

    def cut(self, nodes: Collection[Node]) -> ExportedProgram:
        return extract(nodes, self.value_of, self.replay.constants)[0]


@dataclass(frozen=True)
class Part:
    trials: Trials
    """Of the part as a model of its own."""
    modules: tuple[str, ...]


def trials_of_part(case: Case, program: ExportedProgram) -> Trials:
    """The part comes from the edge graph, so the user's passes have done their work on it."""
    lowering = replace(
        case.lowering,
        partitioners=list(map(unwrapped, case.lowering.partitioners)),
        transform_passes=None,
        compile_config=case.lowering.compile_config or _upstream.unchecked_config(),
    )
    return replace(
        trials_of(case, next(iter(case.methods))),
        exported=program,
        method="forward",
        calls=[list(program.example_inputs[0])],
        lowering=lowering,
        criteria=Criteria(None, None, None),
        as_a_stretch=True,
    )


def smallest_failing_part(case: Case, diagnosis: Diagnosis, culprit: Culprit) -> Part | None:
    """The culprit's surroundings grow until they fail by themselves, and are then pared down."""
    quarry = Quarry.of(case, diagnosis, culprit.method, culprit.call)
    failure, units = diagnosis.report.failure, quarry.units(case)
    tried: dict[frozenset[Node], Trials | None] = {}

    def failing(chosen: Sequence[Unit]) -> Trials | None:
        nodes = frozenset(node for unit in chosen for node in unit)
        if nodes not in tried:
            case.progress(f"Reducing the graph (trial {len(tried) + 1})")
            try:
                trials = trials_of_part(case, quarry.cut(nodes))
                fails = trials().kind == (failure.stage if failure else "wrong")
            except EttapError:  # This part does not export, or PyTorch cannot run it.
                fails = False
            tried[nodes] = trials if fails else None
        return tried[nodes]

    own = [unit for unit in units if any(edge_name(n) in culprit.nodes for n in layers_in(unit))]
    around, reach = own, 1
    while around and not failing(around):
        wider = _widened(around, units, reach)
        if len(wider) == len(around):
            return None
        around, reach = wider, reach * 2
    if not around:
        return None
    # Another fault may lie in the surroundings, so a part counts only with some of the culprit.
    least = smallest_failing(
        around, lambda sets: [any(u in own for u in s) and bool(failing(s)) for s in sets]
    )
    trials = failing(least)
    assert trials is not None
    return Part(trials, tuple(dict.fromkeys(module_of(n) for u in least for n in layers_in(u))))


def _widened(chosen: Sequence[Unit], units: Sequence[Unit], reach: int) -> list[Unit]:
    for _ in range(reach):
        near: Set[Node] = {
            other for unit in chosen for n in unit for other in (n, *n.all_input_nodes, *n.users)
        }
        chosen = [unit for unit in units if not near.isdisjoint(unit)]
    return list(chosen)
