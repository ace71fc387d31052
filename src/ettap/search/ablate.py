"""The smallest set of nodes whose delegation breaks a model, found by lowering alone."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from ettap.backends import backend_for, backend_of
from ettap.errors import EttapError, Stage, StageError
from ettap.jobs.job import Job
from ettap.judge.ablation import OutputEvidence, judge_ablation
from ettap.judge.failure import FailureEvidence
from ettap.judge.wording import with_advice
from ettap.lowering.lowering import NoDelegate
from ettap.measure.layers import culprit_of
from ettap.passes.graph.nodes import all_operators, constant_nodes, module_of, op_name
from ettap.passes.graph.stretches import Stretch, is_layer, main_operator
from ettap.passes.graph.units import Unit, layers_in, units_of
from ettap.report.ablation import Ablation, OperatorCount
from ettap.report.types import Culprit, Failure
from ettap.search.bisection import smallest_failing
from ettap.search.crash import checks
from ettap.search.outcome import Outcome
from ettap.search.schedule import OutdatedJournalError, Schedule
from ettap.search.tables import in_place_of, table_at_fault
from ettap.search.trial import DEFAULT_TIMEOUT, Trials, negated

_MOST_CULPRITS = 8
_DISAGREES = "a worker lowers the model otherwise"
_NOT_REPLAYED = (
    "The export's own program goes wrong, and ettap's replay of it does not, so no layer can be "
    "searched for. The export may change a library in a way that a recording cannot hold."
)
_PROBLEMS = {
    "lowering": "makes lowering to {} fail",
    "load": "makes the program fail to load when it is on {}",
    "execute": "makes the program fail to execute when it is on {}",
    "wrong": "makes the outputs wrong when it is on {}",
}


def trials_of(job: Job, method: str) -> Trials:
    subject, limit = job.methods[method].subject, job.target.timeout or DEFAULT_TIMEOUT
    return Trials(
        subject.exported,
        method,
        subject.calls,
        job.lowering,
        job.target,
        job.criteria,
        limit,
        job.precision,
    )


def delegable_units(trials: Trials) -> list[Unit]:
    """The units of `trials.edge` that one of the partitioners would take."""
    edge, names = trials.edge, _owners(trials)
    constants = constant_nodes(edge.graph, edge.graph_signature)
    nodes = [n for n in all_operators(edge.graph_module) if n.name in names and n not in constants]
    return units_of(nodes, lambda node: trials.lowering.backend.fusion)


def _owners(trials: Trials) -> dict[str, str]:
    """The title of the backend that takes each node."""
    owners: dict[str, str] = {}
    for spec, names in trials.partitions:
        owners = dict.fromkeys(names, backend_for(spec.backend_id).title) | owners
    return owners


def ablation(
    schedule: Schedule, doubts_if_right: Sequence[str] = (), *, seen: FailureEvidence | None = None
) -> Ablation:
    """`seen` is of a failure of the whole model that this process has seen and checked."""
    units = delegable_units(schedule.trials)
    with contextlib.suppress(OutdatedJournalError):
        return _ablation(schedule, units, doubts_if_right, seen)
    return _ablation(schedule, units, doubts_if_right, seen)


def _whole_and_portable(
    search: "_Search", units: list[Unit], seen: Stage | None
) -> tuple[Outcome, Outcome]:
    """Workers are believed only if this process, which the user's would be like, agrees."""
    schedule, trials = search.schedule, search.schedule.trials
    whole, portable = search.outcomes([units, []])
    search.confirm(units)
    if _may_be_the_runner(trials, whole, portable):
        return whole, portable  # A further run would only take the runner's time.
    if whole.time_limit and portable.time_limit and seen is None:
        raise EttapError(
            f"No trial finishes within {whole.time_limit:g} s, even with nothing delegated. "
            "Raise the timeout."
        )
    if trials.lowered_here or whole.is_fatal or whole.kind == seen:
        return whole, portable
    own = trials.here(_DISAGREES)(_names(units))
    if own.kind == whole.kind:  # Either may have passed with a doubt.
        return whole if whole.message else own, portable
    trials.lowered_here = _DISAGREES
    schedule.journal.forget()
    if own.kind == "passed":
        own = Outcome("passed", f"One of two trials of the whole model failed: {whole.message}")
    schedule.journal.add(_names(units), own)
    (portable,) = search.outcomes([[]])
    return own, portable


