"""The verdict on a program's methods called in turn, where they share state in PyTorch."""

from dataclasses import dataclass, replace

from ettap.judge.wording import AGAIN
from ettap.noise.constants import MAIN_SOURCE_DB, SAME_FAULT_DB
from ettap.report.report import Report
from ettap.report.types import Culprit
from ettap.report.words import decibels_or_why

_SHARE = (
    "Pass MemoryPlanningPass(share_mutable_buffers=True) as the memory_planning_pass of "
    "ExecutorchBackendConfig"
)


@dataclass(frozen=True)
class TurnEvidence:
    """The outputs of one call in the sequence."""

    suspect: Culprit
    """The layer of its method that first reads the shared buffer, but for the words."""
    buffer: str
    writer: str
    """Another method that has the buffer; one that writes it, if there is one."""
    is_certain: bool
    """Whether the buffer is one tensor in PyTorch."""
    in_turn: float
    """The SQNR of the program against PyTorch, when both call the methods in turn."""
    alone: float
    """The same when each method is loaded by itself, which shows what rounding does."""
    sharing: float
    """The SQNR between PyTorch's outputs with the buffers shared and without."""
    is_unaffected: bool
    """Whether the program gives the same bits in turn and alone."""
    close_db: float
    """Outputs this close may differ by rounding."""

    @property
    def margin(self) -> float:
        """How much further off it is in turn, in dB."""
        return min(self.alone, self.close_db) - self.in_turn

    @property
    def is_wrong(self) -> bool:
        is_unseen = self.is_unaffected and self.sharing < min(self.alone, self.close_db)
        return self.margin > (0 if is_unseen else SAME_FAULT_DB)


@dataclass(frozen=True)
class SharedStateEvidence:
    """What calling a program's methods in turn has shown."""

    methods: tuple[str, ...]
    """In the order of the calls."""
    buffer: str
    """The first of those that are shared."""
    is_asked: bool
    """Whether the lowering is told to share buffers."""
    is_planned: bool
    """Whether one of them is in planned memory, and not inside a delegate."""
    turns: tuple[TurnEvidence, ...] = ()
    obstacle: str = ""
    """Why the calls could not be made."""


def with_turns(report: Report, evidence: SharedStateEvidence) -> Report:
    order = ", ".join(evidence.methods)
    wrong = [turn for turn in evidence.turns if turn.is_wrong]
    culprits = {
        (turn.suspect.module, turn.suspect.method): _blamed(turn, evidence)
        for turn in reversed(wrong)
        if turn.is_certain
    }
    doubts = [] if culprits else _doubts(evidence, wrong)
    notes = [f"ettap added calls of the methods in turn, on one loaded program: {order}."]
    outputs = report.outputs
    if culprits:
        problem = "are wrong when the methods are called in turn"
        sqnr = min(outputs.sqnr, *(turn.in_turn for turn in wrong))
        outputs = replace(outputs, sqnr=sqnr, problems=(*outputs.problems, problem))
    is_open = doubts and report.verdict == "healthy"
    return replace(
        report,
        verdict="faulty" if culprits else "inconclusive" if is_open else report.verdict,
        culprits=[*report.culprits, *reversed(culprits.values())],
        doubts=[*report.doubts, *doubts],
        notes=[*report.notes, *notes * bool(evidence.turns)],
        outputs=outputs,
        loss=replace(report.loss, is_faithful=False if culprits else None)
        if report.loss and (culprits or is_open)
        else report.loss,
    )


def _blamed(turn: TurnEvidence, evidence: SharedStateEvidence) -> Culprit:
    method, writer = turn.suspect.method, turn.writer
    if turn.is_unaffected:
        problem = (
            f"has its own copy of the buffer {turn.buffer!r}, and never sees {writer}() write it"
        )
        witness = f"{method}() gives the same bits whether or not {writer}() was called before it"
    else:
        problem = f"does not find in the buffer {turn.buffer!r} what it shares with {writer}()"
        witness = f"loaded by itself, {method}() is at {decibels_or_why(turn.alone)}"
    advice = f"{_SHARE}, {AGAIN}"
    if evidence.is_asked:
        advice = f"Give the buffer the same name in each method, keep it off the delegate, {AGAIN}"
    return replace(
        turn.suspect,
        local_sqnr=turn.in_turn,
        problem=f"{problem}, in calls that ettap added with the methods in turn",
        advice=advice,
        witness=witness,
        effect=f"called in turn, {method}() is at {decibels_or_why(turn.in_turn)} against PyTorch",
    )


def _doubts(evidence: SharedStateEvidence, wrong: list[TurnEvidence]) -> list[str]:
    names = " and ".join(f"{name}()" for name in dict.fromkeys(evidence.methods))
    shared = f"{names} share the buffer {evidence.buffer!r}"
    if evidence.obstacle:
        return [f"{shared}, and could not be called in turn: {evidence.obstacle}"]
    if wrong:
        return [
            f"{names} each have a buffer {wrong[0].buffer!r}, and the program does not share it. "
            f"ettap cannot tell whether they should. Give the modules. If they should: {_SHARE}."
        ]
    if far := [turn for turn in evidence.turns if turn.margin > MAIN_SOURCE_DB]:
        return [
            f"{shared}. Called in turn, {far[0].suspect.method}() is at "
            f"{decibels_or_why(far[0].in_turn)}. Rounding could do that, and so could a fault."
        ]
    is_shown = any(turn.sharing < min(turn.alone, turn.close_db) for turn in evidence.turns)
    if not evidence.is_asked and (evidence.is_planned or not is_shown):
        why = (
            "It works here only as the Python runtime gives all methods the same memory"
            if is_shown
            else "These calls cannot show whether that matters"
        )
        return [f"{shared} in PyTorch, and the lowering does not ask for that. {why}. {_SHARE}."]
    return []
