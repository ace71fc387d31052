"""The steps of a diagnosis: build, run, measure, look closer, and judge."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ettap._processes import Waiters, cores, result_of
from ettap.backends import backend_for
from ettap.calls.additions import AddedCalls
from ettap.diagnosis.accuracy import on_the_target, scorer_of
from ettap.diagnosis.app_options import without_app_options
from ettap.diagnosis.compression import as_asked_for, without_compression
from ettap.diagnosis.conclude import with_criteria
from ettap.diagnosis.control_flow import with_branches
from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.diagnosis.hidden_by_taps import find_hidden
from ettap.diagnosis.language import Forms, LanguageProbe
from ettap.diagnosis.memory_plan import overlap
from ettap.diagnosis.refine import refined
from ettap.diagnosis.shipped import with_shipped
from ettap.diagnosis.simulator import with_the_simulator
from ettap.diagnosis.without_a_runtime import measured_in_pytorch, what_is_left
from ettap.eager.interpreter import Interpreter
from ettap.errors import (
    CannotLowerError,
    RunError,
    RuntimeNotInstalledError,
    StageError,
    first_line,
)
from ettap.etrecord.facts import LoweredProgram, changed_operators, facts_of
from ettap.etrecord.inputs import Call, misplaced, slots_of_graph
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import size_of
from ettap.jobs.builder import Build, Builder
from ettap.jobs.job import Job, Method
from ettap.judge.verdict import combined, judge
from ettap.measure.evidence import Check, Comparison, Evidence
from ettap.measure.export import measure_export, measure_recorded_export
from ettap.measure.kernel_passes import measure_kernel_passes
from ettap.measure.last_step import differs_in_the_last_step
from ettap.measure.outputs import ExpectedOutputs, Results, same_results, worst_sqnr
from ettap.measure.passes import measure_passes
from ettap.measure.quantizer import measure_quantizer
from ettap.measure.repeats import first_difference, initial_state
from ettap.measure.run import MeasuredRun
from ettap.measure.scoring import Score
from ettap.measure.summary import program_summary
from ettap.model.exported import ExportedModel
from ettap.model.schemes import Pt2eScheme
from ettap.noise.constants import BLOWN_UP_DB
from ettap.report.report import Report
from ettap.report.types import Cause
from ettap.targets.results import Outputs
from ettap.targets.trace import Trace

_LAST_STEP = (
    "Without taps some outputs are one quantization step away. They were judged too, as results "
    "of the last layer, and its rounding explains them."
)
_NO_PLAIN_BUILD = (
    "Its weights are compressed, so its layers were held only to a wide bound. A further build, "
    "without the compression, would hold them to the usual one."
)
_NO_SEARCH = (
    "Further builds would tell whether the memory plan is at fault, or which tap hides the fault."
)


@dataclass(frozen=True)
class Diagnosis:
    """A report, and the builds and measurements behind it."""

    report: Report
    measured: dict[str, MeasuredRun]
    """By method. There are none if the program did not run."""
    untapped: LoweredProgram | None = None
    builder: Builder | None = None
    """With its builds, for `examine_again`."""
    added: Mapping[str, tuple[AddedCalls, MeasuredRun | None]] = field(default_factory=dict)
    """By method: the calls that ettap added, and their run."""
    calls: list[Call] | None = None
    """Those that were tapped, if it is of one method. Of many files, they are not the first."""
    lack: RuntimeNotInstalledError | None = None
    """If its backend was not run."""


@dataclass(frozen=True)
class _ProgramEvidence:
    """What the runs of a program have shown."""

    evidence: Evidence
    measured: MeasuredRun
    actual: Results
    """The outputs that a user would get."""
    uncompressed: Results | None
    """Those of a build with float weights, if a converter compresses them."""


class _DisagreementError(Exception):
    """A tapped build from another process is not seen to give the untapped program's bits."""


