"""A diagnosis that goes on by searching where there is no run to tap."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace

from ettap.devtools.build.job import Job
from ettap.devtools.diagnose.procedure import Diagnosis, examine
from ettap.devtools.judge.wording import with_advice
from ettap.devtools.reduce.ablate import ablation, trials_of
from ettap.devtools.reduce.child import Outcome, TrialError
from ettap.devtools.reduce.crash.clues import backends_frames, builder_of
from ettap.devtools.reduce.crash.prefixes import first_failing, lacks_an_operator
from ettap.devtools.reduce.crash.search import CrashSearch
from ettap.devtools.reduce.schedule import scheduled
from ettap.devtools.reduce.trial import Trials
from ettap.devtools.report.report import Report
from ettap.devtools.report.types import Culprit, Failure, OutputCheck
from ettap.errors import NotSimulatedError, StageError
from ettap.partitioner_wrappers.restricting import Restricting

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10
_NOT_ALL = (
    "The search stopped at the first layer that it proved to fail, and others may fail too. "
    "`ettap ablate` looks for all that fail on the delegate."
)


def diagnosis_of(job: Job) -> Diagnosis:
    """Raises the `StageError` after all if the fault may be the runner's, or that of the taps."""
    made: list[Outcome] = []
    own = job.lowering.own_build
    if isinstance(own, StageError) and (found := _explained(job, own, made)):
        return found  # No build is tried in this process, which it might take down.
    try:
        found = examine(job)
        return replace(found, report=replace(found.report, builds=found.report.builds + len(made)))
    except NotSimulatedError as error:
        unknown = replace(Report.of_failure(None), verdict="inconclusive", doubts=[str(error)])
        return Diagnosis(replace(unknown, simulated=True), {})
    except StageError as error:
        failed = error
    if found := _explained(job, failed, made):
        return found
    advice = "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
    raise _with(failed, advice) from failed


def _explained(job: Job, failed: StageError, made: list[Outcome]) -> Diagnosis | None:
    """`made` gains each trial."""
    for method in job.methods:
        job.progress(f"The program fails at {failed.stage}; searching for the layer")
        if report := _searched(job, replace(trials_of(job, method), made=made), failed):
            named = [with_advice(replace(culprit, method=method)) for culprit in report.culprits]
            builds = (builder.builds if (builder := builder_of(failed)) else 1) + len(made)
            report = replace(report, builds=builds, culprits=named, simulated=job.is_simulated)
            return Diagnosis(report, {})
    return None


def _with(error: StageError, advice: str) -> StageError:
    return type(error)(f"{error}\n{advice}", error.stage, error.said)


def _searched(job: Job, trials: Trials, failed: StageError) -> Report | None:
    """None if nothing is wrong with this method when it has no taps."""
    start, search = time.monotonic(), CrashSearch(job, trials, failed)
    as_met = Report.of_failure(Failure(failed.stage, failed.said))

    @functools.cache
    def by_prefixes() -> Culprit | None:
        with contextlib.suppress(TrialError):  # A selector may match nothing in a part.
            return first_failing(trials, failed, job.progress)
        return None

    try:
        trials.edge  # noqa: B018
    except StageError:  # No backend has seen the model.
        return replace(as_met, culprits=list(filter(None, [by_prefixes()])))
    trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
    if culprit := _first_proved(trials, search, failed, by_prefixes):
        return replace(as_met, culprits=[culprit], notes=[_NOT_ALL])

    with scheduled(trials, job.progress) as schedule:
        found = ablation(schedule, seen=failed.stage)
    if found.verdict != "faulty":
        return None
    report = Report.of_failure(found.failure)
    report = replace(report, culprits=found.culprits, doubts=found.doubts)
    if found.failure is None:
        note = f"With taps it fails at {failed.stage}, so the layer was searched for without."
        problem = found.message.removeprefix("The outputs ").removesuffix(".")
        return replace(report, outputs=OutputCheck(math.nan, (problem,)), notes=[note])
    if found.culprits:
        return report
    # These searches lower as the user does, so they meet the failure that the user met.
    if culprit := search.kernel_of_the_whole() or by_prefixes():
        return replace(as_met, culprits=[culprit])
    return replace(as_met, doubts=found.doubts)


def _first_proved(
    trials: Trials,
    search: CrashSearch,
    failed: StageError,
    by_prefixes: Callable[[], Culprit | None],
) -> Culprit | None:
    """In few builds, by following the error. None leaves the search to the ablation."""
    if any(isinstance(each, Restricting) for each in trials.lowering.partitioners):
        return None  # Keeping layers off has not cured it, so all that are left are wanted.
    with contextlib.suppress(TrialError):
        # Inside a backend, it is one of its own passes that has put the operator in.
        is_missing = lacks_an_operator(failed.said) and not backends_frames(failed)
        if not (is_missing or search.is_outside_the_delegates) and (
            culprit := search.delegated_culprit()
        ):
            return culprit
        if trials.target.runner and failed.stage != "lowering":
            return None  # The runner may be at fault.
        if is_missing or (search.is_outside_the_delegates and search.fails_undelegated()):
            return search.kernel() or (None if failed.stage == "execute" else by_prefixes())
    return None
