"""The diagnosis of one method, with the search for the layer where there is no run to tap."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import replace

from ettap.diagnosis.procedure import Diagnosis, examine
from ettap.errors import CannotLowerError, NotSimulatedError, RunError, StageError
from ettap.etrecord.plans import plan_of
from ettap.jobs.builder import Builder
from ettap.jobs.job import Job
from ettap.judge.ablation import report_without_taps
from ettap.judge.failure import FailureEvidence, judge_failure, undecided
from ettap.lowering.tapped import TapRequest
from ettap.partitioner_wrappers.restricting import Restricting
from ettap.passes.graph.nodes import module_of, op_name
from ettap.report.ablation import Ablation
from ettap.report.report import Report
from ettap.report.types import Culprit, Failure
from ettap.report.words import name_of, some_of
from ettap.search.ablate import ablation, trials_of
from ettap.search.crash import checks
from ettap.search.crash.missing import missing_operators
from ettap.search.crash.prefixes import first_failing
from ettap.search.crash.search import CrashSearch
from ettap.search.outcome import TrialError
from ettap.search.refused_taps import refused_taps
from ettap.search.schedule import scheduled
from ettap.search.trial import Trials
from ettap.targets.session import Session

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10
_NOT_ALL = (
    "The search stopped at the first layer that it proved to fail, and others may fail too. "
    "`ettap ablate` looks for all that fail on the delegate."
)
_NO_ABLATION = "Further builds would search for a fault without taps."
_ONLY_WITH_TAPS = (
    "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
)


def diagnosis_of(job: Job, earlier: Builder | None = None) -> Diagnosis:
    """Of one method. `earlier` has its builds, from a diagnosis on another target.

    Raises a `SetUpError` if a failure is that of the runtime, the toolchain or the taps.
    """
    builder = earlier.for_another_job(job) if earlier else Builder(job)
    trials, own = trials_of(job, builder.method), job.lowering.own_build
    builder.builds = job.builds if own else 0

    def counted(report: Report) -> Diagnosis:
        builds = builder.builds + len(trials.made)
        culprits = [replace(culprit, method=builder.method) for culprit in report.culprits]
        return Diagnosis(
            replace(report, builds=builds, culprits=culprits, simulated=job.is_simulated), {}
        )

    if (known := checks.before_any_build(trials)).is_explained_away:
        return counted(judge_failure(known))
    # No build is tried in this process then, which it might take down.
    if (failed := _own_failure(job, trials)) and (report := _explained(builder, trials, failed)):
        return counted(report)
    builder.builds += len(trials.made)
    trials.made.clear()
    try:
        return examine(builder)
    except NotSimulatedError as error:
        return counted(undecided(str(error)))
    except StageError as error:
        failed = error
    if report := _explained(builder, trials, failed):
        return counted(report)
    is_wrong = any(outcome.kind == "wrong" for outcome in trials.made)
    if diagnosis := _without_the_refused_taps(builder, trials, failed):
        return diagnosis
    if is_wrong and (report := report_without_taps(_ablated(job, trials), failed.stage)):
        return counted(report)
    of_the_taps = FailureEvidence(_failure(failed), {"taps": f"{failed}\n{_ONLY_WITH_TAPS}"})
    return counted(judge_failure(of_the_taps))


def _without_the_refused_taps(
    builder: Builder, trials: Trials, failed: StageError
) -> Diagnosis | None:
    job = builder.job
    request = TapRequest(job.taps, job.tap_budget)
    with contextlib.suppress(StageError, TrialError):
        if refused := refused_taps(trials, request, failed.said, job.progress):
            places = dict.fromkeys(f"{op_name(n)} in {name_of(module_of(n))}" for n in refused)
            note = (
                f"With a tap on {some_of(list(places))} the program fails at {failed.stage}, so "
                f"{len(refused)} tap(s) were left out."
            )
            builder.job = replace(job, notes=[*job.notes, note])
            builder.builds += len(trials.made)
            trials.made.clear()
            builder.leave_out(frozenset(node.name for node in refused))
            return examine(builder)
    return None


def _own_failure(job: Job, trials: Trials) -> StageError | None:
    """Of the user's own program. It is run first only where that is cheap, and spares a build."""
    own = job.lowering.own_build
    if own is None or isinstance(own, StageError):
        return own
    if job.recorded.tapped or job.target.runner or job.is_simulated:
        return None
    if job.target.lack_for(plan_of(own.executorch_program, trials.method)):
        return None
    try:
        with Session(own, trials.method, job.target, graph=trials.exported) as session:
            session.call(trials.calls)
    except RunError as error:
        return error
    return None