def examine(builder: Builder) -> Diagnosis:
    """Of one method. Raises a `StageError` if the program does not lower, load or run."""
    try:
        return _examined(builder)
    except (_DisagreementError, StageError):
        if not builder.is_borrowed:
            raise
    builder.job.progress("Lowering here, since the other process's build may differ")
    builder.start_again()
    return _examined(builder)


def examine_again(earlier: Diagnosis, job: Job) -> Diagnosis:
    """On the builds of `earlier`. `job` has other calls."""
    assert earlier.builder is not None
    return _examined(earlier.builder.for_another_job(job))


def _examined(builder: Builder) -> Diagnosis:
    job, name = builder.job, builder.method
    job.progress("Lowering with taps")
    method, build = job.methods[name], builder.tapped(job.taps)
    debugger = MethodDebugger(builder, method.subject.calls)
    lack = job.target.lack_for(plan_of(build.program.executorch_program, name))
    ran = _of_the_graph(debugger, build, lack) if lack else _of_the_program(debugger, method, build)
    measured = ran.measured
    job.progress("Checking the export and the graph passes")
    score = _on_own_data(debugger, build, measured) if job.criteria.has_own_data else None
    evidence = _with_the_graphs(ran, debugger, build, score)
    evidence = with_shipped(evidence, debugger, measured)
    if evidence.program and any(each.check == "untapped" for each in evidence.comparisons):
        size = size_of(builder.untapped)
        evidence = replace(evidence, program=replace(evidence.program, size=size))
    notes = (*build.tapped.notices, *evidence.notes)
    report = combined({name: judge(replace(evidence, notes=notes))}, builder.builds, job.notes)
    untapped = None if report.fidelity == "unchecked" else builder.untapped
    return Diagnosis(report, {name: measured}, untapped, builder, lack=lack)


def _on_own_data(debugger: MethodDebugger, build: Build, measured: MeasuredRun) -> Score:
    job = debugger.job
    job.progress("Scoring the lowered program")
    with on_the_target(job, debugger.method, debugger.shipping(build), measured.graph) as start:
        return scorer_of(job, debugger.method).score(start)


def _planned(job: Job, method: Method) -> dict[Check, int]:
    return {
        "run": job.repeat,
        "layout": 1,
        "state": 1,
        "passes": 1,
        "criteria": 1,
        "untapped": job.repeat if job.options.get("check_fidelity", True) else 0,
        "export": int(method.given.module is not None or method.module_run is not None),
    }


def _of_the_graph(
    debugger: MethodDebugger, build: Build, lack: RuntimeNotInstalledError
) -> _ProgramEvidence:
    """In place of `_of_the_program`, where that cannot run."""
    job, method = debugger.job, debugger.job.methods[debugger.method]
    job.progress("Running the edge graph in PyTorch")
    measured = measured_in_pytorch(debugger, build)
    evidence = Evidence(
        _planned(job, method) | {"run": 1, "layout": 0, "untapped": 0},
        (measured.run,),
        calls=len(debugger.calls),
        doubts=method.all_doubts,
        notes=method.notes,
        not_run=what_is_left(lack),
    )
    return _ProgramEvidence(evidence, measured, measured.outputs, None)


