"""The fix for a backend's faults: the fewest nodes off the delegate, and the check of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.fx import Node

from ettap.diagnosis.methods import diagnosed
from ettap.diagnosis.procedure import Diagnosis
from ettap.diagnosis.subgraphs import smallest_failing_part
from ettap.eager.interpreter import Interpreter
from ettap.errors import EttapError
from ettap.etrecord.facts import LoweredProgram
from ettap.fixing.cost import cost_of
from ettap.fixing.remedies import Plan, Remedy, narrower, remedies_for
from ettap.jobs.job import Job
from ettap.judge.failure import FailureEvidence, judge_failure
from ettap.measure.evidence import Run
from ettap.measure.overflow_regions import Region, overflow_regions
from ettap.measure.run import MeasuredRun
from ettap.model.mending import classes_of, digest_of_graph
from ettap.partitioner_wrappers.configuring import converter_of
from ettap.passes.graph.nodes import all_operators, module_of
from ettap.passes.graph.units import Unit
from ettap.passes.restore_quantization import edge_name
from ettap.report.fix import Cost, Fix
from ettap.report.fix_file import Change, FixFile, MethodFix
from ettap.report.report import Report
from ettap.report.words import decibels
from ettap.search.ablate import delegable_units, trials_of
from ettap.search.tables import tables_of

_MOST_ROUNDS = 8


@dataclass(frozen=True)
class _Attempt:
    """The diagnosis of the model with some remedies."""

    report: Report
    cost: Cost | None
    program: LoweredProgram | None = None
    """Untapped."""
    graph: Interpreter | None = None
    run: Run | None = None
    regions: Sequence[Region] = ()
    is_blocked: bool = False
    """Whether ettap could not diagnose it, so that nothing speaks for its remedies."""

    @staticmethod
    def of(job: Job, method: str, diagnosis: Diagnosis) -> "_Attempt":
        report, measured = diagnosis.report, diagnosis.measured.get(method)
        graph, run = (measured.graph, measured.run) if measured else (None, None)
        runs = [measured, diagnosis.added.get(method, (None, None))[1]]
        regions = next(filter(None, (_regions(report, each) for each in runs if each)), [])
        return _Attempt(report, cost_of(job, diagnosis), diagnosis.untapped, graph, run, regions)


def _regions(report: Report, measured: MeasuredRun) -> list[Region]:
    """If a culprit has overflowed in this run."""
    overflowing = {item.suspect.node for item in measured.measurements if item.overflows}
    culprits = (c for c in report.culprits if c.is_delegated and c.node in overflowing)
    names = {name for culprit in culprits for name in culprit.nodes}
    nodes = [node for node in measured.graph.operators if edge_name(node) in names]
    return overflow_regions(measured, nodes) if nodes else []


@dataclass(frozen=True)
class MendedMethod:
    """One method's fix, and its job with that fix in place."""

    job: Job
    """With the fix."""
    fix: Fix
    graph: Interpreter | None
    """Its edge graph, if it ran."""
    run: Run | None = None
    remedies: tuple[Remedy, ...] = ()


def not_built(how: str, error: EttapError) -> Report:
    """The report on a mended program that ettap could not make or run."""
    reason = f"ettap could not build and run the program {how}. {error}"
    return judge_failure(FailureEvidence(None, {"replay": reason}))


