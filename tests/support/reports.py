def named(report):
    return [(culprit.module, culprit.kind) for culprit in report.culprits]


def assert_healthy(report):
    assert (report.verdict, report.culprits, report.causes) == ("healthy", [], []), report