def _failure(error: StageError) -> Failure:
    return Failure(error.stage, error.said)


def _explained(builder: Builder, trials: Trials, failed: StageError) -> Report | None:
    """None if the method does not fail without taps."""
    start = time.monotonic()
    with contextlib.suppress(StageError, CannotLowerError):  # Now, so that workers are sent it.
        trials.edge  # noqa: B018
    trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
    return (_of_a_replay if trials.lowering.has_lowered else _searched)(builder, trials, failed)


def _of_a_replay(builder: Builder, trials: Trials, failed: StageError) -> Report | None:
    """The model has lowered, so a failure counts only if its own program has it."""
    job, own = builder.job, checks.own_outcome(trials)
    if own.kind == failed.stage if own else failed.stage != "lowering":
        return _searched(builder, trials, failed)
    if trials.lowering.obstacle:
        return undecided(
            f"With taps it fails at {failed.stage}. {_NO_ABLATION} {trials.lowering.obstacle}"
        )
    job.progress("Lowering again without taps")
    replay = trials()
    unlike = checks.unlike_the_command(trials, replay, own)
    if own and (own.kind == "load" or own.kind == "execute"):
        if not unlike:
            return _searched(builder, trials, StageError(own.message, own.kind))
        evidence = checks.of_an_untapped_failure(trials, Failure(own.kind, own.message))
        doubt = f"No layer was searched for, since ettap's own replay fails at {replay.kind}."
        return judge_failure(replace(evidence, doubts=(doubt,)))
    if unlike:
        return judge_failure(FailureEvidence(_failure(failed), {"replay": unlike}))
    if replay.kind == "load" or replay.kind == "execute":
        return _searched(builder, trials, StageError(replay.message, replay.kind))
    return None


def _searched(builder: Builder, trials: Trials, failed: StageError) -> Report | None:
    """None if nothing is wrong with this method when it has no taps."""
    (job := builder.job).progress(f"The program fails at {failed.stage}; checking the set-up")
    # Each way out below that blames a layer has shown the failure without taps.
    if (evidence := checks.of_an_untapped_failure(trials, _failure(failed))).needs_no_search:
        return judge_failure(evidence)

    job.progress(f"The program fails at {failed.stage}; searching for the layer")
    search = CrashSearch(builder, trials, failed)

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
        return report_without_taps(found, failed.stage)
    if found.culprits:
        evidence = replace(evidence, failure=found.failure, culprits=tuple(found.culprits))
    # These searches lower as the user does, so they meet the failure that the user met.
    elif culprit := search.kernel_of_the_whole() or by_prefixes():
        return judge_failure(replace(evidence, culprits=(culprit,)))
    return judge_failure(replace(evidence, doubts=tuple(found.doubts)))


def _ablated(job: Job, trials: Trials, seen: FailureEvidence | None = None) -> Ablation:
    with scheduled(trials, job.progress) as schedule:
        return ablation(schedule, seen=seen)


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
        is_missing = missing_operators(failed.said) and not (
            failed.site and failed.site.is_in_a_backend
        )
        if not (is_missing or search.is_outside_the_delegates) and (
            culprit := search.delegated_culprit()
        ):
            return culprit
        if trials.target.may_lack_kernels and failed.stage != "lowering":
            return None  # The runner may be at fault.
        if is_missing or (search.is_outside_the_delegates and search.fails_undelegated()):
            return search.kernel() or (None if failed.stage == "execute" else by_prefixes())
    return None
