"""One diagnosis of a job whose methods are built apart."""

from dataclasses import replace

from ettap.backends import backend_of
from ettap.diagnosis.added_calls import with_added_calls
from ettap.diagnosis.converter_origin import with_origins
from ettap.diagnosis.failures import diagnosis_of
from ettap.diagnosis.in_turn import with_methods_in_turn
from ettap.diagnosis.procedure import Diagnosis
from ettap.diagnosis.screening import with_the_worst_calls
from ettap.errors import NoRuntimeError, StageError
from ettap.jobs.job import Job
from ettap.judge.cores import across_cores, worst_core
from ettap.judge.failure import QUESTIONS, FailureEvidence, judge_failure
from ettap.judge.verdict import VERDICTS, combined
from ettap.report.report import Report
from ettap.report.types import Failure

_NOT_AGAIN = (
    "The export's own lowering failed, but each method lowers when ettap makes it again. Suspect "
    "what they share, or a library of kernels that the command does not import."
)


def diagnosed(job: Job) -> Diagnosis:
    """Of several cores, the report is of all, and the measurements are of the worst."""
    found, builder = dict[str, Diagnosis](), None
    for core, target in job.target.cores or [("", job.target)]:
        own = replace(job, target=target, builds=0 if builder else job.builds)
        own, builder = with_the_worst_calls(own, builder)
        first = diagnosis_of(own, builder)
        found[core], builder = with_added_calls(own, with_origins(own, first)), first.builder
        found[core] = replace(found[core], calls=next(iter(own.methods.values())).subject.calls)
    if (lack := first.lack) and found[core].report.verdict != "faulty":
        used = map(backend_of, job.lowering.partitioners)
        if not any(backend.is_for_another_machine for backend in used):
            raise NoRuntimeError(f"{lack} No fault was found in what comes before it.")
    if not job.target.cores:
        return found[""]
    reports = {core: diagnosis.report for core, diagnosis in found.items()}
    return replace(found[worst_core(reports)], report=across_cores(reports))


def on_the_worst_core(job: Job) -> Job:
    """For a question about one fault."""
    if not job.target.cores:
        return job
    cores = joined(job, each_diagnosed(job)).report.cores
    worst = max(cores, key=lambda each: VERDICTS.index(each.verdict))
    return replace(job, target=dict(job.target.cores)[worst.core])


def each_diagnosed(job: Job) -> list[tuple[Job, Diagnosis]]:
    return [(part, diagnosed(part)) for part in job.apart()]


def joined(job: Job, parts: list[tuple[Job, Diagnosis]]) -> Diagnosis:
    report = joined_report(job, [(part, diagnosis.report) for part, diagnosis in parts])
    measured = {name: each for _, one in parts for name, each in one.measured.items()}
    edges = {name: each.graph.program for name, each in measured.items()}
    runs = {name: each.run for name, each in measured.items()}
    report = with_methods_in_turn(job, report, edges, runs, parts[0][1].untapped)
    return Diagnosis(with_own_failure(job, report), measured)


def joined_report(job: Job, parts: list[tuple[Job, Report]]) -> Report:
    if len(parts) == 1:
        return parts[0][1]
    return combined(
        {next(iter(part.methods)): report for part, report in parts}, job.builds, job.notes
    )


def with_own_failure(job: Job, report: Report) -> Report:
    """A lowering that was seen to fail is faulty, whatever ettap's own builds do."""
    if isinstance(own := job.lowering.own_build, StageError) and report.failure is None:
        # Each method has lowered, so nothing is missing, and the failure is the command's own.
        passed = dict.fromkeys(QUESTIONS, "")
        evidence = FailureEvidence(Failure(own.stage, own.said), passed, doubts=(_NOT_AGAIN,))
        return replace(judge_failure(evidence), builds=report.builds)
    return report
