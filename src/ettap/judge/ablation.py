"""The verdict on a search by ablation, which sees only outputs."""

import math
from dataclasses import dataclass, replace

from ettap.judge.failure import FailureEvidence, judge_failure
from ettap.report.ablation import Ablation, OperatorCount
from ettap.report.report import Report
from ettap.report.types import Culprit, OutputCheck, Verdict


@dataclass(frozen=True)
class OutputEvidence:
    """What the trials have shown of a program that gives outputs."""

    problem: str = ""
    """What is wrong with them when all is delegated, if anything."""
    culprits: tuple[Culprit, ...] = ()
    doubts: tuple[str, ...] = ()


def judge_ablation(
    evidence: OutputEvidence | FailureEvidence,
    counts: dict[str, OperatorCount],
    trials: int,
    resumed: int,
    simulated: bool,
) -> Ablation:
    search = trials, resumed, simulated
    if isinstance(evidence, FailureEvidence):
        report = judge_failure(evidence)
        doubts = [*(cause.message for cause in report.causes), *report.doubts]
        message = report.failure.message if report.failure else ""
        return Ablation(
            report.verdict, counts, report.culprits, report.failure, message, doubts, *search
        )
    doubts = list(evidence.doubts)
    verdict: Verdict = "faulty" if evidence.problem else "inconclusive" if doubts else "healthy"
    return Ablation(verdict, counts, [*evidence.culprits], None, evidence.problem, doubts, *search)


def report_without_taps(found: Ablation, stage: str) -> Report | None:
    """For a program that fails at `stage` only with taps. None unless its outputs are wrong."""
    if found.verdict != "faulty":
        return None
    problem = found.message.removeprefix("The outputs ").removesuffix(".")
    return replace(
        Report.of_failure(None),
        culprits=found.culprits,
        doubts=found.doubts,
        outputs=OutputCheck(math.nan, (problem,)),
        notes=[f"With taps it fails at {stage}, so the layer was searched for without."],
    )
