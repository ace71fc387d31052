"""What each measurement means, and what they prove together.

A value is proved right if one of its measurements vouches for it, and all that this one reads is
proved. It is a culprit if it is wrong or harmful, is the source, and is seen twice. Both rules ask
only for evidence that is there, so a measurement that is missing can never decide either.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Literal

from ettap.measure.evidence import CallEvidence, Measurement, Run
from ettap.noise import constants
from ettap.report.types import Status

_ByName = Mapping[str, Measurement]
SEVERITY: tuple[Status, ...] = (
    *("ok", "victim", "random", "unreliable", "unjudged", "suspect", "imprecise"),
    *("unconfirmed", "wrong"),
)


@dataclass(frozen=True)
class Witness:
    """What bears out a value's error, besides its own tap."""

    kind: Literal["shipped", "reader", "outputs", "stretch"]
    """It is an output or a buffer itself; a reader shows its error; the outputs do; or a reader is
    wrong too, on a stretch that starts before this value."""
    reader: Measurement | None = None


@dataclass(frozen=True)
class Finding:
    """A measurement, and what it means."""

    measurement: Measurement
    status: Status
    witness: Witness | None = None
    """Only a culprit has one."""

    @property
    def is_culprit(self) -> bool:
        return self.witness is not None


@dataclass(frozen=True)
class Proof:
    """What one run proves."""

    findings: list[Finding]
    """Of each value, in its worst call."""
    gaps: Mapping[str, Finding | None]
    """Where the proof breaks off; None for a value that has no measurement."""
    has_no_suspect: bool = False
    """Whether every layer was measured, and none may be computed wrongly."""
    is_sound: bool = False
    """Of one call: whether no error that may do harm has reached an output or a buffer."""

    @property
    def culprits(self) -> list[Finding]:
        """One for each operator, the worst first."""
        return _by_operator([finding for finding in self.findings if finding.is_culprit])

    @property
    def suspects(self) -> list[Finding]:
        """The culprits, and the values that only lack a witness to be one."""
        return _by_operator([f for f in self.findings if f.is_culprit or f.status == "unconfirmed"])


def _by_operator(findings: list[Finding]) -> list[Finding]:
    worst: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda f: f.measurement.suspect.local_sqnr):
        worst.setdefault(finding.measurement.main, finding)
    return list(worst.values())


def prove(run: Run) -> Proof:
    worst: dict[str, Finding] = {}
    gaps: dict[str, Finding | None] = {}

    def badness(finding: Finding) -> tuple[bool, int, bool, float]:
        """With state, the call that matters is the first that goes wrong."""
        item = finding.measurement
        size = (
            item.suspect.call if finding.is_culprit and run.has_state else item.suspect.local_sqnr
        )
        return finding.is_culprit, SEVERITY.index(finding.status), bool(item.makes), -size

    proofs = list[Proof]()
    for call in run.calls:
        is_state_sound = not run.has_state or all(proof.is_sound for proof in proofs)
        proofs.append(proof := _prove_call(call, run, is_state_sound))
        gaps = {**proof.gaps, **gaps}
        for finding in proof.findings:
            name = finding.measurement.name
            worst[name] = max(worst.get(name, finding), finding, key=badness)
    return Proof(list(worst.values()), gaps, all(proof.has_no_suspect for proof in proofs))


def status_of(item: Measurement, run: Run) -> Status:
    """From this measurement alone."""
    if item.is_random:
        return "random"
    if math.isnan(item.excess):
        return "victim"
    is_allowed = item.overflows or item.unset_buffer or run.is_rewrite
    if item.excess > 1 or (item.is_disputed and _harms(item, run.harmless_db)):
        if item.reads_unverified_input or item.fed_garbage:
            return "unjudged" if item.reads_unverified_input else "victim"
        return "imprecise" if is_allowed and _is_harmless(item, run) else "wrong"
    if item.hides_small_faults:
        return "unjudged"
    if item.is_lossy:
        is_known = item.is_float or item.rounds_scales or is_allowed
        return "imprecise" if is_known and not item.reads_unverified_input else "unjudged"
    return "suspect" if item.is_disputed else "ok"


def _harms(item: Measurement, bar: float) -> bool:
    """Whether its error alone was seen to bring the outputs below `bar`."""
    return item.harm is not None and item.harm < bar


def _is_harmless(item: Measurement, run: Run) -> bool:
    """Whether the outputs are right, or would be with this error alone."""
    are_right = run.outputs.sqnr >= run.harmless_db and not run.has_state
    return are_right or (item.harm is not None and item.harm >= run.harmless_db)


def _vouches(item: Measurement, run: Run) -> bool:
    """An error that is large, or undefined, must have been shown to do little harm."""
    status = status_of(item, run)
    if item.hides_small_faults:
        return False
    if status == "imprecise" and not item.is_disputed and _is_harmless(item, run):
        return True
    if status in ("suspect", "imprecise"):
        return item.harm is not None and item.harm >= run.lossy_db
    return status == "ok"


def _is_main_source(item: Measurement, run: Run, bar: float) -> bool:
    """Whether the outputs are below `bar`, and its error alone makes half of theirs or more."""
    most = min(bar, run.outputs.sqnr + constants.MAIN_SOURCE_DB)
    return run.outputs.sqnr < bar and item.harm is not None and item.harm <= most