def _of_the_program(debugger: MethodDebugger, method: Method, build: Build) -> _ProgramEvidence:
    """Hold the program against the edge graph."""
    job = debugger.job
    job.progress("Running, and comparing each layer with PyTorch")
    planned = _planned(job, method)
    trace, first, repeats, early = _run_and_measured(debugger, build, planned["untapped"])
    varies = [
        first_difference(build.record, zip(trace.calls, t.calls, strict=True)) for t in repeats
    ]
    probes = [
        first,
        *(debugger.probe(build, t) if at else first for t, at in zip(repeats, varies, strict=True)),
    ]
    probe = next((probe for probe in probes if probe.at_fault), first)
    if any(item.unset_buffer for each in probes for item in each.measured.measurements):
        # What it starts with is chance. Each run is judged, so only their outputs have to agree.
        agree = (same_results(each.measured.outputs, first.measured.outputs) for each in probes[1:])
        varies = [None if same else at for same, at in zip(agree, varies, strict=True)]

    found, notes, untapped = [], list[str](), list[Results]()
    doubts = list(method.all_doubts)
    if any(varies) or probe.measured.is_random:
        planned["untapped"] = 0  # No two runs agree, so the taps cannot be told from chance.
        if debugger.builder.is_borrowed and probe.at_fault:
            raise _DisagreementError
    else:
        layout, notes = _input_layout(method, first)
        found += layout
        if planned["untapped"]:
            job.progress("Lowering without taps")
            own = early or debugger.untapped_runs(debugger.builder.untapped, build, job.repeat)
            untapped = list(map(probe.measured.graph.own, own))
            agrees = any(same_results(run, probe.measured.outputs) for run in untapped)
            if debugger.builder.is_borrowed and not agrees:
                raise _DisagreementError
            varies += ["the outputs" for run in untapped if not same_results(run, untapped[0])]
            _compare_operators(debugger, probe, untapped[0], notes, doubts)
        found += _fidelity(debugger, probe, untapped, planned, notes, is_steady=not any(varies))
    planned.setdefault("memory", sum(item.check == "memory" for item in found))
    is_void = planned["memory"] or any(item.spoiled_by_taps for item in found)
    closest = probe if is_void else _closest(debugger, probe, notes)
    judged = [closest if each is probe else each for each in probes]
    uncompressed = None
    if probe.measured.is_compressed and not is_void:
        job.progress("Lowering without weight compression")
        plain, judged = without_compression(debugger), list(map(as_asked_for, judged))
        try:
            judged.append(_closest(plain, plain.probe(plain.tapped(job.taps)), notes))
            uncompressed = judged[-1].measured.outputs
        except CannotLowerError:
            doubts.append(_NO_PLAIN_BUILD)
        planned["run"] += 1
        debugger.builder.builds += plain.builder.builds
    used = job.target.backends_of(plan_of(build.program.executorch_program, debugger.method))
    simulated = [backend for backend in used if backend.backend_id in job.target.simulated]
    evidence = Evidence(
        planned,
        tuple(each.measured.run for each in judged),
        comparisons=tuple(found),
        varies_in=next(filter(None, varies), None),
        calls=len(debugger.calls),
        doubts=tuple(doubts),
        tapped_on_device=bool(job.target.runner),
        simulated=job.is_simulated or bool(simulated),
        notes=(*method.notes, *filter(None, (each.simulation_note for each in simulated)), *notes),
    )
    expected = probe.measured.expected.values
    runs = untapped or [each.measured.outputs for each in probes]
    worst = min(runs, key=lambda run: worst_sqnr(reference=expected, actual=run))
    return _ProgramEvidence(evidence, closest.measured, worst, uncompressed)


def _closest(debugger: MethodDebugger, probe: MeasuredBuild, notes: list[str]) -> MeasuredBuild:
    """With closer taps, a look into branches and a simulation, as far as its suspects need them."""
    closest, more = refined(debugger, probe, has_own_taps=debugger.job.taps is not None)
    notes += (*more, *without_app_options(debugger, probe))
    return with_the_simulator(debugger, with_branches(debugger, closest, notes), notes)


def _run_and_measured(
    debugger: MethodDebugger, build: Build, untapped: int
) -> tuple[Trace, MeasuredBuild, list[Trace], list[list[Outputs]]]:
    """The first run, its probe, the other runs, and those of the untapped program if it is at hand.

    The later runs take turns in the runtime's worker while the first is measured.
    """
    job, builder = debugger.job, debugger.builder
    with contextlib.closing(build.runs(debugger.calls, job.repeat)) as runs, Waiters(1) as waiter:
        trace, early = next(runs), None
        if job.target.runner or job.is_simulated or cores() == 1:
            return trace, debugger.probe(build, trace), list(runs), []
        repeats = waiter.submit(list, runs)
        if untapped and job.lowering.own_build:
            early = waiter.submit(debugger.untapped_runs, builder.untapped, build, untapped)
        first = debugger.probe(build, trace)
        return trace, first, result_of(repeats), result_of(early) if early else []


