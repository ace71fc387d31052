"""The smallest set of nodes whose delegation breaks a model, found by lowering alone."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from ettap.backends import backend_for
from ettap.devtools.build.job import Job
from ettap.devtools.diagnose.search import smallest_failing
from ettap.devtools.judge.wording import with_advice
from ettap.devtools.measure.layers import culprit_of
from ettap.devtools.reduce.child import Outcome
from ettap.devtools.reduce.schedule import Outdated, Schedule
from ettap.devtools.reduce.trial import DEFAULT_TIMEOUT, Trials
from ettap.devtools.report.ablation import Ablation, OperatorCount
from ettap.devtools.report.types import Culprit, Failure
from ettap.devtools.run.probes import fails_anything
from ettap.errors import EttapError, RunError, Stage
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.passes.graph.nodes import all_operators, constant_nodes, module_of, op_name
from ettap.passes.graph.stretches import Stretch, is_layer, main_operator
from ettap.passes.graph.units import Unit, layers_in, units_of

_MOST_CULPRITS = 8
_RUNNING, _RAN = ("load", "execute"), ("passed", "wrong")
_DISAGREES = "a worker lowers the model otherwise"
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
    schedule: Schedule, doubts_if_right: Sequence[str] = (), *, seen: Stage | None = None
) -> Ablation:
    """`seen` is where this process has seen the whole model fail, if it has."""
    units = delegable_units(schedule.trials)
    with contextlib.suppress(Outdated):
        return _ablation(schedule, units, doubts_if_right, seen)
    return _ablation(schedule, units, doubts_if_right, seen)


def _whole_and_portable(
    search: "_Search", units: list[Unit], seen: Stage | None
) -> tuple[Outcome, Outcome]:
    """Workers are believed only if this process, which the user's would be like, agrees."""
    schedule, trials = search.schedule, search.schedule.trials
    whole, portable = search.outcomes([units, []])
    search.confirm(units)
    _check_the_runner(trials, whole, portable)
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
    _check_the_runner(trials, own, portable)
    return own, portable


def _check_the_runner(trials: Trials, whole: Outcome, portable: Outcome) -> None:
    """No layer is blamed for one that cannot run anything."""
    if not trials.target.runner or whole.kind not in _RUNNING:
        return
    if portable.kind not in _RAN:
        raise RunError(f"{whole.message}\nIt fails with nothing delegated too. Check the runner.")
    if runs_nothing(trials):
        raise RunError(
            f"{whole.message}\nA single delegated sum fails too. Check that the runner has "
            f"{trials.lowering.backend.title}, and that the program is for this chip and driver. "
            f"{trials.target.device}".rstrip()
        )


def runs_nothing(trials: Trials) -> bool:
    """Whether there is a runner, and it fails even on a single delegated sum."""
    if not trials.target.runner:
        return False
    inners = list(map(unwrapped, trials.lowering.partitioners))
    fails = fails_anything(trials.target, trials.lowering.backend, inners)
    trials.made.append(Outcome("execute" if fails else "passed"))
    return fails


def _ablation(
    schedule: Schedule,
    units: list[Unit],
    doubts_if_right: Sequence[str],
    seen: Stage | None,
) -> Ablation:
    trials, search = schedule.trials, _Search(schedule)
    whole, portable = _whole_and_portable(search, units, seen)
    culprits: list[Culprit] = []
    doubts = [whole.message, *doubts_if_right] if whole.kind == "passed" else []
    doubts = list(filter(None, doubts))
    if whole.kind == portable.kind != "passed":
        search.confirm([])
        doubts.append(f"It fails with nothing delegated too: {portable.message}")
    elif whole.kind != "passed":
        left = units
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
            culprits.append(culprit_on_a_backend(trials, guilty, whole.kind, rest))
            left = [unit for unit in left if unit is not guilty]
        search.confirm(left)
    return Ablation(
        verdict="faulty" if whole.kind != "passed" else "inconclusive" if doubts else "healthy",
        counts=_counts(trials.edge, units),
        culprits=culprits,
        failure=None if whole.kind in ("passed", "wrong") else Failure(whole.kind, whole.message),
        message="" if whole.kind == "passed" else whole.message,
        doubts=doubts,
        trials=len(schedule.journal),
        resumed=schedule.journal.resumed,
        simulated=trials.is_simulated,
    )


@dataclass(frozen=True)
class _Search:
    schedule: Schedule

    def outcomes(self, sets: Sequence[Sequence[Unit]]) -> list[Outcome]:
        return self.schedule.outcomes(list(map(_names, sets)))

    def confirm(self, *sets: Sequence[Unit]) -> None:
        for units in sets:
            self.schedule.confirm(_names(units))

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


def _names(units: Sequence[Unit]) -> set[str]:
    return {node.name for unit in units for node in unit}


def culprit_on_a_backend(
    trials: Trials, unit: Unit, kind: str, needed: Sequence[Unit] = ()
) -> Culprit:
    """`kind` is that of the outcome which delegating it has, together with `needed`."""
    problem = _PROBLEMS[kind].format(_owners(trials)[unit[0].name])
    culprit = with_advice(culprit_of(Stretch.of(unit), "backend", problem))
    others = (module_of(node) for other in needed for node in layers_in(other))
    return replace(culprit, method=trials.method, needs=tuple(dict.fromkeys(others)))


def _counts(edge: ExportedProgram, units: Sequence[Unit]) -> dict[str, OperatorCount]:
    constants = constant_nodes(edge.graph, edge.graph_signature)
    layers = (n for n in all_operators(edge.graph_module) if is_layer(n) and n not in constants)
    total = Counter(map(op_name, layers))
    delegated = Counter(op_name(node) for unit in units for node in unit)
    return {name: OperatorCount(count, delegated[name]) for name, count in total.most_common()}