def fix_of_the_backend(
    job: Job, diagnosis: Diagnosis, given: list[Remedy] | None = None
) -> MendedMethod:
    """With `given` remedies, there is no search for any."""
    name = job.only_method("fix")[0]
    search = _Search(job, name, _Attempt.of(job, name, diagnosis))
    chosen = search.pared_down(search.enough()) if given is None else given
    before, after, plan = search.attempt([]), search.attempt(chosen), search.plan(chosen)

    kept_off = tuple(dict.fromkeys(map(module_of, plan.nodes)))
    needs: list[str] = []
    alone = (remedy.culprit for remedy in chosen if not remedy.regions)
    for culprit in filter(diagnosis.report.culprits.__contains__, alone):
        if search.has_settings:  # The search of the converter has found them.
            needs += culprit.needs * bool(kept_off)
            continue
        if culprit.is_delegated and diagnosis.report.failure is None:
            part = smallest_failing_part(job, diagnosis, culprit)
            needs += part.modules if part else ()
        needs += culprit.needs
    partitioners = plan.partitioners(job)
    verified = search.is_met(after.report) or after.report.verdict == "healthy"
    stored = {}
    if plan.change != Change():
        classes = classes_of(job.lowering.partitioners)
        stored[name] = MethodFix(
            digest_of_graph(search.trials.edge.graph_module), classes, plan.change
        )
    fix = Fix(
        verified=verified,
        partitioner=partitioners[0] if len(partitioners) == 1 else partitioners,
        quantizer=None,
        nodes=tuple(node.name for node in plan.nodes),
        modules=kept_off,
        in_float=tuple(str(place.module) for place in plan.change.uncompressed),
        compression=plan.change.compression,
        needs=tuple(module for module in dict.fromkeys(needs) if module not in kept_off),
        ranking=tuple(search.ranking),
        code=plan.code(job),
        before=before.report,
        after=after.report,
        cost_before=before.cost,
        cost_after=after.cost,
        in_fp32=tuple(dict.fromkeys(map(module_of, plan.in_fp32))),
        scalings=tuple(filter(None, (each.scaling for r in chosen for each in r.regions))),
        stopped=search.stopped,
        without_passes=plan.change.without_passes,
        cpu_only=plan.change.cpu_only,
        program=after.program if verified or after.report.verdict != "faulty" else None,
        _file=FixFile(verified, job.recorded.number or 1, stored),
    )
    return MendedMethod(plan.applied_to(job), fix, after.graph, after.run, tuple(chosen))


