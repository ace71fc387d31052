"""The builds of one method that a question needs, each lowered at most once."""

import copy
from collections.abc import Generator, Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram

from ettap.errors import StageError
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.inputs import Call
from ettap.etrecord.manifest import Record
from ettap.jobs.job import Job
from ettap.lowering.cache import BuildCache
from ettap.lowering.lowering import Lowering
from ettap.lowering.planning import without_reuse
from ettap.lowering.tapped import TappedProgram, TapRequest, tapped_program
from ettap.passes.selectors import Predicate, Selector
from ettap.targets.session import Session
from ettap.targets.target import Target
from ettap.targets.trace import Trace


@dataclass(frozen=True)
class Build:
    """A tapped program, ready to run on a target."""

    tapped: TappedProgram
    record: Record
    spared: Set[str]
    """The values that are left unobserved, to stay within the memory budget."""
    target: Target

    @property
    def program(self) -> LoweredProgram:
        return self.tapped.program

    def run(self, calls: list[Call]) -> Trace:
        (trace,) = self.runs(calls, 1)
        return trace

    def runs(self, calls: list[Call], repeat: int) -> Generator[Trace, None, None]:
        """Each run loads the program afresh, and brings the taps home as outputs."""
        manifest, graph = self.record.manifest, self.record.reference
        with Session(self.program, manifest.method, self.target, graph=graph) as session:
            session.expose(manifest)
            for _ in range(repeat):
                trace = Trace.of(calls, session.call(calls), simulated=self.target.simulated)
                yield trace.unpacked(self.record)


class Builder:
    """The source of a method's builds: the recording, the cache, a worker, or a new lowering.

    Attributes:
        builds: How many programs were lowered for this question.
        asked: How many tapped builds it has been asked for.
        first: The first of those, which has the job's own taps.
        last: The latest.
        is_borrowed: Whether the first was lowered by another process than the untapped program.
            Such a process may have had other state, so the two have to give the same bits.
    """

    def __init__(self, job: Job, program: ExportedProgram | None = None) -> None:
        """The default `program` is the job's own."""
        self.job, self.builds, self.asked = job, 0, 0
        self.method, own = job.only_method("A build")
        self.first: Build | None = None
        self.last: Build | None = None
        self.is_borrowed = False
        self._program, self._lowering = program or own.subject.exported, job.lowering
        self._twins: Mapping[Hashable, str] = {}
        self._refused: Set[str] = frozenset()
        self._may_borrow = job.options.get("check_fidelity", True)

    def for_another_job(self, job: Job) -> "Builder":
        """A builder that has this one's builds, for other calls or another target."""
        other = copy.copy(self)
        other.job, other.builds, other.is_borrowed = job, 0, False
        other.first = self.first and replace(self.first, target=job.target)
        return other

    def for_other_settings(self, job: Job) -> "Builder":
        """A new builder, which knows the taps that this one had to leave out."""
        other = Builder(job)
        other._twins, other._refused = self._twins, self._refused
        return other

    def start_again(self) -> None:
        """From now on, every tapped build is lowered in this process."""
        self.first, self.asked, self.is_borrowed, self._may_borrow = None, 0, False, False

    def leave_out(self, refused: Set[str]) -> None:
        """From now on, no build has these taps."""
        self.start_again()
        self._refused = refused

    def tapped(self, taps: Selector | Predicate | None, spared: Set[str] = frozenset()) -> Build:
        """If the backend has made one output of several taps, it is lowered again without them."""
        if self.first and taps is self.job.taps:
            return self.first
        self.asked += 1
        request = TapRequest(taps, self.job.tap_budget, refused=self._refused)
        if (made := next(self._made_already(request), None)) is None or made.has_new_twins:
            self._twins = made.twins if made else self._twins
            while (made := self._lowered(replace(request, twins=self._twins))).has_new_twins:
                self.job.progress("Lowering without the taps that have become one")
            self._keep(request, made)
        self._twins, hidden = made.twins, spared | made.spared
        record = replace(made.record, manifest=made.record.manifest.without(hidden))
        self.last = Build(made, record, hidden, self.job.target)
        self.first = self.first or self.last
        return self.last

    def _made_already(self, request: TapRequest) -> Iterator[TappedProgram]:
        job, recorded = self.job, self._lowering.recorded
        is_own = self.asked == 1 and self._lowering.is_as_recorded and self._is_of_the_recording
        is_own = is_own and not request.refused
        if recorded and is_own and request.taps is None:
            if isinstance(stored := recorded.tapped.get(self.method), StageError):
                raise stored
            if stored and stored.budget == request.budget:
                yield stored
        is_fixed = bool(recorded and recorded.file_digest)
        if not (is_fixed or self._may_borrow):
            return
        self.is_borrowed |= self.asked == 1 and not is_fixed
        if self._cache and (kept := self._cache.get(request)):
            yield kept
        if is_own and job.background and (made := job.background.results.get(self.method)):
            self.builds += 1
            self._keep(request, made)
            yield made

    def _lowered(self, request: TapRequest) -> TappedProgram:
        self.is_borrowed &= self.asked > 1
        if self.builds and self._lowering.recorded and not self._is_of_the_recording:
            self._lowering = self._lowering.for_another(self._program)  # Later ones are shorter.
        self.builds += 1
        made = tapped_program(self._lowering, self.method, self._program, request)
        self._twins = made.twins
        return made

    def _keep(self, request: TapRequest, made: TappedProgram) -> None:
        if self._cache and not made.has_new_twins:
            self._cache.put(request, made.stored())

    @property
    def _is_of_the_recording(self) -> bool:
        return self._lowering.recorded_edge(self._program) is not None

    @cached_property
    def _cache(self) -> BuildCache | None:
        is_wanted = self.job.options.get("cache", True) and self._is_of_the_recording
        return BuildCache.of(self._lowering) if is_wanted else None

    @cached_property
    def untapped(self) -> LoweredProgram:
        own = self._lowering.own_build
        return own if isinstance(own, LoweredProgram) else self._plain("untapped", self._lowering)

    @cached_property
    def without_reuse(self) -> ExecutorchProgramManager:
        """The untapped program, with memory of its own for each value."""
        config = without_reuse(self._lowering.backend_config)
        return self._plain("own memory", replace(self._lowering, backend_config=config))

    def _plain(self, name: str, lowering: Lowering) -> ExecutorchProgramManager:
        """Tapped builds are checked against it, so it is kept only where no state can differ."""
        cache = self._cache if lowering.recorded and lowering.recorded.file_digest else None
        if not (program := cache and cache.get(name)):
            self.builds += 1
            program = lowering.program({self.method: self._program})
            if cache:
                cache.put(name, program)
        return program
