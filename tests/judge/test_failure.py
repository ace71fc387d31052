"""The rule for a program that fails: less evidence never makes it faulty."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ettap.errors import SetUpError
from ettap.judge.failure import QUESTIONS, FailureEvidence, judge_failure
from ettap.report.types import Culprit, Failure

FAILURE = Failure("load", "It said no.")
CULPRIT = Culprit("backend", "fc", ("fc",), ("linear",), None, math.nan, "makes it fail")
PASSED = dict.fromkeys(QUESTIONS, "")
EVIDENCE = st.builds(
    FailureEvidence,
    st.sampled_from([FAILURE, FAILURE, None]),
    st.just(PASSED) | st.dictionaries(st.sampled_from([*QUESTIONS]), st.sampled_from(["", "No."])),
    st.sampled_from([(), (CULPRIT,)]),
)


def judged(evidence):
    try:
        report = judge_failure(evidence)
    except SetUpError:
        return "set-up", []
    return report.verdict, report.culprits


@given(EVIDENCE, st.sets(st.sampled_from([*QUESTIONS]), min_size=1))
def test_without_one_of_the_checks_nothing_is_faulty(evidence, dropped):
    checks = {name: found for name, found in evidence.checks.items() if name not in dropped}

    assert judged(replace(evidence, checks=checks)) in [("inconclusive", []), ("set-up", [])]


@given(EVIDENCE, st.sampled_from([{"failure": None}, {"culprits": ()}]))
def test_less_evidence_adds_no_fault_and_no_culprit(evidence, less):
    (before, named), (after, still_named) = judged(evidence), judged(replace(evidence, **less))

    assert after != "healthy"
    assert after != "faulty" or before == "faulty"
    assert all(culprit in named for culprit in still_named)


def test_a_failure_that_passes_every_check_is_faulty():
    report = judge_failure(FailureEvidence(FAILURE, PASSED, (CULPRIT,)))

    assert (report.verdict, report.failure, report.culprits[0].module) == ("faulty", FAILURE, "fc")


@pytest.mark.parametrize("check", ["inputs", "replay"])
def test_a_failure_of_ettaps_own_is_inconclusive_and_says_why(check):
    report = judge_failure(FailureEvidence(FAILURE, PASSED | {check: "Ours."}, (CULPRIT,)))

    assert (report.verdict, report.doubts, report.culprits) == ("inconclusive", ["Ours."], [])


@pytest.mark.parametrize("check", ["installed", "control", "taps"])
def test_a_lack_in_the_set_up_is_an_error(check):
    with pytest.raises(SetUpError, match="Install it"):
        judge_failure(FailureEvidence(FAILURE, PASSED | {check: "Install it."}, (CULPRIT,)))