class _Search:
    """A search among remedies. Each attempt is a whole diagnosis."""

    def __init__(self, job: Job, method: str, first: _Attempt) -> None:
        self.ranking: list[tuple[str, float]] = []
        self._job, self._method, self.trials = job, method, trials_of(job, method)
        self.has_settings = any(map(converter_of, job.lowering.partitioners))
        self.stopped, self._round = "", "With the cures of the other methods"
        self._attempts = {frozenset[Remedy](): first}

    @cached_property
    def _graph(self) -> tuple[list[Node], list[Unit]]:
        edge = self.trials.edge
        return all_operators(edge.graph_module), [*tables_of(edge), *delegable_units(self.trials)]

    def plan(self, remedies: list[Remedy]) -> Plan:
        needs_graph = any(remedy.is_by_node for remedy in remedies)
        return Plan.of(remedies, *(self._graph if needs_graph else ([], [])))

    def attempt(self, remedies: list[Remedy]) -> _Attempt:
        if (key := frozenset(remedies)) not in self._attempts:
            options: Any = {**self._job.options, "progress": self._progress}
            job = self.plan(remedies).applied_to(replace(self._job, options=options))
            try:
                found = _Attempt.of(job, self._method, diagnosed(job))
            except EttapError as error:  # Portable kernels may lack what was kept off.
                found = _Attempt(not_built("with this change", error), None, is_blocked=True)
            self._attempts[key] = found
        return self._attempts[key]

    def _progress(self, step: str) -> None:
        outputs = [attempt.report.outputs for attempt in self._attempts.values()]
        scores = [each.score for each in outputs if each.score is not None]
        sqnr = max((each.sqnr for each in outputs if not math.isnan(each.sqnr)), default=math.nan)
        best = (
            f"{max(scores):.4g}" if scores else "none runs" if math.isnan(sqnr) else decibels(sqnr)
        )
        self._job.progress(f"{self._round}; best so far: {best}. {step}")

    def is_met(self, report: Report) -> bool:
        """Whether the user has said what is good enough, and this is."""
        score, criteria = report.outputs.score, self._job.criteria
        return criteria.min_score is not None and score is not None and not criteria.fails(score)

    def _is_enough(self, remedies: list[Remedy]) -> bool:
        attempt = self.attempt(remedies)
        is_sound = attempt.report.verdict != "faulty" and not attempt.is_blocked
        is_sound &= not (any(map(_is_a_loss, remedies)) and _loses_too_much(attempt.report))
        return self.is_met(attempt.report) or is_sound

    def _score(self, remedies: list[Remedy]) -> float:
        score = self.attempt(remedies).report.outputs.score
        return -math.inf if score is None or math.isnan(score) else score

    def enough(self) -> list[Remedy]:
        """One fault can hide another, so what is left is diagnosed again."""
        chosen: list[Remedy] = []
        for number in range(1, _MOST_ROUNDS + 1):
            report, regions = self.attempt(chosen).report, self.attempt(chosen).regions
            left = len(report.culprits)
            self._round = f"Round {number} of at most {_MOST_ROUNDS}, with {left} culprit(s) left"
            if not self._is_enough(chosen) and (dearer := self._dearer(chosen, report)) != chosen:
                chosen = dearer
                continue
            found = remedies_for(report, self._job.lowering.partitioners, regions)
            # The loss to compression is one for the whole model, whichever layer it is put down to.
            taken = [r for r in found if _is_a_loss(r) and any(map(_is_a_loss, chosen))]
            new = [remedy for remedy in found if remedy not in (*chosen, *taken)]
            if self._is_enough(chosen) or not new:
                break
            if report.outputs.score is None:
                chosen += new
                continue
            scores = {remedy: self._score([*chosen, remedy]) for remedy in new}
            new.sort(key=scores.__getitem__, reverse=True)
            if not self.ranking:
                self.ranking = [(remedy.culprit.module, scores[remedy]) for remedy in new]
            while new and not self._is_enough(chosen):
                chosen.append(new.pop(0))
        else:
            self.stopped = (
                f"It makes at most {_MOST_ROUNDS} rounds, and each has brought out another fault. "
                "`ettap ablate` looks for all that fail on the delegate."
            )
        return chosen

    def _dearer(self, chosen: list[Remedy], report: Report) -> list[Remedy]:
        """A remedy gives way to its fallback if its layer is still at fault, or nothing runs."""
        wrong = {module for culprit in report.culprits for module in culprit.modules}
        fails = (report.failure or self.attempt(chosen).is_blocked) and not report.culprits
        helps = (
            not _loses_too_much(report) if _is_a_loss(r) else r.culprit.module not in wrong
            for r in chosen
        )
        stays = (has_helped and not fails for has_helped in helps)
        pairs = zip(chosen, stays, strict=True)
        return list(dict.fromkeys(r if kept else r.fallback or r for r, kept in pairs))

    def pared_down(self, chosen: list[Remedy]) -> list[Remedy]:
        if not self._is_enough(chosen):
            return chosen
        for index, remedy in enumerate(all_cures := list(chosen)):
            self._round = (
                f"It is mended; seeing if less will do, with {len(all_cures) - index} cure(s) left"
            )
            others = [other for other in chosen if other is not remedy]
            units = self._graph[1] if remedy.is_by_node else []
            tries = [others] * bool(self.ranking) + [[*others, r] for r in narrower(remedy, units)]
            chosen = next(filter(self._is_enough, tries), chosen)
        return chosen


def _is_a_loss(remedy: Remedy) -> bool:
    return remedy.culprit.kind == "quantization"


def _loses_too_much(report: Report) -> bool:
    """Or may do so, if there are too few tokens to be sure."""
    found = report.language
    is_over = found is not None and found.max_kl is not None and found.kl > found.max_kl
    return is_over or any(culprit.kind == "quantization" for culprit in report.culprits)
