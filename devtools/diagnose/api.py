"""`ettap.diagnose`: lower, run, and name the layer at fault."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import nn
from torch.fx import GraphModule

from ettap._files import StrPath, existing
from ettap.backends import Backend, backend_named, backend_of
from ettap.devtools.diagnose import causes
from ettap.devtools.diagnose.bench import Bench, Lowering, TappedBuild
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.export_check import check_export
from ettap.devtools.diagnose.narrowing import narrowed
from ettap.devtools.diagnose.observer import find_hidden
from ettap.devtools.diagnose.outputs import Criteria, Results, same_results
from ettap.devtools.diagnose.pass_check import PassCheck
from ettap.devtools.diagnose.quantize import quantized, recipe_named
from ettap.devtools.diagnose.reference_loss import ReferenceLoss, reference_program
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.diagnose.shipped import check_shipped
from ettap.devtools.diagnose.subject import Model, Subject, prepare_subject
from ettap.devtools.diagnose.verdict import Findings, conclude
from ettap.devtools.record.inputs import Inputs
from ettap.devtools.report.report import Report
from ettap.devtools.run.command import Command, Template
from ettap.devtools.run.host import require_runtime, warm_up
from ettap.devtools.run.session import Target
from ettap.errors import EttapError
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.passes.selectors import Predicate, Selector


def diagnose(
    model: Model,
    inputs: Inputs | None = None,
    *,
    backend: str | None = None,
    partitioner: Partitioner | Sequence[Partitioner] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    method: str = "forward",
    transform_passes: Any = None,
    compile_config: Any = None,
    backend_config: Any = None,
    taps: Selector | Predicate | None = None,
    check_fidelity: bool = True,
    metric: Callable[[Any, Any], float] | None = None,
    min_score: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    quantize: str | None = None,
    calibration: Sequence[Any] | None = None,
    reference: Model | None = None,
    runner: Template | None = None,
    timeout: float | None = None,
    repeat: int = 2,
    shipped: StrPath | bytes | None = None,
    device_outputs: Any = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Lower a model with taps, run it on the real runtime, and say which layer is wrong, if any.

    The model and the inputs are never changed.

    Args:
        model: An `nn.Module`, an `ExportedProgram` or a .pt2; float, or quantized with PT2E.
        inputs: A tuple, or a list of tuples for calls in order on one loaded program. Without
            them a program's own example inputs are used, or else made-up ones.
        backend: A backend's name. The default is "xnnpack".
        partitioner: One or a list, in place of the backend's default.
        kwargs: Keyword inputs, the same for every call.
        dynamic_shapes: For `torch.export.export`.
        method: The module's method, or the key in a dict of exported programs.
        transform_passes: For `to_edge_transform_and_lower`, as is `compile_config`.
        backend_config: For `to_executorch`.
        taps: A selector from `ettap.taps`. The default taps every fused group's end.
        check_fidelity: Also build without taps, and compare the outputs.
        metric: `metric(reference, actual)` scores the outputs; higher is better.
        min_score: The least score that passes.
        atol: With `rtol`, a tolerance that the outputs must meet, and that decides which of a
            culprit's elements are listed as mismatches.
        quantize: Quantize first: "int8", "dynamic_int8" or "8da4w".
        calibration: A list of input tuples for `quantize`. The default is `inputs`.
        reference: The float model, for one that came quantized; or any rewritten graph of it.
        runner: A command template that runs each program, as for `run`; so is `timeout`.
        repeat: How often each program is run, to catch a fault that comes and goes.
        shipped: The user's own untapped .pte. It is run on the host, and through `runner`.
        device_outputs: What a device gave for `inputs`: each output of each call, in order, as
            tensors or raw bytes, for one run or several.
        progress: Is told of each long step.

    Raises:
        EttapError: If no diagnosis is possible. The message says why, and what to do.
    """
    criteria = Criteria.of(atol, rtol, metric, min_score)
    if calibration is not None and quantize is None:
        raise EttapError("calibration= is for quantize=. Pass that too, or leave both out.")
    known = backend_named(backend) if backend else backend_of(partitioner)
    known.set_up()
    target = Target(Command(runner) if runner else None, timeout)
    if not isinstance(repeat, int) or repeat < 1:
        raise EttapError(f"repeat is a number of runs, 1 or more; got {repeat!r}.")
    if shipped is not None and not isinstance(shipped, bytes):
        existing(shipped, "shipped program")
    if not runner:
        require_runtime(known)
        warm_up()
    recipe = quantize and recipe_named(quantize, known)
    tell = progress or (lambda step: None)

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        tell("Exporting")
        given = prepare_subject(
            model, inputs, kwargs=kwargs, dynamic_shapes=dynamic_shapes, method=method
        )
        subject, float_model = given, None
        if recipe:
            tell("Quantizing")
            subject = quantized(given, recipe, known, calibration)
        if reference is not None or recipe:
            float_model = reference_program(
                given.exported if reference is None else reference,
                given.arguments(given.calls[0]),
                dynamic_shapes,
            )
        partitioners, taps = _partitioners(known, partitioner, taps, subject.is_quantized)
        lowering = Lowering(known, partitioners, transform_passes, compile_config, backend_config)
        bench = Bench(subject, lowering, target, criteria.tolerance, tell)
        findings = Findings()

        examination, actual = _examine_program(
            findings, bench, subject, taps, repeat, check_fidelity=check_fidelity
        )
        tell("Checking the export and the graph passes")
        expected = _examine_graphs(findings, given, subject, examination)
        if shipped is not None or device_outputs is not None:
            tell("Running the shipped file")
            outcome = check_shipped(
                shipped,
                device_outputs,
                examination=examination,
                criteria=criteria,
                method=method,
                device=target,
                repeat=repeat,
            )
            findings.add_shipped(outcome, tapped_on_device=bool(runner))
        if given.made_up:
            findings.doubts.append(
                "The inputs were made up, and many faults show only on real data. Give real inputs."
            )
        if isinstance(model, nn.Module) and model.training and not isinstance(model, GraphModule):
            findings.notes.append("The model is in training mode. Call model.eval() if it matters.")
        loss = ReferenceLoss(examination, float_model) if float_model else None
        return conclude(
            findings,
            examination,
            criteria,
            expected=expected,
            actual=actual,
            loss=loss,
            builds=bench.builds,
        )


