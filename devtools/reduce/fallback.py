"""A diagnosis that goes on by searching where there is no run to tap."""

import re
import time
from dataclasses import replace

from ettap.devtools.build.builder import Builder
from ettap.devtools.build.job import Job
from ettap.devtools.diagnose.procedure import Diagnosis, examine
from ettap.devtools.judge.wording import with_advice
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.reduce.ablate import ablation, trials_of
from ettap.devtools.reduce.prefixes import first_failing
from ettap.devtools.reduce.schedule import scheduled
from ettap.devtools.report.report import Report
from ettap.devtools.report.types import Culprit, Failure
from ettap.devtools.run.session import Session
from ettap.errors import RunError, StageError
from ettap.passes.graph.stretches import Stretch

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10
_FAILED_KERNEL = re.compile(r"KernelCall failed at instruction \d+:(\d+)")


def diagnosis_of(job: Job) -> Diagnosis:
    """Raises the `StageError` after all if the fault may be the runner's, or that of the taps."""
    try:
        return examine(job)
    except StageError as error:
        failed = error
    advice = "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
    for method in job.methods:
        job.progress(f"The program fails at {failed.stage}; searching for the layer")
        start, trials = time.monotonic(), trials_of(job, method)
        culprits, doubts, builds = list[Culprit](), list[str](), 1
        try:
            trials.edge  # noqa: B018
        except StageError as error:  # No backend has seen the model.
            failure: Failure | None = Failure(error.stage, error.said)
        else:
            trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
            with scheduled(trials, job.progress) as schedule:
                found = ablation(schedule)
            failure, culprits, doubts = found.failure, found.culprits, found.doubts
            builds += found.trials
        if failure is None:
            continue
        if not culprits and job.target.runner and failure.stage != "lowering":
            advice = "It fails with nothing delegated too. Check the runner."
            break
        if not culprits:
            culprits = _failing_kernel(job, method, failure)
            builds += len(culprits)
        if not culprits:
            # The search lowers as the user does, so it meets the failure that the user met.
            failure = Failure(failed.stage, failed.said)
            culprits, more = first_failing(trials, failure, job.progress)
            builds += more
        doubts = [] if culprits else doubts
        named = [with_advice(replace(culprit, method=method)) for culprit in culprits]
        report = replace(Report.of_failure(failure), builds=builds, culprits=named, doubts=doubts)
        return Diagnosis(report, {})
    raise type(failed)(f"{failed}\n{advice}", failed.stage, failed.said) from failed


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
