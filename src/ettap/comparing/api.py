"""`ettap.diff`. Two reports are compared without torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ettap._files import existing
from ettap._kinds import KINDS, Kind, kind_of
from ettap.errors import EttapError
from ettap.recording.format import is_recording
from ettap.report.changes import of_two_reports
from ettap.report.diff import Diff, worst_first
from ettap.report.report import Report

_COMPARED: tuple[Kind, ...] = ("report", "recording", "program")


def diff(
    before: Any,
    after: Any,
    *,
    inputs: Any = None,
    threshold: float = 3.0,
    max_drop: float | None = None,
    **options: Any,
) -> Diff:
    """Say whether a model has got worse: in its score, outputs, layers, share delegated or size.

    Args:
        before: A report, a recording or a lowered program; or the file of one. So is `after`.
            Recordings are diagnosed, and compared as their reports are: module by module. Beside
            a program, a recording stands for its own.
        inputs: For recordings and programs, as `diagnose` takes them. The default is those of the
            first recording.
        threshold: How many dB the outputs or a layer may lose.
        max_drop: How far a score may fall. By default, as far as chance would move it.
        options: `method`, `runner`, `device`, `timeout` and `trust`, as for `diagnose`.
    """
    for name, value in {"threshold": threshold, "max_drop": max_drop or 0}.items():
        if not isinstance(value, int | float) or not value >= 0:
            raise EttapError(f"{name} is a number, 0 or more; got {value!r}.")
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - {"method", "runner", "device", "timeout", "trust"}:
        raise EttapError(f"diff has no option {min(unknown)}=. Pass it to diagnose.")
    kinds = _kind(before), _kind(after)
    if {*kinds} == {"report", "program"}:
        raise EttapError(
            "A report cannot be compared with a .pte. Give two of one kind, or judge the .pte "
            "against its model: `ettap diagnose MODEL --shipped FILE`."
        )
    if kinds == ("report", "report"):
        if unused := [*["inputs"] * (inputs is not None), *options]:
            raise EttapError(f"Two reports are not run again, so leave out {unused[0]}=.")
        return _of_reports(_report(before), _report(after), threshold, max_drop)

    from ettap.api import diagnose
    from ettap.comparing import running

    if "program" in kinds:
        if max_drop is not None:
            raise EttapError("Programs have no score, so leave out max_drop=.")
        return Diff(running.of_programs(before, after, inputs, options), [])
    if "report" in kinds:
        reports = (
            _report(each) if kind == "report" else diagnose(each, inputs, **options)
            for each, kind in zip((before, after), kinds, strict=True)
        )
        return _of_reports(next(reports), next(reports), threshold, max_drop)
    old, new, figures = running.of_recordings(before, after, inputs, options)
    found = _of_reports(old, new, threshold, max_drop)
    return replace(found, figures=[*found.figures, *figures])


def _kind(given: Any) -> Kind:
    if isinstance(given, Report):
        return "report"
    if is_recording(given) or hasattr(given, "chosen"):
        return "recording"
    if isinstance(given, bytes) or hasattr(given, "executorch_program"):
        return "program"
    if not (isinstance(given, str) or hasattr(given, "__fspath__")):
        raise EttapError(f"Cannot compare a {type(given).__name__}. Diagnose it first.")
    file = existing(given, "report, recording or program")
    if (kind := kind_of(file)) == "exported":
        raise EttapError(
            f"{str(file)!r} is {KINDS[kind][0]}. Diagnose each with `ettap diagnose MODEL --json "
            "FILE`, and compare the two reports."
        )
    existing(given, "report, recording or program", kinds=_COMPARED)
    return kind or ("program" if Path(given).suffix.lower() == ".pte" else "report")


def _report(given: Any) -> Report:
    return given if isinstance(given, Report) else Report.load(given)


def _of_reports(old: Report, new: Report, threshold: float, max_drop: float | None) -> Diff:
    earlier, later = ({(row.method, row.module) for row in each.rows} for each in (old, new))
    if earlier and later and earlier.isdisjoint(later):
        raise EttapError("The two reports have no module in common. Give two of the same model.")
    figures, layers = of_two_reports(old, new, threshold, max_drop)
    outputs = old.outputs.sqnr, new.outputs.sqnr
    return Diff(figures, worst_first(layers), (old.verdict, new.verdict), outputs)
