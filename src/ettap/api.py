"""The functions that take a model: `diagnose`, `fix`, `ablate`, `extract` and `repro`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack, cast

from torch import nn
from torch.export import ExportedProgram

from ettap import _upstream
from ettap._cpython import libraries_not_collected
from ettap._files import StrPath, space_checked
from ettap.backends import backend_of, known_backends
from ettap.diagnosis.accuracy import scorer_of, with_float_score
from ettap.diagnosis.added_calls import ablated_with_added_calls
from ettap.diagnosis.failures import diagnosis_of
from ettap.diagnosis.generate import with_prompt
from ettap.diagnosis.methods import each_diagnosed, joined, on_the_worst_core
from ettap.diagnosis.overlay import check_overlay, with_overlay
from ettap.diagnosis.subgraphs import SubgraphExtractor
from ettap.errors import CannotLowerError, EttapWarning
from ettap.fixing.procedure import checked_size, fixed
from ettap.fixing.quantization_fix import SearchOptions
from ettap.jobs.job import AnyInputs, Job, Options
from ettap.jobs.opening import opened_job, with_own_build
from ettap.jobs.to_files import lower_to_files
from ettap.model.exported import Model
from ettap.model.input_files import InputFiles
from ettap.options import FIXED, ModelKind, Request, refuse_unused
from ettap.passes.graph.units import units_with
from ettap.passes.selectors import Predicate, Selector, as_selector
from ettap.recording.format import is_recording
from ettap.recording.hooks import unheard
from ettap.recording.recipe import by_recipe
from ettap.recording.recording import Recording, RecordingFile
from ettap.report.ablation import Ablation
from ettap.report.fix import Fix
from ettap.report.report import Report
from ettap.reproduction.folder import Repro, check_folder, write_repro
from ettap.search.ablate import ablation, trials_of
from ettap.search.schedule import scheduled


@contextlib.contextmanager
def _opened(
    model: Model | Recording,
    inputs: AnyInputs,
    options: Options,
    command: str = "diagnose",
    **own: Any,
) -> Iterator[Job]:
    """`own` are those arguments of the function `command` that are no part of the job."""
    request = Request(command, {"inputs": inputs, **options, **own}, _kind_of(model))
    refuse_unused(request)
    given = {name: value for name, value in options.items() if value is not None}
    options = cast(Options, given | FIXED.get(command, {}))
    if isinstance(inputs, str | os.PathLike):
        inputs = InputFiles([inputs])
    if isinstance(inputs, InputFiles):
        inputs.is_screened = command in ("diagnose", "fix", "repro")
    with contextlib.ExitStack() as stack:
        for each in (_upstream.exclusive, unheard, space_checked, libraries_not_collected):
            stack.enter_context(each())
        if is_recording(model):
            model = RecordingFile(cast(StrPath, model), trust=options.get("trust", False))
        if "recipe" in options:
            model, options = by_recipe(model, inputs, options)
        job = stack.enter_context(opened_job(model, inputs, options, command))
        refuse_unused(_informed(request, job := with_prompt(job)))
        if command in ("ablate", "extract"):
            job.target.as_one(command)
        if job.recorded.obstacle and command in ("fix", "ablate", "repro"):
            raise CannotLowerError(
                f"{command} has to lower the model again. {job.recorded.obstacle}"
            )
        job = with_float_score(_with_the_files(job, inputs))
        is_checked = options.get("check_fidelity", True)
        yield stack.enter_context(with_own_build(job)) if is_checked else job


def _with_the_files(job: Job, inputs: AnyInputs) -> Job:
    """Calls that are not all tapped are still all scored. The report tells of each conversion."""
    (name, method), *others = job.methods.items()
    if method.files and job.criteria.metric and job.criteria.samples is None and not others:
        job = replace(job, criteria=replace(job.criteria, samples=method.files))
    if isinstance(samples := job.criteria.samples, InputFiles):
        next(scorer_of(job, name).pieces("all"))  # Its notes come with reading.
    given = (inputs, job.options.get("calibration"), samples)
    notes = (note for each in given if isinstance(each, InputFiles) for note in each.notes)
    return replace(job, notes=[*job.notes, *dict.fromkeys(notes)])


def _kind_of(model: Model | Recording) -> ModelKind:
    if isinstance(model, Recording) or is_recording(model):
        return "capture" if isinstance(model, Recording) else "file"
    methods = model.values() if isinstance(model, Mapping) else [model]
    return "module" if any(isinstance(each, nn.Module) for each in methods) else "program"


def _informed(request: Request, job: Job) -> Request:
    """With what only the prepared model can tell. A backend that ettap lacks may be any."""
    used = {backend_of(each).backend_id for each in job.lowering.partitioners}
    others = {each.backend_id for each in known_backends()} - {job.lowering.backend.backend_id}
    return replace(
        request,
        can_quantize_again=any(method.scheme for method in job.methods.values()),
        prompt_feeds_every_method=all(method.prompt for method in job.methods.values()),
        partitioner_is_of_the_backend=not (request.has("partitioner") and used <= others),
    )


def diagnose(
    model: Model | Recording,
    inputs: AnyInputs = None,
    *,
    overlay: StrPath | None = None,
    **options: Unpack[Options],
) -> Report:
    """Lower a model with taps, run it on the real runtime, and say which layer is wrong, if any.

    If the program does not lower, load or run, the layer is searched for as `ablate` does. The
    model and the inputs are never changed. Here and in the functions that share these options, one
    that would have no effect is an error.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, a dict of those by method, or a .pt2; float,
            or quantized with PT2E. Or a recording: what `ettap.capture` has seen, or its file.
        inputs: A tuple or a dict of keyword arguments, such as a tokenizer's output; or a list of
            those, for calls in order on one loaded program. A dict of all that by method makes one
            program of several methods. A path is read as `--inputs` reads it. Without inputs a
            program's own example inputs are used, or else made-up ones.
        prompt: In place of inputs, for a language model: a text, which the reference continues.
        text: A file whose first 512 tokens a language model is scored on. Its first words are the
            default `prompt`.
        max_kl: The most KL divergence, in nats, that passes for a language model. 0.5 by default.
        tokenizer: For `prompt`: an object, a file, a folder or a name.
        chat: Put `prompt` into the tokenizer's chat template, as a user's turn.
        new_tokens: How many follow the prompt. 8 by default.
        recipe: An `ExportRecipe`, which then quantizes and lowers.
        lowering: Which of a recording's lowerings, counted from 1.
        trust: Run the code of a recording that another account made.
        backend: A backend's name. The default is "xnnpack".
        chip: What QNN or Ethos-U compiles for, such as "SM8750" or "ethos-u85-256".
        partitioner: One or a list, in place of the backend's default.
        kwargs: Keyword inputs, the same for every call.
        dynamic_shapes: For `torch.export.export`.
        method: The one method to diagnose. The default is "forward", or all that have inputs.
        transform_passes: For `to_edge_transform_and_lower`, as is `compile_config`.
        backend_config: For `to_executorch`.
        taps: A selector from `ettap.taps`. The default taps every fused group's end.
        tap_budget: The most bytes of observed values in one call. The default is 512 MiB.
        check_fidelity: Also build without taps, and compare the outputs. True by default.
        first_output_only: Drop the other outputs, and the layers that only they need.
        metric: `metric(reference, actual)` scores the outputs; higher is better.
        samples: What `metric` is taken over, in place of the inputs: an iterable of batches.
        evaluate: In place of both, your own loop: `evaluate(run)` calls `run` as it would the
            model, and returns a score. For `fix`, a pair's second scores held-out data.
        min_score: The least score that passes.
        max_drop: In its place, how far the score may lie below the float model's.
        atol: With `rtol`, a tolerance that the outputs must meet, and that decides which of a
            culprit's elements are listed as mismatches.
        quantize: Quantize first: "int8", "dynamic_int8", "8da4w", or a PT2E quantizer.
        calibration: A list of input tuples for `quantize`. The default is `inputs`.
        reference: The float model, for one that came quantized; or any rewritten graph of it.
            For a recording with a prompt, also the model of transformers that was exported.
        runner: What runs each program, as for `run`; so are `device` and `timeout`. The device
            "arm" is every emulated core, side by side.
        simulate: Whether to evaluate the converted program in place of the backend's runtime. By
            default that is done where there is a simulator, and neither the runtime nor a runner.
        repeat: How often each program is run, to catch a fault that comes and goes. 2 by default.
        precision: What the delegates compute in: "fp32", "fp16" or "bf16". The default is what the
            backend's file says, or else what is measured.
        shipped: The user's own untapped .pte. It is run on the host, and through `runner`.
        device_outputs: What a device gave for `inputs`: each output of each call, in order, as
            tensors or raw bytes, for one run or several.
        cache: Whether to use and keep builds in the user's cache. True by default.
        overlay: A folder for the edge graph and its local errors, as Model Explorer reads them.
        progress: Is told of each long step.

    Raises:
        EttapError: If no diagnosis is possible. The message says why, and what to do.
    """
    if overlay is not None:
        check_overlay(overlay)
    with _opened(model, inputs, options) as job:
        diagnosis = joined(job, each_diagnosed(job))
        return with_overlay(diagnosis.report, diagnosis.measured, overlay)


def fix(
    model: Model | Recording,
    inputs: AnyInputs = None,
    *,
    max_size: int | str | None = None,
    executor: Any = None,
    workers: int | None = None,
    journal: StrPath | None = None,
    **options: Unpack[Options],
) -> Fix:
    """Make the cheapest change that mends the model, and check on the runtime that it does.

    If quantization loses more than the user allows, a mix of precisions is searched for in PyTorch;
    `executor`, `workers` and `journal` serve that search as they do in `ablate`. Layers that the
    backend gets wrong are kept off the delegate, the most harmful first if there is a score. The
    other arguments are those of `diagnose`, but for `shipped`, `device_outputs` and
    `check_fidelity`.

    Args:
        max_size: The most bytes that the program may take, such as "6MiB". A quantized model then
            gets the mix that scores best within that; without a metric, by its outputs' SQNR.
    """
    means = {"executor": executor, "workers": workers, "journal": journal}
    means["max_size"] = checked_size(max_size)
    with _opened(model, inputs, options, "fix", **means) as job:
        return fixed(job, SearchOptions(**means))


def ablate(
    model: Model | Recording,
    inputs: AnyInputs = None,
    *,
    executor: Any = None,
    workers: int | None = None,
    journal: StrPath | None = None,
    **options: Unpack[Options],
) -> Ablation:
    """Find the smallest sets of nodes whose delegation breaks the model. It needs no taps.

    Each trial is lowered and run in a worker process, for at most `timeout` seconds (600 by
    default). The other arguments are those of `diagnose` that say how the model is lowered and
    run, and what its outputs on `inputs` must meet.

    Args:
        executor: A `concurrent.futures.Executor` or a Dask client. The default is local processes.
        workers: How many trials run at once. The default is up to 4.
        journal: A file that keeps the finished trials. Without it they are kept in the user's
            cache until the search ends, unless `cache` is False. An interrupted search resumes.
    """
    with _opened(model, inputs, options, "ablate") as job:
        name, method = job.only_method("ablate")
        with scheduled(
            trials_of(job, name),
            job.progress,
            executor=executor,
            workers=workers,
            journal=journal or job.options.get("cache", True),
        ) as schedule:
            found = ablation(schedule, method.all_doubts)
        found = ablated_with_added_calls(
            job, found, schedule.trials.edge, executor=executor, workers=workers
        )
    if why := schedule.trials.lowered_here:
        warnings.warn(
            f"The trials were lowered in this process, one at a time ({why}).",
            EttapWarning,
            stacklevel=2,
        )
    return found


def extract(
    model: Model | Recording,
    inputs: AnyInputs,
    nodes: Selector | Predicate,
    *,
    call: int = 0,
    **options: Unpack[Options],
) -> ExportedProgram:
    """Some nodes of the edge graph as a program of their own, with static shapes.

    Its `example_inputs` are the tensors that those nodes got in the runtime. The other arguments
    are those of `diagnose` that say how the model is lowered, tapped and run.

    Args:
        nodes: A selector, such as `ettap.taps.node_range(a, b)`. Quantized groups stay whole.
        call: Which call's tensors.
    """
    selector = as_selector(nodes)
    with _opened(model, inputs, options, "extract") as job:
        name, _ = job.only_method("extract")
        cutter = SubgraphExtractor.of(job, diagnosis_of(job), name, call)
        chosen = selector.select(cutter.graph.operators).nodes
        units = units_with(cutter.units(job), chosen)
        return cutter.cut([node for unit in units for node in unit] or list(chosen))


def repro(
    model: Model | Recording,
    inputs: AnyInputs,
    folder: StrPath,
    *,
    random_weights: bool = True,
    force: bool = False,
    **options: Unpack[Options],
) -> Repro:
    """Write the smallest graph that still shows the worst fault, with a script and a bug report.

    The other arguments are those of `diagnose`, but for `shipped` and `device_outputs`.

    Args:
        random_weights: Write random weights and inputs, and nothing if it does not fail with
            those. False writes the real ones.
        force: Replace the files of an earlier repro in `folder`.
    """
    path = check_folder(folder, force=force)
    with _opened(model, inputs, options, "repro") as job:
        return write_repro(on_the_worst_core(job), path, random_weights=random_weights)


def lower(
    model: Model | Recording,
    inputs: AnyInputs,
    *,
    etrecord: StrPath,
    pte: StrPath | None = None,
    app: StrPath | None = None,
    force: bool = False,
    **options: Unpack[Options],
) -> None:
    """For `ettap lower`. In Python, a script has `TappingPartitioner` and `save_etrecord`."""
    with _opened(model, inputs, options, "lower") as job:
        lower_to_files(job, etrecord, pte, app, force=force)
