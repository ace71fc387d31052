"""Lowering and running a model, as often as a diagnosis needs."""

import warnings
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.lowering import Lowering, Programs
from ettap.devtools.diagnose.metrics import Tolerance
from ettap.devtools.record.describe import describe
from ettap.devtools.record.inputs import Call
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.run.results import Outputs
from ettap.devtools.run.session import Session, Target
from ettap.errors import EttapWarning
from ettap.partitioner_wrappers.tapping import IN_BRANCHES, TappingPartitioner
from ettap.partitioner_wrappers.wrapper import Wrapper
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import Snapshot
from ettap.passes.thinning import DEFAULT_BUDGET


@dataclass(frozen=True)
class TappedBuild:
    """One method of a tapped program."""

    program: ExecutorchProgramManager
    manifest: Manifest
    reference: ExportedProgram
    snapshot: Snapshot
    spared: Set[str]
    """The values that are left unobserved, to stay within the memory budget."""
    target: Target

    def run(self, *runs: list[Call]) -> list[list[Outputs]]:
        """Each run loads the program afresh, and brings the taps home as outputs."""
        method = self.manifest.method
        with Session(self.program, method, self.target, graph=self.reference) as session:
            session.expose(self.manifest, with_state=len(runs[0]) > 1)
            return [session.call(calls) for calls in runs]


class Builder:
    """Counts its builds. After the first, they start from the edge graphs that it left.

    Attributes:
        notices: What the wrapper had to say of the first build's taps.
    """

    def __init__(
        self,
        programs: Programs,
        lowering: Lowering,
        target: Target,
        tap_budget: int = DEFAULT_BUDGET,
    ) -> None:
        self.builds = 0
        self.notices: list[str] = []
        self.lowering = lowering
        self.target = target
        self.tap_budget = tap_budget
        self._programs = programs
        self._edges: dict[str, Snapshot] = {}

    def tapped(
        self,
        taps: Selector | Predicate | None,
        only: str | None = None,
        spared: Set[str] = frozenset(),
    ) -> dict[str, TappedBuild]:
        """All the methods in one program, or `only` one."""
        methods, inners = [only] if only else list(self._programs), self.lowering.partitioners
        wrappers = [TappingPartitioner(p, taps, tap_budget=self.tap_budget) for p in inners]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", EttapWarning)
            program = self._lower(wrappers, methods)
        for item in caught:
            if item.category is not EttapWarning:
                warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)
            elif self.builds == 1 and str(item.message) != IN_BRANCHES:
                self.notices.append(str(item.message))
        builds = {}
        for method in methods:
            found = describe(program, method)
            # Otherwise the snapshot is of a graph that a partitioner has already worked on.
            if len(inners) == 1 and not isinstance(inners[0], Wrapper):
                self._edges.setdefault(method, found.snapshot)
            hidden = spared | found.snapshot.spared
            manifest = found.manifest.without(hidden)
            builds[method] = TappedBuild(
                program, manifest, found.reference, found.snapshot, hidden, self.target
            )
        return builds

    @cached_property
    def untapped(self) -> ExecutorchProgramManager:
        return self._lower(self.lowering.partitioners, list(self._programs))

    def _lower(
        self, partitioners: Sequence[Partitioner], methods: list[str]
    ) -> ExecutorchProgramManager:
        self.builds += 1
        lowering = replace(self.lowering, partitioners=partitioners)
        if self._edges:
            return lowering.from_edge({name: self._edges[name].program() for name in methods})
        return lowering.program({name: self._programs[name] for name in methods})


@dataclass(frozen=True)
class Bench:
    """One method and its inputs."""

    builder: Builder
    method: str
    calls: list[Call]
    tolerance: Tolerance | None
    progress: Callable[[str], None]

    def tapped(self, taps: Selector | None, spared: Set[str] = frozenset()) -> TappedBuild:
        return self.builder.tapped(taps, self.method, spared)[self.method]

    def untapped_outputs(self, like: TappedBuild) -> list[Outputs]:
        program, target = self.builder.untapped, self.builder.target
        with Session(program, self.method, target, graph=like.reference) as session:
            return session.call(self.calls)

    def examine(self, build: TappedBuild, outputs: list[Outputs] | None = None) -> Examination:
        outputs = outputs or build.run(self.calls)[0]
        return Examination(
            build.manifest,
            build.reference,
            self.calls,
            [call.taps for call in outputs],
            state=[call.state for call in outputs],
            results=outputs,
            tolerance=self.tolerance,
        )