def _prove_call(call: CallEvidence, run: Run, is_state_sound: bool) -> Proof:
    direct = {item.name: item for item in call.measurements if not item.skips}
    bypasses = {item.name: item for item in call.measurements if item.skips}
    right = {name: item for name, item in bypasses.items() if status_of(item, run) == "ok"}
    # A reader had the right value, so these taps do not show what the program computes.
    ignored = {name for item in right.values() if item.ignores_skipped for name in item.skips}
    ignored -= set(call.ends)
    followed = {name for item in bypasses.values() for name in item.follows}
    agreeing = {name for name, item in direct.items() if not item.is_doubtful}

    findings: dict[str, Finding] = {}
    proved, in_range, sound, gaps = set[str](), set[str](), set[str](), list[str]()
    has_no_suspect = True
    for name in dict.fromkeys((*call.taps, *call.ends)):
        if (own := direct.get(name)) is None:
            gaps.append(name)
            has_no_suspect = False
            continue
        ways = [own] * _vouches(own, run) + ([right[name]] if name in right else [])
        if any(proved.issuperset(way.reads) for way in ways):
            proved.add(name)
        if name not in proved and (name not in ignored or name in followed):
            gaps.append(name)
        is_cleared = ways or name in agreeing or name in ignored or own.fed_garbage
        has_no_suspect &= bool(is_cleared or own.holds == "output")

        item = own if status_of(own, run) == "ok" else right.get(name, own)
        status, witness = status_of(item, run), None
        if status == "wrong":
            # A fault may be what has made the numbers too large.
            is_clean = set(item.reads) <= (sound if item.overflows else in_range)
            is_clean &= is_state_sound or not item.overflows
            if is_clean and _is_source(item, bypasses.get(name), agreeing, run):
                witness = _witness(item, call, direct, bypasses, run)
                status = "wrong" if witness else "unconfirmed"
            else:
                status = "victim"
        elif item.fed_garbage and not agreeing.issuperset(item.reads):
            status = "victim"
        only_rounds = proved.issuperset(own.reads) and status_of(own, run) in ("ok", "imprecise")
        if _is_a_harmful_rounding(own, run, only_rounds) and in_range.issuperset(own.reads):
            item, status, witness = own, "imprecise", Witness("outputs")
        if status != "ok" and name in ignored and witness is None:
            status = "unreliable"
        findings[name] = Finding(item, status, witness)
        if _is_in_range(own, name in agreeing, in_range, run):
            in_range.add(name)
            is_right = (name in agreeing or name in ignored) and sound.issuperset(own.reads)
            if is_right or _is_harmless(own, run) or name in proved:
                sound.add(name)
    missing = {name: findings.get(name) for name in gaps}
    return Proof(list(findings.values()), missing, has_no_suspect, sound.issuperset(call.ends))


def _is_a_harmful_rounding(item: Measurement, run: Run, only_rounds: bool) -> bool:
    """Whether the target's arithmetic explains its error, and the outputs suffer from it."""
    if item.cancels:  # The errors that it magnifies have to be mere roundings.
        return only_rounds and run.distance < run.near_db and _is_main_source(item, run, math.inf)
    is_lossy = status_of(item, run) == "imprecise" or item.scale_by > 0
    is_lossy &= not (item.is_doubtful or item.fed_garbage or item.reads_unverified_input)
    return is_lossy and _is_main_source(item, run, run.lossy_db)


def _is_in_range(item: Measurement, agrees: bool, in_range: Set[str], run: Run) -> bool:
    """Whether it hands on no harmful overflow, which saturating hardware holds as a number."""
    if (item.harm is not None and item.harm >= run.harmless_db) or (agrees and not item.overflows):
        return True
    return (agrees or not item.overflows) and set(item.reads) <= in_range


def _is_source(item: Measurement, bypass: Measurement | None, agreeing: Set[str], run: Run) -> bool:
    """Whether a wrong value is known to be wrong for what its stretch has really read.

    A doubtful tap may not show that. Then the value must be wrong from before that tap too.
    """
    doubtful = set(item.reads) - agreeing
    is_wrong_anyway = (
        bypass is not None
        and doubtful.issubset(bypass.skips)
        and _is_off(bypass, run)
        and not bypass.ignores_skipped
    )
    return is_wrong_anyway or not doubtful


def _is_off(bypass: Measurement, run: Run) -> bool:
    """Whether it is known to be past its bound, be that harmful or not."""
    return bypass.excess > 1 and status_of(bypass, run) in ("wrong", "imprecise")


def _witness(
    item: Measurement, call: CallEvidence, direct: _ByName, bypasses: _ByName, run: Run
) -> Witness | None:
    # The target explains these two, so only harm makes them a fault.
    if item.overflows or item.unset_buffer:
        suffer = run.outputs.sqnr < run.harmless_db and _harms(item, run.harmless_db)
        return Witness("outputs") if suffer else None
    if run.is_rewrite and not _is_in_the_outputs(item, run):
        return None
    if item.name not in call.taps:
        return Witness("shipped")
    for reader in bypasses.values():
        if item.name in reader.follows:
            return Witness("reader", direct.get(reader.name, reader))
    if item.shows_in_outputs:
        return Witness("outputs")
    for reader in bypasses.values():
        is_wrong = _is_off(reader, run) and not (reader.overflows or reader.unset_buffer)
        if is_wrong and reader.ignores_skipped and item.name in reader.skips:
            return Witness("stretch", direct.get(reader.name, reader))
    return None


def _is_in_the_outputs(item: Measurement, run: Run) -> bool:
    """Whether its error would do harm, and the outputs are about that far off, or further."""
    least = run.outputs.sqnr - constants.BLOWN_UP_DB
    return item.harm is not None and least <= item.harm < run.harmless_db
