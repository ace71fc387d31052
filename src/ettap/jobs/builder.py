"""Lowering and running a job, as often as a diagnosis needs."""

import contextlib
import copy
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from executorch.exir import ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner

from ettap.etrecord.describe import describe, snapshot_of
from ettap.etrecord.inputs import Call
from ettap.etrecord.manifest import Record
from ettap.etrecord.twins import merged_taps
from ettap.jobs.job import Job
from ettap.lowering.background import Aside, is_worth_it
from ettap.lowering.cache import BuildCache, Made
from ettap.lowering.lowering import Lowering, Programs
from ettap.lowering.planning import without_reuse
from ettap.lowering.reuse import Reuse, noticed
from ettap.lowering.tapped import BuildersWrapper, twin_key
from ettap.partitioner_wrappers.wrapper import Wrapper
from ettap.passes.selectors import Predicate, Selector
from ettap.passes.snapshot import Snapshot
from ettap.targets.session import Session
from ettap.targets.target import Target
from ettap.targets.trace import Trace

_UNTAPPED = "untapped"


@dataclass(frozen=True)
class Build:
    """One method of a tapped program."""

    program: ExecutorchProgramManager
    record: Record
    snapshot: Snapshot
    spared: Set[str]
    """The values that are left unobserved, to stay within the memory budget."""
    target: Target

    def run(self, calls: list[Call]) -> Trace:
        (trace,) = self.runs(calls, 1)
        return trace

    def runs(self, calls: list[Call], repeat: int) -> Generator[Trace, None, None]:
        """Each run loads the program afresh, and brings the taps home as outputs."""
        manifest, graph = self.record.manifest, self.record.reference
        with Session(self.program, manifest.method, self.target, graph=graph) as session:
            session.expose(manifest)
            for _ in range(repeat):
                yield Trace.of(calls, session.call(calls), simulated=self.target.simulated)