def _may_be_the_runner(trials: Trials, whole: Outcome, portable: Outcome) -> bool:
    is_running = trials.target.may_lack_kernels and whole.kind in checks.RUNNING
    return is_running and portable.kind not in ("passed", "wrong")


def _evidence(
    trials: Trials, whole: Outcome, portable: Outcome, seen: FailureEvidence | None
) -> FailureEvidence | None:
    """None if the whole model gives outputs."""
    if whole.kind == "passed" or whole.kind == "wrong":
        return None
    failure = Failure(whole.kind, whole.message)
    if _may_be_the_runner(trials, whole, portable):
        lack = f"{whole.message}\nIt fails with nothing delegated too. Check the runner."
        return FailureEvidence(failure, {"installed": lack})
    if seen and seen.failure and seen.failure.stage == whole.kind:
        return replace(seen, failure=failure)
    if unlike := checks.unlike_the_command(trials, whole, checks.own_outcome(trials)):
        return FailureEvidence(failure, {"replay": unlike})
    return checks.of_an_untapped_failure(trials, failure)


def _ablation(
    schedule: Schedule,
    units: list[Unit],
    doubts_if_right: Sequence[str],
    seen: FailureEvidence | None,
) -> Ablation:
    trials, journal = schedule.trials, schedule.journal
    evidence = _searched(_Search(schedule), units, doubts_if_right, seen)
    counts = _counts(trials.edge, units)
    return judge_ablation(evidence, counts, len(journal), journal.resumed, trials.is_simulated)


def _searched(
    search: "_Search",
    units: list[Unit],
    doubts_if_right: Sequence[str],
    seen: FailureEvidence | None,
) -> OutputEvidence | FailureEvidence:
    trials = search.schedule.trials
    for spec, _ in trials.partitions if seen is None else ():  # It has nothing but runs to go by.
        trials.target.require(backend_for(spec.backend_id))
    if (known := checks.before_any_build(trials)).is_explained_away:
        return known
    whole, portable = _whole_and_portable(
        search, units, seen.failure.stage if seen and seen.failure else None
    )
    if whole.kind == "passed":
        made = trials.lowering.own_build
        failed = Outcome(made.stage, made.said) if isinstance(made, StageError) else None
        own = failed or checks.own_outcome(trials) or whole
        problem = "" if own.kind == "passed" else own.message
        said = [_NOT_REPLAYED] if problem else [whole.message, *doubts_if_right]
        return OutputEvidence(problem * (own.kind == "wrong"), doubts=tuple(filter(None, said)))
    if (evidence := _evidence(trials, whole, portable, seen)) is None:
        return OutputEvidence(whole.message, *_culprits(search, units, whole, portable))
    if evidence.needs_no_search:
        return evidence
    culprits, doubts = _culprits(search, units, whole, portable)
    return replace(evidence, culprits=culprits, doubts=doubts)


def _culprits(
    search: "_Search", units: list[Unit], whole: Outcome, portable: Outcome
) -> tuple[tuple[Culprit, ...], tuple[str, ...]]:
    """The culprits of what goes wrong in `whole`, and why there may be more."""
    if whole.kind == portable.kind:
        search.confirm([])
        return (), (f"It fails with nothing delegated too: {portable.message}",)
    culprits, doubts, left = list[Culprit](), list[str](), units
    while search.fail([left], whole)[0]:
        if len(culprits) == _MOST_CULPRITS:
            doubts.append(f"The search stopped at {_MOST_CULPRITS} culprits; there are more.")
            break
        failing = search.smallest(left, whole)
        # A unit may be needed only because portable kernels fail on it in another way.
        others = ([other for other in failing if other is not unit] for unit in failing[::-1])
        rest = next((s for s in others if search.passes(s, whole)), None)
        if rest is None:
            doubts.append(
                "No layer can be named, since portable kernels cannot stand in for the "
                f"delegate: {portable.message}"
            )
            break
        search.confirm(failing, rest)
        guilty = next(unit for unit in failing if unit not in rest)
        (outcome,) = search.outcomes([failing])
        company = "with only what it needs" if rest else "alone"
        witness = f"delegated {company} it does this, and on portable kernels it does not"
        culprit = culprit_on_a_backend(search.schedule.trials, guilty, outcome, witness, rest)
        if table := search.table_at_fault(failing, whole):
            culprits.append(in_place_of(culprit, table))
            search = search.without([table])
            search.confirm(failing)
        else:
            culprits.append(culprit)
            left = [unit for unit in left if unit is not guilty]
    search.confirm(left)
    return tuple(culprits), tuple(doubts)


