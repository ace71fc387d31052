"""The verdict on a mended program, once the checks that only `fix` makes are known."""

from dataclasses import replace

from ettap.report.report import Report


def with_failed_check(report: Report, finding: str) -> Report:
    """Such as a score on held-out data that is too low. `finding` says it in words."""
    return replace(report, verdict="faulty", doubts=[finding, *report.doubts])
