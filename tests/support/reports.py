import math
from dataclasses import asdict, replace

from ettap.report.report import Report
from ettap.report.types import Culprit, Detail, Error, Mismatch, OutputCheck, Row

HOSTILE = ["<script>document.title='run'</script>", "=cmd()", "a|b`c` <img src=x> [d](e)"]


def named(report):
    return [(culprit.module, culprit.kind) for culprit in report.culprits]


def assert_healthy(report):
    assert (report.verdict, report.culprits, report.causes) == ("healthy", [], []), report


def made_up_row(module, sqnr=130.0, **fields):
    error = Error(sqnr, 0.5, 0.5, 1.0, 0.5)
    detail = Detail(
        -1, 1, (1, 9, 2), (2, 8, 2), 1, 1, (0.1, math.inf), (Mismatch((0, 1), 2.5, 3.0),)
    )
    status = "ok" if sqnr > 90 else "wrong"
    place = (module, module, ("linear",), f"{module}.py:3", "XnnpackBackend", "fp32", (1, 2), 0)
    return replace(Row(*place, status, error, error, 90.0, detail=detail), **fields)


def made_up_report(rows):
    """For what only reads a report."""
    culprits = [
        Culprit("backend", r.module, (r.module,), r.ops, None, r.local_sqnr, "is wrong", r.name)
        for r in rows
        if r.status == "wrong"
    ]
    verdict = "faulty" if culprits else "healthy"
    return Report(verdict, "bitwise", 2, culprits, [], [], [], OutputCheck(50.0), rows, [], [])


def but_for_builds(report):
    return repr(asdict(replace(report, builds=0)))


def is_doubted_only_for_arm(report):
    """Whether every layer is right here, and all that is left is the forecast for a phone."""
    is_right = not report.culprits and all(row.status == "ok" for row in report.rows)
    return is_right and ["--device cortex-a76" in doubt for doubt in report.doubts] == [True]
