"""`ettap.diff`, which takes recordings as well as reports."""

from ettap._files import StrPath
from ettap.errors import EttapError
from ettap.recording.format import is_recording
from ettap.report.diff import Diff, diff_of
from ettap.report.report import Report


def diff(before: Report | StrPath, after: Report | StrPath, *, threshold: float = 3.0) -> Diff:
    """Compare two reports of one model, module by module: backends fuse and name nodes apart.

    A layer is worse if it is newly at fault, or has lost more than `threshold` dB. Local errors
    that rounding explains in both, in the same precision, are no change. Each side may be a
    report's file, or a recording, which is diagnosed on its own inputs.
    """

    def report(given: Report | StrPath) -> Report:
        if isinstance(given, Report) or not is_recording(given):
            return given if isinstance(given, Report) else Report.load(given)
        from ettap.api import diagnose  # Two reports are compared without torch.

        return diagnose(given)

    if not isinstance(threshold, int | float) or not threshold >= 0:
        raise EttapError(f"threshold is a number of dB, 0 or more; got {threshold!r}.")
    return diff_of(report(before), report(after), threshold)
