"""`judge` on plain data: nothing here exports, lowers or runs a model."""

import copy
import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ettap.judge.verdict import judge
from ettap.measure.evidence import (
    CallEvidence,
    Comparison,
    Evidence,
    Measurement,
    Run,
    refuted,
)
from ettap.report.types import Culprit
from tests.support.reports import named

pytestmark = pytest.mark.core

CHECKS = ("untapped", "memory", "layout", "state", "export", "criteria")


def value(name, reads=(), excess=0.5, loss=1e-4, **fields):
    suspect = Culprit("backend", name, (name,), ("linear",), None, 40.0, "", name)
    return Measurement(name, tuple(reads), excess, loss, suspect, main=name, **fields)


def run_of(*calls, **fields):
    return replace(Run(tuple(calls), Comparison("run", 30.0), harmless_db=54.0), **fields)


def through(name, skipped, reads=(), **fields):
    """The measurement of `name` from before the tap on `skipped`."""
    return value(name, reads, skips=(skipped,), **fields)


def chain(*changed):
    """a, b, c and the output, each reading the one before; `changed` replace or join them."""
    items = [value("a"), value("b", "a"), value("c", "b"), value("out", "c", holds="output")]
    by_key = {(item.name, item.skips): item for item in (*items, *changed)}
    call = CallEvidence(("a", "b", "c"), ("out",), tuple(by_key.values()))
    return Evidence({"run": 1}, (run_of(call),))


def rarely(common, *others):
    return st.sampled_from([common] * 12 + list(others))


@st.composite
def measurements(draw, name, earlier, **fields):
    reads = draw(st.lists(st.sampled_from(earlier), max_size=2, unique=True)) if earlier else []
    return value(
        name,
        reads,
        draw(rarely(0.5, 1.0, 1.5, 1.5, math.nan)),
        draw(rarely(1e-4, 0.03, 0.2)),
        is_float=draw(st.booleans()),
        harm=draw(st.sampled_from([None, 20.0, 35.0, 45.0, 80.0])),
        coarse=draw(rarely(None, "thinned", "split")),
        is_disputed=draw(rarely(False, True)),
        fed_garbage=draw(rarely(False, True)),
        overflows=draw(rarely(False, True)),
        reads_unverified_input=draw(rarely(False, True)),
        shows_in_outputs=draw(st.booleans()),
        rounds_scales=draw(rarely(False, True)),
        cancels=draw(rarely(False, True)),
        unset_buffer=draw(rarely(None, "cache")),
        **fields,
    )


@st.composite
def calls(draw, taps):
    found = []
    for index, name in enumerate((*taps, "out")):
        found.append(item := draw(measurements(name, taps[:index])))
        doubtful = [m.name for m in found if m.name in item.reads and m.is_doubtful and not m.skips]
        for skipped in doubtful[: draw(rarely(1, 0))]:
            reading = draw(
                st.sampled_from([{}, {"ignores_skipped": True}, {"follows": (skipped,)}])
            )
            fields = {"skips": (skipped,), **reading}
            found.append(draw(measurements(name, taps[: taps.index(skipped)], **fields)))
    bad_taps, untried = refuted(found), {"harm": None, "shows_in_outputs": False}
    found = [replace(item, **untried) if item.name in bad_taps else item for item in found]
    return CallEvidence(taps, ("out",), tuple(found))


@st.composite
def evidences(draw):
    """Mostly good, so that one flaw decides the verdict."""
    taps, count = tuple("abc"[: draw(st.integers(1, 3))]), draw(rarely(1, 2, 2))

    def comparison(check, sqnr):
        return Comparison(
            check,
            sqnr,
            draw(rarely((), ("are wrong",))),
            draw(rarely(True, False)),
            suspects=(replace(value(f"found by {check}").suspect, problem="is found"),),
            spoiled_by_taps=check == "untapped" and draw(rarely(False, True, True)),
        )

    def run(check):
        outputs = comparison(check, draw(rarely(30.0, 10.0, 60.0)))
        each = [draw(calls(taps)) for _ in range(count)]
        fields = {"near_db": 20.0, "distance": outputs.sqnr, "is_rewrite": check == "passes"}
        return run_of(
            *each, outputs=outputs, has_unverified_input=draw(rarely(False, True)), **fields
        )

    runs = [run("run") for _ in range(draw(rarely(1, 2)))]
    checks = draw(st.lists(st.sampled_from(CHECKS), max_size=2))
    comparisons = tuple(comparison(check, 60.0) for check in checks)
    passes = draw(rarely(None, "measured", "measured")) and run("passes")
    planned = Counter(c.check for c in comparisons) + Counter(run=len(runs), passes=bool(passes))
    return Evidence(planned, tuple(runs), passes=passes, comparisons=comparisons, calls=count)


