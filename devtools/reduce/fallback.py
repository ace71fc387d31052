"""A diagnosis that goes on by searching where there is no run to tap."""

import contextlib
import math
import re
import time
from dataclasses import replace

from ettap.devtools.build.builder import Builder
from ettap.devtools.build.job import Job
from ettap.devtools.diagnose.procedure import Diagnosis, examine
from ettap.devtools.judge.wording import with_advice
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.reduce.ablate import ablation, trials_of
from ettap.devtools.reduce.child import TrialError
from ettap.devtools.reduce.prefixes import first_failing
from ettap.devtools.reduce.schedule import scheduled
from ettap.devtools.report.report import Report
from ettap.devtools.report.types import Culprit, Failure, OutputCheck
from ettap.devtools.run.session import Session
from ettap.errors import NotSimulatedError, RunError, StageError
from ettap.passes.graph.stretches import Stretch

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10
_FAILED_KERNEL = re.compile(r"KernelCall failed at instruction \d+:(\d+)")


def diagnosis_of(job: Job) -> Diagnosis:
    """Raises the `StageError` after all if the fault may be the runner's, or that of the taps."""
    if isinstance(own := job.lowering.own_build, StageError) and (found := _explained(job, own)):
        return found  # No build is tried in this process, which it might take down.
    try:
        return examine(job)
    except NotSimulatedError as error:
        unknown = replace(Report.of_failure(None), verdict="inconclusive", doubts=[str(error)])
        return Diagnosis(replace(unknown, simulated=True), {})
    except StageError as error:
        failed = error
    if found := _explained(job, failed):
        return found
    advice = "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
    raise _with(failed, advice) from failed


def _explained(job: Job, failed: StageError) -> Diagnosis | None:
    for method in job.methods:
        job.progress(f"The program fails at {failed.stage}; searching for the layer")
        if report := _searched(job, method, failed):
            named = [with_advice(replace(culprit, method=method)) for culprit in report.culprits]
            return Diagnosis(replace(report, culprits=named, simulated=job.is_simulated), {})
    return None


def _with(error: StageError, advice: str) -> StageError:
    return type(error)(f"{error}\n{advice}", error.stage, error.said)


def _searched(job: Job, method: str, failed: StageError) -> Report | None:
    """None if nothing is wrong with this method when it has no taps."""
    start, trials = time.monotonic(), trials_of(job, method)
    try:
        trials.edge  # noqa: B018
    except StageError as error:  # No backend has seen the model.
        report = Report.of_failure(Failure(error.stage, error.said))
    else:
        trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
        with scheduled(trials, job.progress) as schedule:
            found = ablation(schedule, seen=failed.stage)
        if found.verdict != "faulty":
            return None
        report = replace(
            Report.of_failure(found.failure),
            builds=1 + found.trials,
            culprits=found.culprits,
            doubts=[] if found.culprits else found.doubts,
        )
        if found.failure is None:
            note = f"With taps it fails at {failed.stage}, so the layer was searched for without."
            problem = found.message.removeprefix("The outputs ").removesuffix(".")
            return replace(report, outputs=OutputCheck(math.nan, (problem,)), notes=[note])
    if report.culprits or (failure := report.failure) is None:
        return report
    culprits, builds = _failing_kernel(job, method, failure), 1
    if not culprits:
        # The search lowers as the user does, so it meets the failure that the user met.
        failure = Failure(failed.stage, failed.said)
        with contextlib.suppress(TrialError):  # A selector may match nothing in a part.
            culprits, builds = first_failing(trials, failure, job.progress)
    doubts, builds = [] if culprits else report.doubts, report.builds + builds
    return replace(report, failure=failure, culprits=culprits, doubts=doubts, builds=builds)


def _failing_kernel(job: Job, method: str, failure: Failure) -> list[Culprit]:
    """The runtime tells which instruction failed, and a manifest which node that is."""
    if not _FAILED_KERNEL.search(failure.message):
        return []
    try:
        build = Builder(job).tapped(None, method)[method]
        with Session(build.program, method, job.target) as session:
            session.call(job.methods[method].subject.calls)
    except RunError as error:
        ids = list(map(int, _FAILED_KERNEL.findall(error.said)))
        for item in (item for item in build.record.manifest.instructions if item.id in ids[:1]):
            nodes = [node for node in build.record.reference.graph.nodes if node.name in item.nodes]
            problem = f"makes the portable kernel {item.name} fail"
            return [culprit_of(Stretch.of(nodes), "kernel", problem)]
    return []
