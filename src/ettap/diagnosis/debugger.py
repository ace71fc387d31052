"""The debugger of one method: it builds, runs and measures."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.inputs import Call
from ettap.jobs.builder import Build, Builder
from ettap.jobs.job import Job
from ettap.judge.status import prove
from ettap.measure.evidence import Measurement
from ettap.measure.run import MeasuredRun, measure
from ettap.passes.selectors import Predicate, Selector
from ettap.targets.results import Outputs
from ettap.targets.session import Session
from ettap.targets.trace import Trace


@dataclass(frozen=True)
class MeasuredBuild:
    """One tapped build, measured."""

    build: Build
    measured: MeasuredRun

    @cached_property
    def at_fault(self) -> list[Measurement]:
        """The stretches that are culprits, or may turn out to be."""
        found = (finding.measurement for finding in prove(self.measured.run).suspects)
        return [item for item in found if item.holds == "layer"]


@dataclass(frozen=True)
class MethodDebugger:
    """Builds one method with any taps, runs it on its calls, and measures the run."""

    builder: Builder
    calls: list[Call]

    @property
    def method(self) -> str:
        return self.builder.method

    @property
    def job(self) -> Job:
        return self.builder.job

    def tapped(self, taps: Selector | Predicate | None, spared: Set[str] = frozenset()) -> Build:
        return self.builder.tapped(taps, spared)

    def probe(self, build: Build, trace: Trace | None = None) -> MeasuredBuild:
        trace = trace or build.run(self.calls)
        tolerance, precision = self.job.criteria.tolerance, self.job.precision
        return MeasuredBuild(build, measure(build.record, trace, tolerance, precision))

    def shipping(self, tapped: Build) -> LoweredProgram:
        """The program that is scored. The tapped one stands for it if no other may be built."""
        is_built = self.job.options.get("check_fidelity", True)
        return self.builder.untapped if is_built else tapped.program

    def session(self, program: LoweredProgram, like: Build) -> Session:
        return Session(program, self.method, self.job.target, graph=like.record.reference)

    def untapped_runs(
        self, program: LoweredProgram, like: Build, repeat: int
    ) -> list[list[Outputs]]:
        with self.session(program, like) as session:
            return [session.call(self.calls) for _ in range(repeat)]
