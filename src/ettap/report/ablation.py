"""The result of `ettap.ablate`."""

from dataclasses import dataclass

from ettap.report.types import Culprit, Failure, Verdict
from ettap.report.words import borne_out, headline, printable, qualified


@dataclass(frozen=True)
class OperatorCount:
    """How often an operator occurs, and how often it is delegated."""

    total: int
    delegated: int


@dataclass(frozen=True, repr=False)
class Ablation:
    """The result of a search by ablation. Print it to read it."""

    verdict: Verdict
    counts: dict[str, OperatorCount]
    culprits: list[Culprit]
    """Each, with what it `needs`, is a smallest set whose delegation breaks the model."""
    failure: Failure | None
    """Set if the program does not lower, load or run."""
    message: str
    """What goes wrong when all is delegated."""
    doubts: list[str]
    trials: int
    resumed: int
    """How many of the trials came from a journal."""
    simulated: bool = False
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        reasons = [*(f"{headline(c)} {borne_out(c)}".rstrip() for c in self.culprits), *self.doubts]
        first, *rest = reasons or ["With all that it can take delegated, the outputs are right."]
        resumed = f", {self.resumed} of them from the journal" if self.resumed else ""
        width = max(map(len, ["operator", *self.counts]))
        lines = [
            f"{self.verdict.upper()}: {qualified(first, self.simulated)}",
            *(f"  also: {reason}" for reason in rest),
            *(f"  | {line}" for line in self.message.splitlines()),
            *self.notes,
            f"Trials: {self.trials}{resumed}.",
            "",
            f"{'operator':{width}}  count  delegated",
            *(f"{op:{width}}  {n.total:5}  {n.delegated:9}" for op, n in self.counts.items()),
        ]
        return "\n".join(map(printable, lines))