class Builder:
    """After the first build, the others start from the edge graphs that it left.

    Attributes:
        builds: How many programs it has had lowered. Those from the cache do not count.
        needed: How many it has been asked for.
        notices: What the wrapper had to say of the first build's taps.
    """

    def __init__(self, job: Job, programs: Programs | None = None) -> None:
        """The default `programs` are the job's own."""
        self.builds = self.needed = 0
        self.notices: list[str] = []
        self.job = job
        self._programs = programs or {name: m.subject.exported for name, m in job.methods.items()}
        self._edges: dict[str, Snapshot] = {}
        self._twins: dict[Hashable, str] = {}
        self._aside: Aside | None = None
        self._first: dict[str, Build] = {}
        shelf = BuildCache.of_the_user() if job.options.get("cache", True) else None
        self._may_overlap = is_worth_it(self._programs)
        is_needed = shelf or self._may_overlap
        self._reuse = Reuse.of(job.lowering, self._programs, shelf) if is_needed else None

    def for_other_calls(self, job: Job) -> "Builder":
        """A builder that has this one's first builds. `job` has some of the same methods."""
        other = copy.copy(self)
        other.job, other.builds, other.notices, other._aside = job, 0, [], None
        return other

    @contextlib.contextmanager
    def expecting_untapped(self) -> Iterator[None]:
        """Inside the block it is made beside the first tapped build, if it can be."""
        lowering, reuse = self.job.lowering, self._reuse
        from_edges = _sees_the_whole_graph(lowering.partitioners)
        with contextlib.ExitStack() as stack:
            is_due = reuse and not (lowering.own_build or reuse.has(_UNTAPPED))
            if reuse and is_due and self._may_overlap and (from_edges or reuse.knows_the_passes):
                sent = replace(lowering, transform_passes=None) if from_edges else lowering
                work = _from_the_edges if from_edges else _from_the_start
                self._aside = stack.enter_context(Aside(work, sent, reuse.identity.shared))
                if not from_edges:
                    self._aside.give(self._programs)
            yield

    @property
    def has_untapped(self) -> bool:
        """Whether it needs no more lowering."""
        is_kept = self._reuse and self._reuse.has(_UNTAPPED)
        return bool(
            self.job.lowering.own_build or is_kept or (self._aside and self._aside.has_ended)
        )

    def tapped(
        self,
        taps: Selector | Predicate | None,
        only: str | None = None,
        spared: Set[str] = frozenset(),
    ) -> dict[str, Build]:
        """All the methods in one program, or `only` one.

        If the backend has made one output of several taps, it is lowered again without them.
        """
        if self._first and only is None and taps is self.job.taps:
            return {name: self._first[name] for name in self.job.methods}
        while True:
            builds, known = self._tapped(taps, only, spared), len(self._twins)
            for build in builds.values():
                merged = merged_taps(build.program, build.record)
                nodes = (node for node in build.snapshot.graph.nodes if node.name in merged)
                self._twins |= {twin_key(node): merged[node.name] for node in nodes}
            if len(self._twins) == known:
                self._first = self._first or builds
                return builds
            self.job.progress("Lowering without the taps that have become one")

    def _tapped(
        self, taps: Selector | Predicate | None, only: str | None, spared: Set[str]
    ) -> dict[str, Build]:
        methods, inners = [only] if only else list(self._programs), self.job.lowering.partitioners
        settings = "tapped", methods, taps, self.job.tap_budget, self._twins
        early = self.job.lowering.tapped_already(self._programs, self.job.tap_budget)
        early = early if not self.needed and taps is None else None
        made = self._made(settings, partial(self._with_taps, taps, methods), early)
        self.notices += made.notices if self.needed == 1 else ()
        program, builds = made.program, {}
        for method in methods:
            record, snapshot = describe(program, method), snapshot_of(program, method)
            assert snapshot is not None
            if _sees_the_whole_graph(inners):
                self._edges.setdefault(method, snapshot)
            hidden = spared | snapshot.spared
            record = replace(record, manifest=record.manifest.without(hidden))
            builds[method] = Build(program, record, snapshot, hidden, self.job.target)
        return builds

    def _with_taps(self, taps: Selector | Predicate | None, methods: list[str]) -> Made:
        inners, seen = self.job.lowering.partitioners, list[Snapshot]()
        aside = self._aside if self.needed == 1 and _sees_the_whole_graph(inners) else None

        def on_snapshot(snapshot: Snapshot) -> None:
            if aside and snapshot not in seen:
                seen.append(snapshot)
                if len(seen) == len(methods):
                    aside.give(dict(zip(methods, map(Snapshot.program, seen), strict=True)))

        budget = self.job.tap_budget
        wrappers = [BuildersWrapper(p, taps, budget, self._twins, on_snapshot) for p in inners]
        made = noticed(
            partial(self._lower, replace(self.job.lowering, partitioners=wrappers), methods)
        )
        if aside and seen != [snapshot_of(made.program, method) for method in methods]:
            self._aside = None  # The methods were partitioned in another order.
        return made

    @cached_property
    def untapped(self) -> ExecutorchProgramManager:
        if isinstance(own := self.job.lowering.own_build, ExecutorchProgramManager):
            return own
        make = partial(self._plain, self.job.lowering)
        return self._made(_UNTAPPED, make, self._aside).program

    @cached_property
    def without_reuse(self) -> ExecutorchProgramManager:
        """The untapped program, with memory of its own for each value."""
        config = without_reuse(self.job.lowering.backend_config)
        make = partial(self._plain, replace(self.job.lowering, backend_config=config))
        return self._made("own memory", make).program

    def _plain(self, lowering: Lowering) -> Made:
        return Made(self._lower(lowering, list(self._programs)))

    def _made(self, settings: Any, make: Callable[[], Made], aside: Aside | None = None) -> Made:
        """From the cache, or else from a worker, or else by `make`."""
        self.needed += 1
        if (reuse := self._reuse) is None:
            return make()
        if made := reuse.kept(settings):
            return made
        file = aside.result(reuse.identity.shared) if aside else None
        if file and (made := reuse.read(file)):
            self.builds += 1
            reuse.keep(settings, file)
        else:
            if file:
                self.job.progress("Lowering here, since the worker's build cannot be used")
            reuse.keep(settings, made := make())
        return made

    def _lower(self, lowering: Lowering, methods: list[str]) -> ExecutorchProgramManager:
        self.builds += 1
        if self._edges:
            return lowering.from_edge({name: self._edges[name].program() for name in methods})
        return lowering.program({name: self._programs[name] for name in methods})


def _from_the_start(lowering: Lowering, receive: Callable[[], Any]) -> Made:
    return Made(lowering.program(receive()))


def _from_the_edges(lowering: Lowering, receive: Callable[[], Any]) -> Made:
    return Made(lowering.from_edge(receive()))


def _sees_the_whole_graph(partitioners: Sequence[Partitioner]) -> bool:
    """Otherwise a snapshot is of a graph that a partitioner has already worked on."""
    return len(partitioners) == 1 and not isinstance(partitioners[0], Wrapper)