def _compare_operators(
    debugger: MethodDebugger,
    probe: MeasuredBuild,
    untapped: Results,
    notes: list[str],
    doubts: list[str],
) -> None:
    """Whoever chooses taps may mean to split a kernel. The default ones must not."""
    is_bitwise = same_results(untapped, probe.measured.outputs)

    backends = (backend_for(each.name) for each in probe.build.record.manifest.instructions)
    if is_bitwise and not any(backend.always_compares_operators for backend in backends):
        return
    programs = debugger.builder.untapped, probe.build.program
    before, after = (facts_of(each, debugger.method).operators for each in programs)
    if isinstance(before, str) or isinstance(after, str):
        why = before if isinstance(before, str) else after
        notes.append(f"The payloads' operators could not be compared ({why}).")
    elif change := changed_operators(before, after):
        said = f"Tapping {change}, so some rows are of kernels that do not ship."
        if is_bitwise or debugger.job.taps is not None:
            notes.append(said + " The outputs are bitwise equal all the same." * is_bitwise)
        else:
            doubts.append(f"{said} Choose taps that leave those alone, with taps=.")


def _fidelity(
    debugger: MethodDebugger,
    probe: MeasuredBuild,
    untapped: list[Results],
    planned: dict[Check, int],
    notes: list[str],
    *,
    is_steady: bool,
) -> Iterator[Comparison]:
    """The proof is of the tapped program. It holds for the other as far as they agree."""
    expected, tapped = probe.measured.expected, probe.measured.outputs
    found = [Comparison("untapped", float("inf"), is_bitwise=True)] * len(untapped)
    is_hidden = False
    for index, run in enumerate(untapped):
        if same_results(run, tapped):
            continue
        gap = worst_sqnr(reference=tapped, actual=run)
        found[index] = Comparison("untapped", gap)
        if gap >= expected.format.harmless_db:
            continue
        if differs_in_the_last_step(probe.measured, run):
            notes += [_LAST_STEP] * (_LAST_STEP not in notes)
        else:
            problems, with_taps = (
                expected.compare("untapped", run).problems,
                expected.problem(tapped),
            )
            is_hidden |= bool(problems and not with_taps)
            sqnrs = [worst_sqnr(reference=expected.values, actual=each) for each in (run, tapped)]
            is_far_better = bool(probe.at_fault) and sqnrs[0] > sqnrs[1] + BLOWN_UP_DB
            is_spoiled = bool((with_taps or is_far_better) and not problems)
            found[index] = Comparison("untapped", gap, problems, False, spoiled_by_taps=is_spoiled)

    is_wrong = (
        probe.at_fault or probe.measured.run.outputs.problems or not all(c.is_close for c in found)
    )
    is_unsound = is_wrong and facts_of(probe.build.program, debugger.method).overlaps_live_values
    if is_steady and (is_hidden or is_unsound) and debugger.job.lowering.obstacle:
        planned["memory"] = int(bool(is_unsound))
        notes.append(_NO_SEARCH)
    elif is_steady and (is_hidden or is_unsound):
        if memory := overlap(debugger, probe):
            yield memory
        elif is_hidden:
            found[0] = replace(found[0], suspects=find_hidden(debugger, probe))
    yield from found


