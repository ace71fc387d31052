"""Diagnosing and ablating once more, on the calls that ettap adds where the given ones are blind.

They get a job of their own, without the user's criteria, float model, prompt and shipped file.
"""

from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from ettap.calls.additions import AddedCalls
from ettap.calls.choose import additions_for, placeholders_of
from ettap.diagnosis.converter_origin import with_origins
from ettap.diagnosis.failures import diagnosis_of
from ettap.diagnosis.procedure import Diagnosis, examine_again
from ettap.errors import EttapError, RunError, first_line
from ettap.jobs.job import Job, Method
from ettap.judge.added import ablation_with_added, shows_a_fault, vouches, with_added
from ettap.judge.failure import undecided
from ettap.model.criteria import Criteria
from ettap.report.ablation import Ablation
from ettap.report.report import Report
from ettap.search.ablate import ablation, trials_of
from ettap.search.schedule import scheduled
from ettap.targets.session import Session


def with_added_calls(job: Job, first: Diagnosis) -> Diagnosis:
    """`first` is the diagnosis on the given calls. Its builds are used again."""
    report, runs = first.report, {}
    for name, measured in first.measured.items():
        method, edge = job.methods[name], measured.graph.program
        if report.failure or not _could_tell_more(first.report, method):
            continue
        additions, added = _diagnosed(job, first, name, additions_for(method, edge))
        if added and vouches(first.report) and _may_be_too_large(additions, added.report):
            smaller = additions_for(method, edge, are_small=True)
            if smaller.are_invented:
                report = replace(report, builds=report.builds + added.report.builds)
                additions, added = _diagnosed(job, first, name, smaller)
        report = with_added(report, additions, added.report if added else None, name)
        if added:
            runs[name] = additions, added.measured.get(name)
    return replace(first, report=report, builder=None, added=runs)


def _could_tell_more(report: Report, method: Method) -> bool:
    """A fault that real inputs have shown needs no more calls. A loss to quantization does."""
    if report.verdict != "faulty" or vouches(report):
        return True
    return any(each.proves_nothing for each in placeholders_of(method))


def _may_be_too_large(additions: AddedCalls, added: Report) -> bool:
    """Whether random values have left a doubt, which smaller ones may not."""
    is_settled = added.verdict == "healthy" or shows_a_fault(added, additions)
    return additions.are_invented and not is_settled


def _job_on(job: Job, name: str, additions: AddedCalls) -> Job:
    own = job.methods[name].with_calls(additions.run)
    scheme = own.scheme if additions.are_invented else None
    method = replace(
        own, scheme=scheme, float_model=None, prompt=None, doubts=(), notes=(), module_run=None
    )
    options: Any = {**job.options, "shipped": None, "device_outputs": None}
    return replace(
        job, methods={name: method}, criteria=Criteria(), options=options, notes=[], builds=0
    )


def _diagnosed(
    job: Job, first: Diagnosis, name: str, additions: AddedCalls
) -> tuple[AddedCalls, Diagnosis | None]:
    """If the program fails at a call, the additions that are returned end with that one."""
    if not additions.calls:
        return additions, None
    job.progress("Making the calls that the given ones lack")
    own = _job_on(job, name, additions)
    try:
        return additions, with_origins(own, replace(examine_again(first, own), builder=None))
    except EttapError as error:
        failed = error
    # A runner may take fewer calls or sizes than the program, and a larger call needs more time.
    if isinstance(failed, RunError) and not (job.target.runner or job.target.timeout):
        try:
            if failing := _up_to_the_failure(job, first, name, additions):
                own = _job_on(job, name, failing)
                return failing, with_origins(own, replace(diagnosis_of(own), builder=None))
        except EttapError as error:
            failed = error
    doubt = f"They could not be made ({first_line(failed)}). Give such calls yourself."
    return additions, Diagnosis(undecided(doubt), {})


def _up_to_the_failure(
    job: Job, first: Diagnosis, name: str, additions: AddedCalls
) -> AddedCalls | None:
    """None if the program runs them all when it has no taps."""
    assert first.builder is not None
    graph = first.measured[name].graph.program
    with Session(first.builder.untapped, name, job.target, graph=graph) as session:
        for index, call in enumerate(additions.calls):
            calls = additions.calls[: index + 1] if additions.before else (call,)
            try:
                session.call((part := replace(additions, calls=calls)).run)
            except RunError:
                return part
    return None


def ablated_with_added_calls(
    job: Job, found: Ablation, edge: ExportedProgram, **means: Any
) -> Ablation:
    """`found` is the search on the given calls, whose journal these searches leave alone.

    `edge` is the method's edge graph, and `means` are the executor and the workers.
    """
    if found.verdict == "faulty":
        return found
    name, method = job.only_method("ablate")

    def searched(additions: AddedCalls) -> Ablation | None:
        if not additions.calls:
            return None
        trials = trials_of(_job_on(job, name, additions), name)
        with scheduled(
            trials, job.progress, journal=job.options.get("cache", True), **means
        ) as schedule:
            return ablation(schedule)

    added, smaller = searched(additions := additions_for(method, edge)), None
    if added and added.verdict == "faulty" and additions.are_invented and not added.failure:
        smaller = searched(additions_for(method, edge, are_small=True))
    return ablation_with_added(found, additions, added, smaller)
