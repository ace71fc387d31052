"""The steps of a diagnosis: lower, run, check the observer, narrow down, and look upstream."""

from dataclasses import dataclass, replace

from executorch.exir import ExecutorchProgramManager

from ettap.devtools.diagnose import causes
from ettap.devtools.diagnose.bench import Bench, TappedBuild
from ettap.devtools.diagnose.blur import unblurred
from ettap.devtools.diagnose.branches import culprits_of
from ettap.devtools.diagnose.case import Case, Method
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.export_check import check_export
from ettap.devtools.diagnose.narrowing import narrowed
from ettap.devtools.diagnose.observer import find_hidden
from ettap.devtools.diagnose.outputs import Results, same_results
from ettap.devtools.diagnose.pass_check import PassCheck
from ettap.devtools.diagnose.reference_loss import ReferenceLoss
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.diagnose.shipped import check_shipped
from ettap.devtools.diagnose.subject import Subject
from ettap.devtools.diagnose.verdict import Findings, combined, conclude
from ettap.devtools.report.report import Report


@dataclass(frozen=True)
class Diagnosis:
    report: Report
    examinations: dict[str, Examination]
    """By method. There are none if the program did not run."""
    untapped: ExecutorchProgramManager | None = None


def examine(case: Case) -> Diagnosis:
    """Raises a `StageError` if the program does not lower, load or run."""
    builder = case.builder()
    case.progress("Lowering with taps")
    reports, examinations = {}, {}
    for name, build in builder.tapped(case.taps).items():
        method = case.methods[name]
        bench = Bench(builder, name, method.subject.calls, case.criteria.tolerance, case.progress)
        reports[name], examinations[name] = _examine_method(case, method, bench, build)
    report = combined(reports)
    report = replace(
        report, builds=builder.builds, notes=builder.notices + report.notes + case.notes
    )
    return Diagnosis(
        report, examinations, None if report.fidelity == "unchecked" else builder.untapped
    )


def _examine_method(
    case: Case, method: Method, bench: Bench, build: TappedBuild
) -> tuple[Report, Examination]:
    findings = Findings()
    examination, actual = _examine_program(findings, case, method.subject, bench, build)
    case.progress("Checking the export and the graph passes")
    expected = _examine_graphs(findings, method.given, method.subject, examination)
    shipped, device_outputs = case.options.get("shipped"), case.options.get("device_outputs")
    if shipped is not None or device_outputs is not None:
        case.progress("Running the shipped file")
        outcome = check_shipped(
            shipped,
            device_outputs,
            examination=examination,
            criteria=case.criteria,
            method=bench.method,
            device=case.target,
            repeat=case.repeat,
        )
        findings.add_shipped(outcome, tapped_on_device=bool(case.target.runner))
    if method.given.made_up:
        findings.doubts.append(
            "The inputs were made up, and many faults show only on real data. Give real inputs."
        )
    if build.spared and examination.judge.is_coarse and not findings.culprits:
        findings.doubts.append(
            "The taps were thinned, and below fp32 a small fault can hide in the rounding of "
            "several layers. Raise tap_budget, or select a part of the model with taps=."
        )
    loss = ReferenceLoss(examination, method.float_model) if method.float_model else None
    report = conclude(
        findings, examination, case.criteria, expected=expected, actual=actual, loss=loss
    )
    return report, examination


def _examine_program(
    findings: Findings, case: Case, subject: Subject, bench: Bench, build: TappedBuild
) -> tuple[Examination, Results]:
    """Hold the program against the edge graph. Also returns the outputs that a user would get."""
    bench.progress("Running, and comparing each layer with PyTorch")
    first, *others = build.run(*[subject.calls] * case.repeat)
    examination = bench.examine(build, first)
    unsteady = [(run, c) for run in others if (c := causes.nondeterminism(build, first, run))]
    if unsteady:
        findings.causes.append(unsteady[0][1])
        for run, _ in unsteady:
            if not examination.at_fault():
                examination = bench.examine(build, run)
    else:
        harmful, harmless = causes.input_layout(subject, build, first)
        findings.causes += harmful
        findings.notes += harmless

    actual = examination.results
    if case.options.get("check_fidelity", True) and not unsteady and not examination.is_random:
        bench.progress("Lowering without taps")
        actual = examination.replay.own(bench.untapped_outputs(build))
        findings.fidelity = "bitwise" if same_results(actual, examination.results) else "changed"
        if findings.fidelity == "changed" and _taps_matter(
            findings, bench, build, examination, actual
        ):
            return examination, actual
    examination = narrowed(bench, build, examination, sparse=case.taps is not None)
    if case.taps is None and not build.spared:
        examination = unblurred(bench, build, examination)
    findings.add_run(examination, culprits_of(bench, examination, build.snapshot.branch_specs))
    return examination, actual


def _taps_matter(
    findings: Findings, bench: Bench, build: TappedBuild, tapped: Examination, untapped: Results
) -> bool:
    """The taps changed the outputs. If they hid a fault or made one, report that, and say so."""
    with_taps, without = (
        tapped.judge.problem(results, even_if_quantized=True)
        for results in (tapped.results, untapped)
    )
    if without and not with_taps:
        findings.problems.append(without)
        findings.culprits += map(tapped.culprit, tapped.at_fault())
        findings.culprits += find_hidden(bench, build, tapped)
        return True
    if with_taps and not without:
        findings.doubts.append(
            "The taps themselves make the outputs wrong; without taps they are right. The rows "
            "describe the tapped program only. Choose other taps with taps=."
        )
        return True
    if tapped.judge.is_quantized and not without:
        findings.doubts.append(
            "The taps changed the outputs, and in a quantized model that may hide a fault. "
            "Choose taps that leave the fusions alone."
        )
    return False


def _examine_graphs(
    findings: Findings, given: Subject, subject: Subject, examination: Examination
) -> Results:
    """Hold each graph against the one before it. Returns the outputs of the earliest."""
    exported = Replay(subject.exported).results(subject.calls)
    passes = PassCheck(subject.exported, exported, examination)
    findings.culprits += passes.culprits
    findings.unmatched += passes.unmatched
    findings.problems += filter(None, [passes.problem])
    if examination.is_random or given.module is None:
        return exported
    as_exported = exported if given is subject else Replay(given.exported).results(given.calls)
    eager, culprit = check_export(given, as_exported)
    findings.culprits += filter(None, [culprit])
    return eager if given is subject else exported
