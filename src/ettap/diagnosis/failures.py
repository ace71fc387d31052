"""A diagnosis that goes on by searching where there is no run to tap."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace

from ettap.diagnosis.procedure import Diagnosis, examine
from ettap.errors import NotSimulatedError, StageError
from ettap.jobs.job import Job
from ettap.judge.failure import FailureEvidence, judge_failure
from ettap.partitioner_wrappers.restricting import Restricting
from ettap.report.ablation import Ablation
from ettap.report.report import Report
from ettap.report.types import Culprit, Failure, OutputCheck
from ettap.search.ablate import ablation, trials_of
from ettap.search.crash import checks
from ettap.search.crash.clues import backends_frames, builder_of
from ettap.search.crash.missing import missing_operators
from ettap.search.crash.prefixes import first_failing
from ettap.search.crash.search import CrashSearch
from ettap.search.crash.sizes import unbounded_size
from ettap.search.outcome import Outcome, TrialError
from ettap.search.schedule import scheduled
from ettap.search.trial import Trials

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10
_NOT_ALL = (
    "The search stopped at the first layer that it proved to fail, and others may fail too. "
    "`ettap ablate` looks for all that fail on the delegate."
)
_ONLY_WITH_TAPS = (
    "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
)


def diagnosis_of(job: Job) -> Diagnosis:
    """Raises a `SetUpError` if a failure is that of the runtime, the toolchain or the taps."""
    for method in job.methods:
        if (known := checks.before_any_build(trials_of(job, method))).is_explained_away:
            return Diagnosis(replace(judge_failure(known), builds=0), {})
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
    of_the_taps = FailureEvidence(_failure(failed), {"taps": f"{failed}\n{_ONLY_WITH_TAPS}"})
    return _explained(job, failed, made) or Diagnosis(judge_failure(of_the_taps), {})


def _failure(error: StageError) -> Failure:
    return Failure(error.stage, error.said)


def _explained(job: Job, failed: StageError, made: list[Outcome]) -> Diagnosis | None:
    """None if no method fails without taps. `made` gains each trial."""
    for method in job.methods:
        trials, start = replace(trials_of(job, method), made=made), time.monotonic()
        with contextlib.suppress(StageError):  # Made first, so that workers are sent it.
            trials.edge  # noqa: B018
        trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
        search = _of_a_replay if job.lowering.has_lowered else _searched
        if report := search(job, trials, failed):
            named = [replace(culprit, method=method) for culprit in report.culprits]
            builds = (builder.builds if (builder := builder_of(failed)) else 1) + len(made)
            report = replace(report, builds=builds, culprits=named, simulated=job.is_simulated)
            return Diagnosis(report, {})
    return None


def _of_a_replay(job: Job, trials: Trials, failed: StageError) -> Report | None:
    """The command has lowered the model, so a failure counts only if its own program has it."""
    own = checks.own_outcome(trials)
    if own.kind == failed.stage if own else failed.stage != "lowering":
        return _searched(job, trials, failed)
    job.progress("Lowering again without taps")
    replay = trials()
    unlike = checks.unlike_the_command(trials, replay, own)
    if own and (own.kind == "load" or own.kind == "execute"):
        if not unlike:
            return _searched(job, trials, StageError(own.message, own.kind))
        evidence = checks.of_the_set_up(trials, Failure(own.kind, own.message))
        doubt = f"No layer was searched for, since ettap's own replay fails at {replay.kind}."
        return judge_failure(
            replace(evidence, doubts=(doubt,)).with_checks({"replay": "", "taps": ""})
        )
    if unlike:
        return judge_failure(FailureEvidence(_failure(failed), {"replay": unlike}))
    if replay.kind == "load" or replay.kind == "execute":
        return _searched(job, trials, StageError(replay.message, replay.kind))
    return _of_wrong_outputs(_ablated(job, trials), failed) if replay.kind == "wrong" else None


def _searched(job: Job, trials: Trials, failed: StageError) -> Report | None:
    """None if nothing is wrong with this method when it has no taps."""
    job.progress(f"The program fails at {failed.stage}; checking the set-up")
    evidence = checks.of_the_set_up(trials, failure := _failure(failed))
    if evidence.is_explained_away:
        return judge_failure(evidence)
    # Each way out below has shown the failure without taps, in a build like the user's own.
    evidence = evidence.with_checks({"replay": "", "taps": ""})
    if cause := unbounded_size(trials.exported, trials.calls, failure):
        return judge_failure(replace(evidence, causes=(cause,)))

    job.progress(f"The program fails at {failed.stage}; searching for the layer")
    search = CrashSearch(job, trials, failed)

    @functools.cache
    def by_prefixes() -> Culprit | None:
        with contextlib.suppress(TrialError):  # A selector may match nothing in a part.
            return first_failing(trials, failed, job.progress)
        return None

    if not trials.has_edge:  # No backend has seen the model.
        return judge_failure(replace(evidence, culprits=tuple(filter(None, [by_prefixes()]))))
    if culprit := _first_proved(trials, search, failed, by_prefixes):
        return judge_failure(replace(evidence, culprits=(culprit,), notes=(_NOT_ALL,)))

    found = _ablated(job, trials, evidence)
    if found.failure is None:
        return _of_wrong_outputs(found, failed)
    if found.culprits:
        evidence = replace(evidence, failure=found.failure, culprits=tuple(found.culprits))
    # These searches lower as the user does, so they meet the failure that the user met.
    elif culprit := search.kernel_of_the_whole() or by_prefixes():
        return judge_failure(replace(evidence, culprits=(culprit,)))
    return judge_failure(replace(evidence, doubts=tuple(found.doubts)))


def _ablated(job: Job, trials: Trials, seen: FailureEvidence | None = None) -> Ablation:
    with scheduled(trials, job.progress) as schedule:
        return ablation(schedule, seen=seen)


def _of_wrong_outputs(found: Ablation, failed: StageError) -> Report | None:
    """Only the tapped program fails, but the other may still give wrong outputs."""
    if found.verdict != "faulty":
        return None
    problem = found.message.removeprefix("The outputs ").removesuffix(".")
    return replace(
        Report.of_failure(None),
        culprits=found.culprits,
        doubts=found.doubts,
        outputs=OutputCheck(math.nan, (problem,)),
        notes=[f"With taps it fails at {failed.stage}, so the layer was searched for without."],
    )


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
        is_missing = missing_operators(failed.said) and not backends_frames(failed)
        if not (is_missing or search.is_outside_the_delegates) and (
            culprit := search.delegated_culprit()
        ):
            return culprit
        if trials.target.runner and failed.stage != "lowering":
            return None  # The runner may be at fault.
        if is_missing or (search.is_outside_the_delegates and search.fails_undelegated()):
            return search.kernel() or (None if failed.stage == "execute" else by_prefixes())
    return None
