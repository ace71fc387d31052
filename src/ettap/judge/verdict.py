"""From evidence to a report. Both verdicts are proofs, and what has neither is "inconclusive".

Healthy: every planned check was made and passed, in every run every output and buffer write is
proved, and the outputs are near the reference. Faulty: a check has failed, or there is a culprit in
a run that is known to stand for the user's program. Less evidence never gives either verdict.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ettap.judge import language, shipped, wording
from ettap.judge.status import Proof, prove
from ettap.measure.evidence import CallEvidence, Check, Evidence, Run
from ettap.noise.constants import USELESS_DB
from ettap.report.report import Report
from ettap.report.types import (
    Cause,
    Continuation,
    Culprit,
    Fidelity,
    Loss,
    OutputCheck,
    OutputsOnCore,
    ProgramSummary,
    Verdict,
    by_harm,
)

VERDICTS: tuple[Verdict, ...] = ("healthy", "inconclusive", "faulty")
_SPOILED_BY_TAPS = (
    "The taps themselves make the outputs wrong; without taps they are right. The rows describe "
    "the tapped program only. Choose other taps with taps=."
)
_UNLIKE_THEIR_TAPS = (
    "differ from what their last layer put out ({}), so suspect a graph pass after partitioning, "
    "the memory plan or the runner"
)


def judge(evidence: Evidence) -> Report:
    """A pure function. Whether the backend is faithful is the verdict without the float model."""
    report = _judged(evidence)
    if evidence.loss is None:
        return report
    own = tuple(c for c in evidence.comparisons if c.check not in ("overflow", "shipped"))
    planned: dict[Check, int] = {**evidence.planned, "shipped": 0}
    alone = replace(evidence, planned=planned, loss=None, language=None)
    own = tuple(replace(c, problems=()) if c.check == "criteria" else c for c in own)
    verdict = _judged(replace(alone, comparisons=own)).verdict
    is_faithful = None if verdict == "inconclusive" else verdict == "healthy"
    return replace(report, loss=replace(evidence.loss, is_faithful=is_faithful))


def _judged(evidence: Evidence) -> Report:
    runs = [(run, prove(run)) for run in {id(run): run for run in evidence.runs}.values()]
    run, proof = max(runs, key=lambda pair: bool(pair[1].culprits), default=(None, Proof([], {})))
    earlier = [(stage, prove(stage)) for stage in (evidence.quantizer, evidence.passes) if stage]
    missing = _missing_checks(evidence)
    is_spoiled = any(found.spoiled_by_taps for found in evidence.comparisons)
    # Under a faulty memory plan, a layer does not read the value that its tap has shown.
    is_void = is_spoiled or any(c.check == "memory" and c.problems for c in evidence.comparisons)
    are_taps_true = not is_void and missing.keys().isdisjoint(("untapped", "memory"))

    blamed, problems = dict[tuple[int, str, str], Culprit](), list[str]()
    for number, stages in enumerate([runs * are_taps_true, *([stage] for stage in earlier)]):
        for stage in stages:
            culprits, wrong = faults(*stage, calls=evidence.calls)
            problems += (wording.of_the_stage(stage[0], problem) for problem in wrong)
            for culprit in culprits:  # Once, though it may show in every run.
                blamed.setdefault((number, culprit.module, culprit.node), culprit)
    culprits, causes = list(blamed.values()), list(_causes(evidence, proof))
    # What fails the user's criteria is put down to a loss only if all else is known to be right.
    is_all_else_right = (
        not (missing or causes)
        and all(
            len(each.calls) >= evidence.calls and p.has_no_suspect for each, p in runs + earlier
        )
        and not any(c.suspects and c.check != "criteria" for c in evidence.comparisons)
    )
    for found in evidence.comparisons:
        if found.problems and (found.check != "criteria" or is_all_else_right):
            culprits += (wording.shown_by(found, suspect) for suspect in found.suspects)
        problems += found.problems if found.check != "shipped" else ()

    notes = [*evidence.notes, *(wording.notes(run, proof) if run else ())]
    if evidence.shipped_changes:
        notes.append(
            f"From the program lowered here to the shipped file: {evidence.shipped_changes}."
        )
    if (tally := shipped.shipped_of(evidence)) and tally.wrong_on != "neither":
        problems.append(shipped.problem(tally, evidence.simulated))
        where = {
            "is_explained": bool(culprits or causes),
            "tapped_on_device": evidence.tapped_on_device,
        }
        notes += shipped.notes(tally, **where)
    elif problems and not (culprits or causes or proof.culprits):
        can_tell_more = run and run.is_quantized and not evidence.losses
        notes.append(
            "No layer is off by more than rounding, and no single error explains the outputs."
            + " Pass the float model as reference= to see what quantization loses."
            * bool(can_tell_more)
        )

    is_faulty = culprits or problems or any(cause.breaks_outputs for cause in causes)
    doubts = [_SPOILED_BY_TAPS] * is_spoiled + list(_doubts(evidence, runs, earlier))
    if not (is_faulty or causes or is_spoiled):
        loss, predicted = evidence.loss, evidence.language
        has_a_bar = evidence.has_criterion or bool(predicted and language.is_telling(predicted))
        doubts += (too_far := list(language.doubts(predicted)) if predicted else [])
        if loss and not (has_a_bar or too_far or loss.sqnr >= USELESS_DB):
            doubts.append(
                language.untelling(predicted) if predicted else wording.needs_a_criterion(loss)
            )
        doubts += _what_the_proof_lacks(evidence, runs + earlier, missing)
    verdict: Verdict = "faulty" if is_faulty else "inconclusive" if doubts or causes else "healthy"
    rows = ((f.measurement.row, f.status) for f in proof.findings)
    changed = {culprit.module for culprit in culprits if culprit.kind == "pass"}
    return Report(
        verdict=verdict,
        fidelity=_fidelity(evidence),
        builds=0,
        culprits=sorted(map(wording.with_advice, culprits), key=_badness),
        causes=causes,
        doubts=list(dict.fromkeys(doubts)),
        notes=notes,
        outputs=replace(evidence.outputs, problems=tuple(dict.fromkeys(problems))),
        rows=[
            replace(row, status=status, reference_sqnr=evidence.reference_sqnr.get(row.name))
            for row, status in rows
            if row and not evidence.not_run
        ],
        quantization=[loss for loss in evidence.losses if loss.module not in changed],
        unmatched=[*(evidence.unmatched_by_passes * bool(changed)), *evidence.unmatched],
        shipped=tally,
        calls=len(run.calls) if run else 0,
        simulated=evidence.simulated,
        text=evidence.text,
        language=evidence.language and language.with_blame(evidence.language, culprits, causes),
        program=evidence.program,
        models={"forward": evidence.model} if evidence.model else {},
    )


def faults(run: Run, proof: Proof, calls: int = 0) -> tuple[list[Culprit], list[str]]:
    """The culprits of one run, and what is wrong with its outputs. It should have `calls`."""
    culprits = [c for finding in proof.culprits for c in wording.blamed(finding, run)]
    unlike = [f.measurement.name for f in proof.culprits if f.measurement.holds == "output"]
    problems = [_UNLIKE_THEIR_TAPS.format(", ".join(unlike))] if unlike else []
    is_whole = len(run.calls) >= calls
    # On other inputs than the record's, other outputs are no fault.
    if not run.has_unverified_input or (is_whole and all(map(_confirms_its_inputs, run.calls))):
        problems += run.outputs.problems
        if run.outputs.problems and is_whole and proof.has_no_suspect:
            culprits += (wording.shown_by(run.outputs, each) for each in run.outputs.suspects)
    return culprits, problems


def _confirms_its_inputs(call: CallEvidence) -> bool:
    """Whether each value that comes straight from an input is what the record's input gives."""
    own = {item.name: item for item in call.measurements if not item.skips}
    return all(
        (item := own.get(name))
        and not (item.reads_unverified_input and (item.is_doubtful or item.is_lossy))
        for name in call.taps
    )