def with_each_changed(items, change):
    """`change(item)` gives alternatives, each a tuple of the items to put in its place."""
    for index, item in enumerate(items):
        yield from ((*items[:index], *new, *items[index + 1 :]) for new in change(item))


def with_a_measurement_changed(evidence, change):
    def of_call(call):
        changed = with_each_changed(call.measurements, change)
        return ([replace(call, measurements=items)] for items in changed)

    def of_run(run):
        return ([replace(run, calls=each)] for each in with_each_changed(run.calls, of_call))

    yield from (replace(evidence, runs=runs) for runs in with_each_changed(evidence.runs, of_run))
    for (passes,) in of_run(evidence.passes) if evidence.passes else ():
        yield replace(evidence, passes=passes)


def with_less(evidence):
    def without_a_call(run):
        return ([replace(run, calls=each)] for each in with_each_changed(run.calls, lambda _: [()]))

    def less(item):
        unknown = (
            {"harm": None},
            {"excess": math.nan, "loss": math.nan},
            {"shows_in_outputs": False},
        )
        return [(), *([replace(item, **fields)] for fields in unknown)]

    yield replace(evidence, passes=None)
    yield from with_a_measurement_changed(evidence, less)
    for runs in with_each_changed(evidence.runs, lambda run: [(), *without_a_call(run)]):
        yield replace(evidence, runs=runs)
    for comparisons in with_each_changed(evidence.comparisons, lambda _: [()]):
        yield replace(evidence, comparisons=comparisons)


def with_a_larger_error(evidence):
    def larger(item):
        for excess, loss in ((3, 1), (1, 300), (3, 300), (math.inf, math.inf)):
            yield [replace(item, excess=item.excess * excess, loss=item.loss * loss)]
        if item.harm is not None:
            yield [replace(item, harm=item.harm - 15)]

    def worse(found):
        return [[replace(found, is_close=False)], [replace(found, problems=("are wrong",))]]

    yield from with_a_measurement_changed(evidence, larger)
    for comparisons in with_each_changed(evidence.comparisons, worse):
        yield replace(evidence, comparisons=comparisons)


def test_less_evidence_never_makes_a_verdict_faulty_or_healthy_and_never_adds_a_culprit():
    seen = Counter()

    @settings(max_examples=600)
    @given(evidences())
    def check(evidence):
        report = judge(evidence)
        seen.update([report.verdict, *{kind for _, kind in named(report)}])
        for weaker in with_less(evidence):
            less = judge(weaker)
            assert less.verdict in (report.verdict, "inconclusive"), weaker
            assert {c.module for c in less.culprits} <= {c.module for c in report.culprits}, weaker

    check()

    assert min(seen[name] for name in ("healthy", "faulty", "inconclusive", "backend")) > 40
    assert seen["precision"] > 5


def test_a_larger_error_never_makes_a_verdict_healthy():
    verdicts = Counter()

    @settings(max_examples=500)
    @given(evidences())
    def check(evidence):
        verdicts[verdict := judge(evidence).verdict] += 1
        for weaker in with_a_larger_error(evidence) if verdict != "healthy" else ():
            assert judge(weaker).verdict != "healthy", weaker

    check()

    assert min(verdicts[name] for name in ("healthy", "faulty", "inconclusive")) > 40


@settings(max_examples=200)
@given(evidences())
def test_a_verdict_is_pure_and_has_its_reason(evidence):
    before = repr(evidence)

    report = judge(evidence)

    assert repr(evidence) == before
    assert repr(judge(copy.deepcopy(evidence))) == repr(report)
    reasons = report.culprits, report.outputs.problems, report.doubts
    assert any(reasons) == (report.verdict != "healthy")
    assert all(c.problem and c.advice and c.witness and c.effect for c in report.culprits)