def _partitioners(
    backend: Backend, given: Any, taps: Selector | Predicate | None, is_quantized: bool
) -> tuple[list[Partitioner], Selector | Predicate | None]:
    """The partitioners without taps, so that the one from a lowering script can be given."""
    if given is None:
        if backend.partitioner is None:
            raise EttapError(f"{backend.title} has no default partitioner. Pass partitioner=.")
        given = backend.partitioner(is_quantized)
    listed = list(given) if isinstance(given, Sequence) else [given]
    if not listed:
        raise EttapError("partitioner= is an empty list. Give at least one.")
    wrappers = [
        p if isinstance(p, TappingPartitioner) else TappingPartitioner(p, taps) for p in listed
    ]
    return [wrapper.inner for wrapper in wrappers], taps or wrappers[0].taps


def _examine_program(
    findings: Findings,
    bench: Bench,
    subject: Subject,
    taps: Any,
    repeat: int,
    *,
    check_fidelity: bool,
) -> tuple[Examination, Results]:
    """Hold the program against the edge graph. Also returns the outputs that a user would get."""
    bench.progress("Lowering with taps")
    build = bench.tapped(taps)
    findings.notes += build.notices
    bench.progress("Running, and comparing each layer with PyTorch")
    first, *others = build.run(*[subject.calls] * repeat)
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
    if check_fidelity and not unsteady and not examination.is_random:
        bench.progress("Lowering without taps")
        actual = examination.own(bench.untapped_outputs(build))
        findings.fidelity = "bitwise" if same_results(actual, examination.results) else "changed"
        if findings.fidelity == "changed" and _taps_matter(
            findings, bench, build, examination, actual
        ):
            return examination, actual
    examination = narrowed(bench, build, examination, sparse=taps is not None)
    findings.add_run(examination)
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