def _missing_checks(evidence: Evidence) -> Counter[Check]:
    made = Counter(found.check for found in evidence.comparisons)
    made.update({"run": len(evidence.runs), "passes": bool(evidence.passes)})
    made.update({"quantizer": bool(evidence.quantizer)})
    return (Counter(evidence.planned) | Counter[Check](["run"])) - made


def _causes(evidence: Evidence, proof: Proof) -> Iterator[Cause]:
    yield from (found.cause for found in evidence.comparisons if found.cause)
    if random := next((f.measurement for f in proof.findings if f.status == "random"), None):
        why = (
            f"because {random.suspect.module or random.main} draws random numbers. The other "
            "layers were judged, but not the outputs. Pass the noise in as an input."
        )
    elif evidence.varies_in:
        why = (
            f"first in {evidence.varies_in}. Look for a read of uninitialized memory, or a race "
            "between threads."
        )
    else:
        return
    yield Cause(
        "nondeterminism", f"The results differ from run to run, {why}", breaks_outputs=False
    )


def _doubts(
    evidence: Evidence, runs: list[tuple[Run, Proof]], earlier: list[tuple[Run, Proof]]
) -> Iterator[str]:
    yield from filter(None, [evidence.not_run])
    if evidence.forecast:
        yield wording.on_arm(evidence.forecast)
    yield from evidence.doubts
    for run, _ in runs + earlier:
        if (missing := evidence.calls - len(run.calls)) > 0:
            yield f"The run lacks the last {missing} of the record's calls."
    for run, proof in runs:
        yield from wording.doubts(run, proof)


