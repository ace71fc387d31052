"""From findings to a report."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from ettap.devtools.diagnose import remarks, state
from ettap.devtools.diagnose.amplification import blown_up
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.outputs import Criteria, Results, worst_sqnr
from ettap.devtools.diagnose.reference_loss import ReferenceLoss
from ettap.devtools.report.findings import (
    Cause,
    Culprit,
    Fidelity,
    OutputCheck,
    Shipped,
    Unmatched,
    Verdict,
)
from ettap.devtools.report.report import Report


@dataclass
class Findings:
    """What the steps of a diagnosis have found so far."""

    culprits: list[Culprit] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What is wrong with the outputs."""
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    fidelity: Fidelity = "unchecked"
    shipped: Shipped | None = None

    @property
    def verdict(self) -> Verdict:
        if self.culprits or self.problems or any(cause.breaks_outputs for cause in self.causes):
            return "faulty"
        return "inconclusive" if self.doubts or self.causes else "healthy"

    def add_run(self, examination: Examination, culprits: list[Culprit] | None = None) -> None:
        """What a run shows of the backend and the kernels, unless closer looks found `culprits`."""
        if culprits is None:
            culprits = list(map(examination.culprit, examination.at_fault()))
        found = [*culprits, *state.lost_state(examination)]
        self.culprits += found
        self.problems += filter(None, [examination.problem])
        if examination.problem and not found:
            self.culprits += filter(None, [blown_up(examination)])

    def add_shipped(self, shipped: Shipped, *, tapped_on_device: bool) -> None:
        """Comes after the tapped run's own findings."""
        self.shipped = shipped
        if shipped.wrong_on == "neither":
            if shipped.host is None and shipped.device is None:
                self.doubts.append("The shipped file cannot run here. Pass a runner.")
            return
        self.problems.append(_SHIPPED[shipped.wrong_on if shipped.host else "unknown"])
        if any(runs and 0 < runs.wrong < runs.count for runs in (shipped.host, shipped.device)):
            self.notes.append("The fault comes and goes. More repeats give the taps more chances.")
        if self.culprits or self.causes:
            return
        if shipped.wrong_on == "device" and not tapped_on_device:
            self.notes.append("To name the layer, run the taps on the device: pass a runner.")
        elif shipped.wrong_on != "device":
            self.notes.append(
                "The program that was lowered here is right, so the shipped file was made "
                "otherwise: from other weights, passes or partitioner settings, or by another "
                "version of ExecuTorch. Pass the same ones."
            )


_SHIPPED = {
    "host": "of the shipped file are wrong on the host",
    "device": "of the shipped file are wrong only on the device; on the host they are right",
    "both": "of the shipped file are wrong, and the host shows the same fault as the device",
    "both, differently": "of the shipped file are wrong on the host, and otherwise on the device",
    "unknown": "of the shipped file are wrong on the device; the host cannot run it",
}


def conclude(
    findings: Findings,
    examination: Examination,
    criteria: Criteria,
    *,
    expected: Results,
    actual: Results,
    loss: ReferenceLoss | None = None,
) -> Report:
    """Apply the user's own criteria, and write the report.

    Args:
        expected: The outputs of the model in PyTorch.
        actual: Those of the program that would ship.
    """
    findings.causes += state.missing_initial_values(examination)
    findings.doubts += remarks.doubts(examination)
    findings.notes += remarks.notes(examination)
    if examination.is_random:
        place = next(m.stretch.place for m in examination.measurements if m.status == "random")
        findings.causes = [cause for cause in findings.causes if cause.kind != "nondeterminism"]
        findings.causes.append(
            Cause(
                "nondeterminism",
                f"The results differ from run to run, because {place} draws random numbers. The "
                "other layers were judged, but not the outputs. Pass the noise in as an input.",
                breaks_outputs=False,
            )
        )

    score = None
    if not examination.is_random:
        structure = examination.replay.program.call_spec.out_spec
        score = criteria.score(
            structure, reference=loss.expected if loss else expected, actual=actual
        )
        failures = list(criteria.problems(score, reference=expected, actual=actual))
        if failures and not findings.culprits and not findings.causes:
            lossy = loss.most_harmful() if loss and criteria.fails(score) else None
            findings.culprits += filter(None, [lossy or blown_up(examination)])
        findings.problems += failures
    if findings.problems and not (findings.culprits or findings.causes or findings.shipped):
        findings.notes.append(
            "No layer is off by more than rounding, and no single error explains the outputs."
            + (
                " Pass the float model as reference= to see what quantization loses."
                if examination.judge.is_quantized and not loss
                else ""
            )
        )

    sqnr = loss.sqnr if loss else {}
    rows = map(examination.row, examination.measurements)
    return Report(
        verdict=findings.verdict,
        fidelity=findings.fidelity,
        builds=0,
        culprits=sorted(findings.culprits, key=_badness),
        causes=findings.causes,
        doubts=findings.doubts,
        notes=findings.notes,
        outputs=OutputCheck(
            worst_sqnr(reference=expected, actual=actual),
            tuple(dict.fromkeys(findings.problems)),
            score,
        ),
        rows=[replace(row, reference_sqnr=sqnr.get(row.name)) for row in rows],
        quantization=loss.ranking if loss else [],
        unmatched=findings.unmatched + (loss.unmatched if loss else []),
        shipped=findings.shipped,
        calls=len(examination.calls),
    )


def combined(reports: dict[str, Report]) -> Report:
    """One report of all of a program's methods."""

    def gathered(field: str) -> list[Any]:
        return [replace(x, method=name) for name, r in reports.items() for x in getattr(r, field)]

    def said(name: str, text: str) -> str:
        return f"In {name}: {text}" if len(reports) > 1 else text

    def worst(field: str, order: tuple[str, ...]) -> Any:
        return max((getattr(report, field) for report in reports.values()), key=order.index)

    each = reports.items()
    scores = [r.outputs.score for _, r in each if r.outputs.score is not None]
    shipped = [r.shipped for _, r in each if r.shipped]
    return Report(
        verdict=worst("verdict", ("healthy", "inconclusive", "faulty")),
        fidelity=worst("fidelity", ("bitwise", "unchecked", "changed")),
        builds=sum(r.builds for _, r in each),
        culprits=sorted(gathered("culprits"), key=_badness),
        causes=[replace(c, message=said(name, c.message)) for name, r in each for c in r.causes],
        doubts=[said(name, text) for name, r in each for text in r.doubts],
        notes=[said(name, text) for name, r in each for text in r.notes],
        outputs=OutputCheck(
            min(r.outputs.sqnr for _, r in each),
            tuple(
                f"of {name} {text}" if len(reports) > 1 else text
                for name, r in each
                for text in r.outputs.problems
            ),
            min(scores, default=None),
        ),
        rows=gathered("rows"),
        quantization=sorted(gathered("quantization"), key=_badness),
        unmatched=[item for _, r in each for item in r.unmatched],
        shipped=max(shipped, key=lambda item: item.wrong_on != "neither", default=None),
        failure=next((r.failure for _, r in each if r.failure), None),
        calls=max(r.calls for _, r in each),
    )


def _badness(culprit: Culprit) -> float:
    return -math.inf if math.isnan(culprit.local_sqnr) else culprit.local_sqnr
