"""The verdict on a program that does not lower, load or run.

There is one rule for "faulty": every check was made, and none found another explanation. A check
that finds the set-up lacking is an error. Any other, or one that was not made, is "inconclusive".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ettap.errors import SetUpError
from ettap.judge.wording import with_advice
from ettap.report.report import Report
from ettap.report.types import Cause, Culprit, Failure

Check = Literal["installed", "control", "inputs", "replay", "taps"]
Checks = Mapping[Check, str]
"""For each check that was made, the other explanation that it found, or "" if there is none."""

QUESTIONS: dict[Check, str] = {
    "installed": "the packages and kernel libraries that it needs are installed",
    "control": "a trivial graph lowers and runs on this backend",
    "inputs": "the program takes the inputs that ettap gave it",
    "replay": "ettap's build fails as your own does",
    "taps": "it fails without taps too",
}
_USER_CAN_MEND: tuple[Check, ...] = ("installed", "control", "taps")


@dataclass(frozen=True)
class FailureEvidence:
    """A failure, the checks of whose it is, and what a search has found."""

    failure: Failure | None
    """None if a check showed beforehand that a run would be of no use."""
    checks: Checks = field(default_factory=dict)
    culprits: tuple[Culprit, ...] = ()
    causes: tuple[Cause, ...] = ()
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_explained_away(self) -> bool:
        """Whether the failure is known not to be the program's."""
        return any(self.checks.values())

    @property
    def needs_no_search(self) -> bool:
        return self.is_explained_away or bool(self.causes)

    def with_checks(self, checks: Checks) -> "FailureEvidence":
        return replace(self, checks={**self.checks, **checks})


def undecided(*doubts: str, simulated: bool = False) -> Report:
    """The report on a program of which nothing could be measured."""
    empty = Report.of_failure(None)
    return replace(empty, verdict="inconclusive", builds=0, doubts=[*doubts], simulated=simulated)


def judge_failure(evidence: FailureEvidence) -> Report:
    """A pure function. Only a faulty report has a failure and culprits.

    Raises:
        SetUpError: If something that the user can install or choose explains the failure.
    """
    checks, failure = evidence.checks, evidence.failure
    for lack in filter(None, map(checks.get, _USER_CAN_MEND)):
        raise SetUpError(lack)
    unasked = [question for check, question in QUESTIONS.items() if check not in checks]
    if failure is None or unasked or evidence.is_explained_away:
        unknown = [f"It was not checked whether {question}." for question in unasked]
        doubts = list(filter(None, checks.values())) or unknown or ["No failure was seen."]
        return undecided(*doubts)
    return replace(
        Report.of_failure(failure),
        culprits=list(map(with_advice, evidence.culprits)),
        causes=list(evidence.causes),
        doubts=list(evidence.doubts),
        notes=list(evidence.notes),
    )
