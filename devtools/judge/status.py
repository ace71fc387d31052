"""What each measurement means, and what they prove together.

A value is proved if one of its measurements vouches for it, and all that this one reads is proved.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ettap.devtools.measure.evidence import CallEvidence, Measurement, Run
from ettap.devtools.noise import constants
from ettap.devtools.report.types import Status

_SEVERITY: tuple[Status, ...] = (
    *("ok", "victim", "random", "unreliable", "unjudged", "suspect", "imprecise", "wrong"),
)


@dataclass(frozen=True)
class Finding:
    measurement: Measurement
    status: Status
    is_culprit: bool


@dataclass(frozen=True)
class Proof:
    """Of one run."""

    findings: list[Finding]
    """Of each value, in its worst call."""
    gaps: Mapping[str, Finding | None]
    """Where the proof breaks off; None for a value that has no measurement."""

    @property
    def culprits(self) -> list[Finding]:
        """One for each operator, the worst first."""
        found = [finding for finding in self.findings if finding.is_culprit]
        by_operator: dict[str, Finding] = {}
        for finding in sorted(found, key=lambda f: f.measurement.suspect.local_sqnr):
            by_operator.setdefault(finding.measurement.main, finding)
        return list(by_operator.values())


def prove(run: Run) -> Proof:
    worst: dict[str, Finding] = {}
    gaps: dict[str, Finding | None] = {}

    def badness(finding: Finding) -> tuple[bool, int, bool, float]:
        """With state, the call that matters is the first that goes wrong."""
        item = finding.measurement
        size = (
            item.suspect.call if finding.is_culprit and run.has_state else item.suspect.local_sqnr
        )
        return finding.is_culprit, _SEVERITY.index(finding.status), bool(item.makes), -size

    for call in run.calls:
        findings, unproved = _prove_call(call, run)
        gaps = {name: findings.get(name) for name in unproved} | gaps
        for name, finding in findings.items():
            worst[name] = max(worst.get(name, finding), finding, key=badness)
    return Proof(list(worst.values()), gaps)


def status_of(item: Measurement, run: Run) -> Status:
    """From this measurement alone."""
    is_harmful = item.harm is not None and item.harm < run.harmless_db
    if item.is_random:
        return "random"
    if math.isnan(item.excess):
        return "victim"
    if item.excess > 1 or (item.is_disputed and is_harmful):
        return (
            "unjudged" if item.reads_unverified_input else "victim" if item.fed_garbage else "wrong"
        )
    if item.coarse in ("thinned", "fused"):
        return "unjudged"
    if not item.loss <= (
        constants.MOST_FLOAT_LOSS if item.is_float else constants.MOST_QUANTIZED_LOSS
    ):
        return "imprecise" if item.is_float and not item.reads_unverified_input else "unjudged"
    return "suspect" if item.is_disputed else "ok"


def _vouches(item: Measurement, run: Run) -> bool:
    """An error that is large, or undefined, must have been shown to do little harm."""
    if (status := status_of(item, run)) == "imprecise" and run.outputs.sqnr >= run.harmless_db:
        return True
    if status in ("suspect", "imprecise"):
        return item.harm is not None and item.harm >= -20 * math.log10(constants.MOST_FLOAT_LOSS)
    return status == "ok"


def _is_main_source(item: Measurement, run: Run) -> bool:
    """Outputs that are right have no error for it to be the source of."""
    most = min(run.harmless_db, run.outputs.sqnr + constants.MAIN_SOURCE_DB)
    return item.harm is not None and item.harm <= most and run.outputs.sqnr < run.harmless_db


def _prove_call(call: CallEvidence, run: Run) -> tuple[dict[str, Finding], list[str]]:
    direct = {item.name: item for item in call.measurements if not item.skips}
    bypasses = defaultdict[str, list[Measurement]](list)
    for item in (item for item in call.measurements if item.skips):
        bypasses[item.name].append(item)
    right = {name: [b for b in bypasses[name] if status_of(b, run) == "ok"] for name in direct}
    # A tap that some reader has ignored is at fault itself, unless a value that counts has used it.
    ignored = {n for each in right.values() for b in each if b.ignores_skipped for n in b.skips}
    ignored -= set(call.ends)
    used = {
        source
        for name, item in direct.items()
        if name not in ignored and _vouches(item, run)
        for source in item.reads
        if not any(source in bypass.skips for bypass in right[name])
    }

    findings: dict[str, Finding] = {}
    proved, spoiled, overflowed, gaps = set[str](), set[str](), set[str](), []
    for name in dict.fromkeys((*call.taps, *call.ends)):
        if (own := direct.get(name)) is None:
            gaps.append(name)
            continue
        ways = [own] * _vouches(own, run) + right[name]
        if any(proved.issuperset(way.reads) for way in ways):
            proved.add(name)
        item = own if status_of(own, run) == "ok" else next(iter(right[name]), own)
        status = status_of(item, run)
        # Hardware that saturates hands its overflow on as a number, which is Inf to it.
        follows_overflow = not overflowed.isdisjoint(item.reads)
        read_unknown = any(b.ignores_skipped and spoiled >= set(b.skips) for b in bypasses[name])
        is_fed_by_a_fault = item.fed_garbage and not spoiled.isdisjoint(item.reads)
        if status != "ok" and name in ignored - used:
            status = "unreliable"
        elif is_fed_by_a_fault or (status == "wrong" and (follows_overflow or read_unknown)):
            status = "victim"
        if status in ("wrong", "victim"):
            spoiled.add(name)
        if (item.overflows and name in spoiled) or (
            follows_overflow and (item.overflows or name in spoiled)
        ):
            overflowed.add(name)
        is_culprit = status == "wrong" or (status == "imprecise" and _is_main_source(item, run))
        findings[name] = Finding(item, status, is_culprit)
        if name not in proved and name not in ignored:
            gaps.append(name)
    return findings, gaps