@dataclass(frozen=True)
class _Search:
    """The trials of one ablation, by sets of units."""

    schedule: Schedule
    tables_off: tuple[Unit, ...] = ()
    """In every trial."""

    def without(self, tables: Sequence[Unit]) -> "_Search":
        return replace(self, tables_off=(*self.tables_off, *tables))

    def _trial_of(self, units: Sequence[Unit]) -> set[str]:
        return _names(units) | negated(self.tables_off)

    def outcomes(self, sets: Sequence[Sequence[Unit]]) -> list[Outcome]:
        return self.schedule.outcomes(list(map(self._trial_of, sets)))

    def confirm(self, *sets: Sequence[Unit]) -> None:
        for units in sets:
            self.schedule.confirm(self._trial_of(units))

    def fail(self, sets: Sequence[Sequence[Unit]], like: Outcome) -> list[bool]:
        return [outcome.kind == like.kind for outcome in self.outcomes(sets)]

    def passes(self, units: Sequence[Unit], whole: Outcome) -> bool:
        """What could not be simulated has lowered, but need not be right."""
        (outcome,) = self.outcomes([units])
        return outcome.kind == "passed" and (whole.kind == "lowering" or not outcome.is_unknown)

    def smallest(self, units: list[Unit], like: Outcome) -> list[Unit]:
        """First over the types of operator, then over the units of those that are left."""
        kinds = [op_name(main_operator(unit)) for unit in units]

        def having(ops: Sequence[str]) -> list[Unit]:
            return [unit for unit, kind in zip(units, kinds, strict=True) if kind in ops]

        width = self.schedule.width
        ops = smallest_failing(
            list(dict.fromkeys(kinds)), lambda sets: self.fail(list(map(having, sets)), like), width
        )
        return smallest_failing(having(ops), lambda sets: self.fail(sets, like), width)

    def table_at_fault(self, failing: list[Unit], like: Outcome) -> Unit | None:
        def passes_without(tables: list[Unit]) -> bool:
            return self.without(tables).passes(failing, like)

        return table_at_fault(self.schedule.trials.edge, failing, passes_without)


def _names(units: Sequence[Unit]) -> set[str]:
    return {node.name for unit in units for node in unit}


def culprit_on_a_backend(
    trials: Trials, unit: Unit, outcome: Outcome, witness: str, needed: Sequence[Unit] = ()
) -> Culprit:
    """`outcome` is what delegating it has, together with `needed`."""
    problem = _PROBLEMS[outcome.kind].format(_backends_at_fault(trials, unit, outcome, needed))
    culprit = culprit_of(
        Stretch.of(unit), "backend", problem, witness=witness, effect=outcome.effect
    )
    others = (module_of(node) for other in needed for node in layers_in(other))
    return replace(with_advice(culprit), method=trials.method, needs=tuple(dict.fromkeys(others)))


def _backends_at_fault(trials: Trials, unit: Unit, outcome: Outcome, needed: Sequence[Unit]) -> str:
    """The one that takes the unit, unless it is right when the other partitioners take no step."""
    owner, lowering = _owners(trials)[unit[0].name], trials.lowering
    titles = [backend_of(each).title for each in lowering.partitioners]
    if set(titles) == {owner} or owner not in titles:
        return owner
    pairs = zip(lowering.partitioners, titles, strict=True)
    own = [each if title == owner else NoDelegate() for each, title in pairs]
    alone = replace(trials, lowering=replace(lowering, partitioners=own))
    vars(alone).update(edge=trials.edge, arithmetic=trials.arithmetic)
    alone.other_arithmetic = trials.other_arithmetic
    if alone(_names([unit, *needed])).kind == outcome.kind:
        return owner
    return f"{owner} in one program with {' and '.join(sorted(set(titles) - {owner}))}"


def _counts(edge: ExportedProgram, units: Sequence[Unit]) -> dict[str, OperatorCount]:
    constants = constant_nodes(edge.graph, edge.graph_signature)
    layers = (n for n in all_operators(edge.graph_module) if is_layer(n) and n not in constants)
    total = Counter(map(op_name, layers))
    delegated = Counter(op_name(node) for unit in units for node in unit)
    return {name: OperatorCount(count, delegated[name]) for name, count in total.most_common()}
