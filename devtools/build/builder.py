"""Lowering and running a job, as often as a diagnosis needs."""

import warnings
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.fx import Node

from ettap.devtools.build.job import Job
from ettap.devtools.build.lowering import Lowering, Programs
from ettap.devtools.build.planning import without_reuse
from ettap.devtools.record.describe import describe, snapshot_of
from ettap.devtools.record.inputs import Call
from ettap.devtools.record.manifest import Record
from ettap.devtools.record.twins import merged_taps
from ettap.devtools.run.session import Session
from ettap.devtools.run.target import Target
from ettap.devtools.run.trace import Trace
from ettap.errors import EttapWarning
from ettap.partitioner_wrappers.tapping import IN_BRANCHES, TappingPartitioner
from ettap.partitioner_wrappers.wrapper import Wrapper
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import Snapshot


@dataclass(frozen=True)
class Build:
    """One method of a tapped program."""

    program: ExecutorchProgramManager
    record: Record
    snapshot: Snapshot
    spared: Set[str]
    """The values that are left unobserved, to stay within the memory budget."""
    target: Target

    def run(self, calls: list[Call], repeat: int = 1) -> list[Trace]:
        """Each run loads the program afresh, and brings the taps home as outputs."""
        manifest, graph = self.record.manifest, self.record.reference
        with Session(self.program, manifest.method, self.target, graph=graph) as session:
            session.expose(manifest)
            runs = (session.call(calls) for _ in range(repeat))
            return [Trace.of(calls, run, simulated=self.target.simulated) for run in runs]


class Builder:
    """Counts its builds. After the first, they start from the edge graphs that it left.

    Attributes:
        notices: What the wrapper had to say of the first build's taps.
    """

    def __init__(self, job: Job, programs: Programs | None = None) -> None:
        """The default `programs` are the job's own."""
        self.builds = 0
        self.notices: list[str] = []
        self.job = job
        self._programs = programs or {name: m.subject.exported for name, m in job.methods.items()}
        self._edges: dict[str, Snapshot] = {}
        self._twins: dict[Hashable, str] = {}

    def tapped(
        self,
        taps: Selector | Predicate | None,
        only: str | None = None,
        spared: Set[str] = frozenset(),
    ) -> dict[str, Build]:
        """All the methods in one program, or `only` one.

        If the backend has made one output of several taps, it is lowered again without them.
        """
        while True:
            builds, known = self._tapped(taps, only, spared), len(self._twins)
            for build in builds.values():
                merged = merged_taps(build.program, build.record)
                nodes = (node for node in build.snapshot.graph.nodes if node.name in merged)
                self._twins |= {_identity(node): merged[node.name] for node in nodes}
            if len(self._twins) == known:
                return builds
            self.job.progress("Lowering without the taps that have become one")

    def _tapped(
        self, taps: Selector | Predicate | None, only: str | None, spared: Set[str]
    ) -> dict[str, Build]:
        methods, inners = [only] if only else list(self._programs), self.job.lowering.partitioners
        wrappers = [_WithoutTwins(p, taps, self.job.tap_budget, self._twins) for p in inners]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", EttapWarning)
            program = self._lower(replace(self.job.lowering, partitioners=wrappers), methods)
        for item in caught:
            if item.category is not EttapWarning:
                warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)
            elif self.builds == 1 and str(item.message) != IN_BRANCHES:
                self.notices.append(str(item.message))
        builds = {}
        for method in methods:
            record, snapshot = describe(program, method), snapshot_of(program, method)
            assert snapshot is not None
            if _sees_the_whole_graph(inners):
                self._edges.setdefault(method, snapshot)
            hidden = spared | snapshot.spared
            record = replace(record, manifest=record.manifest.without(hidden))
            builds[method] = Build(program, record, snapshot, hidden, self.job.target)
        return builds

    @cached_property
    def untapped(self) -> ExecutorchProgramManager:
        if isinstance(own := self.job.lowering.own_build, ExecutorchProgramManager):
            return own
        return self._lower(self.job.lowering, list(self._programs))

    @cached_property
    def without_reuse(self) -> ExecutorchProgramManager:
        """The untapped program, with memory of its own for each value."""
        config = without_reuse(self.job.lowering.backend_config)
        return self._lower(replace(self.job.lowering, backend_config=config), list(self._programs))

    def _lower(self, lowering: Lowering, methods: list[str]) -> ExecutorchProgramManager:
        self.builds += 1
        if self._edges:
            return lowering.from_edge({name: self._edges[name].program() for name in methods})
        return lowering.program({name: self._programs[name] for name in methods})


class _WithoutTwins(TappingPartitioner):
    def __init__(
        self,
        inner: Partitioner,
        taps: Selector | Predicate | None,
        tap_budget: int,
        twins: Mapping[Hashable, str],
    ) -> None:
        super().__init__(inner, taps, tap_budget=tap_budget)
        self._twins = twins

    def twins_in(self, snapshot: Snapshot, taps: list[Node]) -> dict[str, str]:
        """Of each set of taps that are one, the first stays; or none, if one leaves anyway."""
        nodes = {node.name: node for node in snapshot.graph.nodes}
        chosen, keepers, found = set(taps), dict[Node, Node](), {}
        for tap in taps:
            root = tap
            while name := self._twins.get(_identity(root)):
                root = nodes[name]
            leaves = any(user.name not in snapshot.settled for user in root.users)
            keeper = keepers.setdefault(root, root if leaves or root in chosen else tap)
            if keeper is not tap:
                found[tap.name] = keeper.name
        return found


def _identity(node: Node) -> Hashable:
    """A partitioner is not told which method it is given, and methods share their nodes' names."""
    return node.name, str(getattr(node.meta.get("val"), "shape", "")), len(node.graph.nodes)


def _sees_the_whole_graph(partitioners: Sequence[Partitioner]) -> bool:
    """Otherwise a snapshot is of a graph that a partitioner has already worked on."""
    return len(partitioners) == 1 and not isinstance(partitioners[0], Wrapper)
