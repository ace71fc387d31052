"""Build, run and measure one method."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from executorch.exir import ExecutorchProgramManager

from ettap.devtools.build.builder import Build, Builder
from ettap.devtools.build.job import Job
from ettap.devtools.judge.status import prove
from ettap.devtools.measure.evidence import Measurement
from ettap.devtools.measure.run import Measured, measure
from ettap.devtools.record.inputs import Call
from ettap.devtools.run.results import Outputs
from ettap.devtools.run.session import Session
from ettap.devtools.run.trace import Trace
from ettap.passes.selectors import Predicate, Selector


@dataclass(frozen=True)
class Probe:
    """One tapped build, measured."""

    build: Build
    measured: Measured

    @cached_property
    def at_fault(self) -> list[Measurement]:
        """The stretches that are culprits, or may turn out to be."""
        found = (finding.measurement for finding in prove(self.measured.run).suspects)
        return [item for item in found if item.holds == "layer"]


@dataclass(frozen=True)
class Prober:
    builder: Builder
    method: str
    calls: list[Call]

    @property
    def job(self) -> Job:
        return self.builder.job

    def tapped(self, taps: Selector | Predicate | None, spared: Set[str] = frozenset()) -> Build:
        return self.builder.tapped(taps, self.method, spared)[self.method]

    def probe(self, build: Build, trace: Trace | None = None) -> Probe:
        trace = trace or build.run(self.calls)
        tolerance, precision = self.job.criteria.tolerance, self.job.precision
        return Probe(build, measure(build.record, trace, tolerance, precision))

    def session(self, program: ExecutorchProgramManager, like: Build) -> Session:
        return Session(program, self.method, self.job.target, graph=like.record.reference)

    def untapped_runs(
        self, program: ExecutorchProgramManager, like: Build, repeat: int
    ) -> list[list[Outputs]]:
        with self.session(program, like) as session:
            return [session.call(self.calls) for _ in range(repeat)]