def test_every_piece_of_a_proof_is_needed():
    evidence = replace(chain(), planned={"run": 1, "untapped": 1}).with_(Comparison("untapped", 99))
    weaker = [less for less in with_less(evidence) if less != evidence]

    assert judge(evidence).verdict == "healthy"
    assert len(weaker) == 11
    assert {judge(less).verdict for less in weaker} == {"inconclusive"}


@pytest.mark.parametrize(
    ("changed", "verdict", "culprits"),
    [
        # One tap alone is no proof. Its reader or the outputs have to show its error too.
        ([value("b", "a", excess=9)], "inconclusive", []),
        ([value("b", "a", excess=9), through("c", "b", "a")], "inconclusive", []),
        ([value("b", "a", excess=1.01, shows_in_outputs=True)], "faulty", [("b", "backend")]),
        (
            [value("b", "a", excess=1.01), through("c", "b", "a", follows=("b",))],
            "faulty",
            [("b", "backend")],
        ),
        # The number format explains an overflow, so it is a fault only if it does harm.
        ([value("b", "a", excess=9, overflows=True, harm=30.0)], "faulty", [("b", "precision")]),
        ([value("b", "a", excess=9, overflows=True, harm=90.0)], "healthy", []),
        ([value("b", "a", excess=9, overflows=True)], "inconclusive", []),
        # A fault may be what makes the numbers too large.
        (
            [
                value("a", excess=9, harm=30.0, shows_in_outputs=True),
                value("c", "b", excess=9, overflows=True, harm=30.0),
            ],
            "faulty",
            [("a", "backend")],
        ),
        ([value("b", "a", excess=9, unset_buffer="cache", harm=90.0)], "healthy", []),
        ([value("out", "c", excess=math.inf, holds="output")], "faulty", []),
        # Rounding explains 3%, and the outputs are at 30 dB.
        ([value("b", "a", loss=0.03, harm=31.0)], "faulty", [("b", "precision")]),
        ([value("b", "a", loss=0.03, harm=60.0)], "healthy", []),
        ([value("b", "a", loss=0.03)], "inconclusive", []),
        ([value("b", "a", loss=0.03, is_float=False)], "healthy", []),
        ([value("b", "a", coarse="thinned")], "inconclusive", []),
        ([value("a", excess=9, reads_unverified_input=True)], "inconclusive", []),
        # The tap on b is wrong, and c has read the right value.
        (
            [
                value("b", "a", excess=9),
                value("c", "b", excess=9),
                value("c", "a", skips=("b",), ignores_skipped=True),
            ],
            "healthy",
            [],
        ),
        # Two faults in a row are both named.
        (
            [
                value("b", "a", excess=9),
                value("c", "b", excess=9, shows_in_outputs=True),
                through("c", "b", "a", excess=9, follows=("b",)),
            ],
            "faulty",
            [("b", "backend"), ("c", "backend")],
        ),
        # What c has read is not known, so c is not blamed.
        (
            [
                value("b", "a", excess=9),
                value("c", "b", excess=9),
                value("c", "a", excess=9, skips=("b",), ignores_skipped=True),
            ],
            "faulty",
            [("b", "backend")],
        ),
    ],
)
def test_a_verdict(changed, verdict, culprits):
    report = judge(chain(*changed))

    assert (report.verdict, named(report)) == (verdict, culprits)


def test_the_judge_imports_no_torch():
    code = "import sys, ettap.judge.verdict; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(("sqnr", "verdict"), [(math.inf, "healthy"), (14.0, "faulty")])
def test_a_loss_is_no_culprit_if_the_outputs_are_right(sqnr, verdict):
    evidence = chain(value("b", "a", loss=0.2, harm=13.0))
    run = replace(evidence.runs[0], outputs=Comparison("run", sqnr))

    assert judge(replace(evidence, runs=(run,))).verdict == verdict


@pytest.mark.parametrize(
    ("sqnr", "cancels", "verdict", "culprits"),
    [
        (25.0, True, "healthy", []),
        (-6.0, False, "inconclusive", []),
        (-6.0, True, "faulty", [("b", "precision")]),
    ],
)
def test_right_layers_do_not_make_far_outputs_healthy(sqnr, cancels, verdict, culprits):
    evidence = chain(value("b", "a", cancels=cancels, harm=sqnr))
    run = replace(evidence.runs[0], outputs=Comparison("run", sqnr), near_db=20.0, distance=sqnr)

    report = judge(replace(evidence, runs=(run,)))

    assert (report.verdict, named(report)) == (verdict, culprits)