def _what_the_proof_lacks(
    evidence: Evidence, stages: list[tuple[Run, Proof]], missing: Counter[Check]
) -> Iterator[str]:
    for run, proof in stages:
        yield from wording.gaps(run, proof)
    yield from (wording.not_close(found) for found in evidence.comparisons if not found.is_close)
    yield from map(wording.not_made, missing)


def _fidelity(evidence: Evidence) -> Fidelity:
    same = [found.is_bitwise for found in evidence.comparisons if found.check == "untapped"]
    return "unchecked" if not same else "bitwise" if all(same) else "changed"


def combined(reports: dict[str, Report], builds: int = 0, notes: Sequence[str] = ()) -> Report:
    """One report of all of a program's methods. `builds` and `notes` belong to none of them."""

    def gathered(field: str) -> list[Any]:
        return [replace(x, method=name) for name, r in reports.items() for x in getattr(r, field)]

    def said(name: str, text: str) -> str:
        return f"In {name}: {text}" if len(reports) > 1 else text

    def worst(field: str, order: tuple[str, ...]) -> Any:
        return max((getattr(report, field) for report in reports.values()), key=order.index)

    each = reports.items()
    outputs = [r.outputs for _, r in each]
    scored = min((x for x in outputs if x.score is not None), key=_score, default=outputs[0])
    shipped = [r.shipped for _, r in each if r.shipped]
    return Report(
        verdict=worst("verdict", VERDICTS),
        fidelity=worst("fidelity", ("bitwise", "unchecked", "changed")),
        builds=builds + sum(r.builds for _, r in each),
        culprits=sorted(gathered("culprits"), key=_badness),
        causes=[replace(c, message=said(name, c.message)) for name, r in each for c in r.causes],
        doubts=[said(name, text) for name, r in each for text in r.doubts],
        notes=[*(said(name, text) for name, r in each for text in r.notes), *notes],
        outputs=replace(
            scored,
            sqnr=min(own.sqnr for own in outputs),
            problems=tuple(
                f"of {name} {text}" if len(reports) > 1 else text
                for name, r in each
                for text in r.outputs.problems
            ),
        ),
        outputs_by_method={
            name: r.outputs for name, r in each if len(reports) > 1 and not r.failure
        },
        rows=gathered("rows"),
        quantization=sorted(gathered("quantization"), key=by_harm),
        unmatched=[item for _, r in each for item in r.unmatched],
        shipped=max(shipped, key=lambda item: item.wrong_on != "neither", default=None),
        failure=next((r.failure for _, r in each if r.failure), None),
        calls=max(r.calls for _, r in each),
        simulated=any(r.simulated for _, r in each),
        loss=_worst_loss([r for _, r in each]),
        curve=next((r.curve for _, r in each if r.curve), ()),
        trials=sum(r.trials for _, r in each),
        text=min((r.text for _, r in each if r.text), key=_departure, default=None),
        language=language.worst({name: r.language for name, r in each if r.language}),
        cores=tuple(map(_worst_on_a_core, zip(*(r.cores for _, r in each), strict=False))),
        program=_whole_program([r.program for _, r in each]),
        models={name: model for name, r in each for model in r.models.values()},
    )


def _score(outputs: OutputCheck) -> float:
    return outputs.score or 0.0


def _whole_program(methods: list[ProgramSummary | None]) -> ProgramSummary | None:
    """Each method's size is that of the user's one program, which has them all."""
    if len(known := list(filter(None, methods))) < len(methods):
        return None
    size = max((each.size for each in known if each.size), default=None)
    return ProgramSummary(sum(m.delegated for m in known), sum(m.layers for m in known), size)


def _worst_on_a_core(methods: Sequence[OutputsOnCore]) -> OutputsOnCore:
    return max(methods, key=lambda each: (VERDICTS.index(each.verdict), -each.sqnr))


def _departure(text: Continuation) -> tuple[float, int]:
    return math.inf if text.departs_at is None else text.departs_at, -len(text.tokens)


def _worst_loss(reports: list[Report]) -> Loss | None:
    if not (losses := [report.loss for report in reports if report.loss]):
        return None
    by_verdict = {"healthy": True, "faulty": False, "inconclusive": None}
    each = [r.loss.is_faithful if r.loss else by_verdict[r.verdict] for r in reports]
    is_faithful = min(each, key=(False, None, True).index)
    return replace(min(losses, key=lambda loss: loss.sqnr), is_faithful=is_faithful)


def _badness(culprit: Culprit) -> float:
    return -math.inf if math.isnan(culprit.local_sqnr) else culprit.local_sqnr
