"""One verdict from the user's calls and from those that ettap added to them.

The added calls can prove a fault, or leave a doubt. They never change a score or a loss.
"""

from dataclasses import replace

from ettap.calls.additions import AddedCalls
from ettap.report.ablation import Ablation
from ettap.report.report import Report
from ettap.report.types import Culprit, Verdict
from ettap.report.words import reasons

_BY_RANGE = ("precision", "quantization")
_ON_THE_ADDED = "On the calls that ettap added: "
_ONLY_ON_LARGE_VALUES = (
    "The outputs are wrong on the random values that ettap added, and right on smaller ones. "
    "Give real inputs, or run `ettap diagnose`, which can tell a fault from an overflow."
)


def vouches(report: Report) -> bool:
    """Whether it says that the program computes its graph, whatever quantization has lost."""
    return report.verdict == "healthy" or bool(report.loss and report.loss.is_faithful)


def shows_a_fault(added: Report, additions: AddedCalls) -> bool:
    """Random values that are too large for a number format say nothing against the program."""
    is_range = bool(added.culprits) and all(c.kind in _BY_RANGE for c in added.culprits)
    is_ettaps = additions.are_invented and is_range and added.failure is None
    return added.verdict == "faulty" and not is_ettaps


def with_added(report: Report, additions: AddedCalls, added: Report | None, method: str) -> Report:
    """`added` is the report on `additions.run` of one method, if there was a call to add."""
    doubts, notes = list(additions.lacks), _notes(additions)
    is_faulty = added is not None and shows_a_fault(added, additions)
    if added is not None:
        report = replace(report, builds=report.builds + added.builds)
        if is_faulty:
            report = _with_the_fault(report, additions, added, method)
        elif added.verdict != "healthy":
            said = [_ON_THE_ADDED + reason for reason in added.doubts or reasons(added)]
            # A doubt that the given calls have left is not said twice.
            is_new = vouches(report)
            (doubts if additions.are_needed else notes).extend(said if is_new else ())
    loss = report.loss
    if loss and (is_faulty or (doubts and loss.is_faithful)):
        loss = replace(loss, is_faithful=False if is_faulty else None)
    return replace(
        report,
        verdict="faulty" if is_faulty else _doubted(report.verdict, doubts),
        doubts=[*report.doubts, *doubts],
        notes=[*report.notes, *notes],
        loss=loss,
    )


def _doubted(verdict: Verdict, doubts: list[str]) -> Verdict:
    return "inconclusive" if doubts and verdict == "healthy" else verdict


def _with_the_fault(report: Report, additions: AddedCalls, added: Report, method: str) -> Report:
    def place(culprit: Culprit) -> tuple[str, str, str]:
        return culprit.method, culprit.module, culprit.node

    known = set(map(place, report.culprits))
    new = [
        _as_added(culprit, additions, is_crash=added.failure is not None)
        for culprit in added.culprits
        if place(culprit) not in known
        and not (additions.are_invented and culprit.kind in _BY_RANGE and not added.failure)
    ]
    causes = [replace(c, message=_ON_THE_ADDED + c.message) for c in added.causes]
    if report.verdict == "faulty" and not new and not vouches(report):
        return report
    wrong = {(row.method, row.name): row for row in report.rows if row.status == "wrong"}
    losses = {row.name: row.reference_sqnr for row in report.rows if row.method == method}
    rows = [
        wrong.get((method, row.name))
        or replace(row, call=row.call + additions.first, reference_sqnr=losses.get(row.name))
        for row in added.rows
    ]
    problems = (f"{problem}, on the calls that ettap added" for problem in added.outputs.problems)
    return replace(
        report,
        culprits=[*report.culprits, *new],
        causes=report.causes or causes,
        doubts=[*report.doubts, *(added.doubts if added.failure else ())],
        notes=[*report.notes, *(added.notes if added.failure else ())],
        rows=[] if added.failure else [*(r for r in report.rows if r.method != method), *rows],
        outputs=replace(
            report.outputs,
            sqnr=min(report.outputs.sqnr, added.outputs.sqnr),
            problems=report.outputs.problems or tuple(problems),
        ),
        failure=added.failure,
        calls=max(report.calls, additions.given + len(additions.calls)),
        trials=report.trials + added.trials,
    )


def _as_added(culprit: Culprit, additions: AddedCalls, *, is_crash: bool) -> Culprit:
    """A program that crashes does so in the last call."""
    index = len(additions.calls) - 1 if is_crash else max(0, culprit.call - len(additions.before))
    problem = f"{culprit.problem}, in a call that ettap added {additions.calls[index].purpose}"
    return replace(culprit, problem=problem, call=additions.given + index)


def _notes(additions: AddedCalls) -> list[str]:
    numbered = enumerate(additions.calls, additions.given)
    listed = "; ".join(f"call {number} {call.purpose}" for number, call in numbered)
    return [f"ettap added {listed}. Added calls count in no score or loss."] if listed else []


def ablation_with_added(
    found: Ablation, additions: AddedCalls, added: Ablation | None, smaller: Ablation | None = None
) -> Ablation:
    """`added` is the search on `additions.run`, and `smaller` the same on smaller random values."""
    doubts, notes = list(additions.lacks), (*found.notes, *_notes(additions))
    trials = sum(each.trials for each in (found, added, smaller) if each)
    if added and added.verdict == "faulty" and not (smaller and smaller.verdict == "healthy"):
        culprits = [
            replace(culprit, problem=f"{culprit.problem}, on the calls that ettap added")
            for culprit in added.culprits
        ]
        return replace(added, culprits=culprits, notes=notes, trials=trials, resumed=found.resumed)
    if added and added.verdict == "faulty":
        doubts.append(_ONLY_ON_LARGE_VALUES)
    elif added and additions.are_needed and found.verdict == "healthy":
        doubts += (_ON_THE_ADDED + doubt for doubt in added.doubts)
    verdict = _doubted(found.verdict, doubts)
    return replace(
        found, verdict=verdict, doubts=[*found.doubts, *doubts], notes=notes, trials=trials
    )