def _input_layout(method: Method, probe: MeasuredBuild) -> tuple[list[Comparison], list[str]]:
    """The diagnosis converts inputs to the program's layout. Does it matter if a user does not?

    There are causes if it does, and otherwise notes.
    """
    subject, passed = method.subject, Comparison("layout", float("inf"))
    if not (slots := misplaced(subject.given, slots_of_graph(subject.exported))):
        return [passed], []

    def messages(effect: str) -> Iterator[str]:
        for slot in slots:
            is_contiguous = list(slot.dim_order) == sorted(slot.dim_order)
            layout = "" if is_contiguous else "memory_format=torch.channels_last"
            yield (
                f"Input {slot.name!r} is not in the memory layout that the program was exported "
                f"with. {effect} Call .contiguous({layout}) on it. The layers were judged on a "
                "converted copy."
            )

    try:
        outputs = [call.outputs or () for call in probe.build.run(subject.given).calls]
        if same_results(probe.measured.graph.own(outputs), probe.measured.outputs):
            copes = "This runtime's Python API copes; an application's may not."
            converted = "ettap converts it for a runner; an application has to do that itself."
            return [passed], [*messages(converted if probe.build.target.runner else copes)]
        effect, breaks = "The runtime misreads it.", True
    except RunError:
        effect, breaks = "The runtime refuses it.", False
    return [replace(passed, cause=Cause("input_layout", m, breaks)) for m in messages(effect)], []


def _with_the_graphs(
    ran: _ProgramEvidence, debugger: MethodDebugger, build: Build, score: Score | None
) -> Evidence:
    """Hold each graph against the one before it, and the outputs against the earliest."""
    evidence, measured, actual, language = ran.evidence, ran.measured, ran.actual, None
    job, method = debugger.job, debugger.job.methods[debugger.method]
    given, subject = method.given, method.subject
    exported = ExpectedOutputs(Interpreter(subject.exported), subject.calls)
    expected, against = exported.values, "the exported program"
    if not measured.is_random:
        state, of_the_edge = initial_state(build.record, measured.expected)
        evidence, edge = evidence.with_(state), Interpreter(measured.graph.program)
        if job.lowering.backend.kernels and subject.is_quantized:
            evidence = replace(evidence, program=program_summary(measured))
            measured = measure_kernel_passes(job.lowering.backend, exported, edge, of_the_edge)
            planned: dict[Check, int] = {
                **evidence.planned,
                "passes": 0,
                "run": evidence.planned["run"] + 1,
            }
            evidence = replace(evidence, planned=planned, runs=(measured.run, *evidence.runs))
        else:
            passes, unmatched = measure_passes(exported, edge, of_the_edge)
            evidence = replace(evidence, passes=passes, unmatched_by_passes=unmatched)
        if method.prompt:
            forms = Forms(exported.values, of_the_edge, actual, ran.uncompressed)
            language = LanguageProbe(debugger, build, method.prompt, forms)
        if isinstance(method.scheme, Pt2eScheme):
            evidence = _with_the_quantizer(evidence, method.scheme, subject)
        if given.module is not None:
            own = expected if given is subject else Interpreter(given.exported).results(given.calls)
            export, eager = measure_export(given, own)
            evidence = evidence.with_(export)
            expected, against = (eager, "the module") if given is subject else (expected, against)
        elif method.module_run:
            evidence = evidence.with_(measure_recorded_export(given, *method.module_run))
    against = "the quantized model" if subject.is_quantized else against
    if method.prompt:
        evidence = replace(evidence, text=method.prompt.continued(actual))
        if cause := method.prompt.cause:
            evidence = evidence.with_(Comparison("state", float("nan"), cause=cause))
    sides = method.float_model, (against, expected), actual
    return with_criteria(
        evidence, measured, job.criteria, *sides, score, language, given.exported, job.progress
    )


def _with_the_quantizer(evidence: Evidence, scheme: Pt2eScheme, subject: ExportedModel) -> Evidence:
    evidence = replace(evidence, planned={**evidence.planned, "quantizer": 1})
    try:
        return replace(evidence, quantizer=measure_quantizer(scheme, subject))
    except Exception as error:  # The user's quantizer may not bear a second use.
        note = f"The quantizer could not prepare the model again ({first_line(error)})."
        return replace(evidence, notes=(*evidence.notes, note))
