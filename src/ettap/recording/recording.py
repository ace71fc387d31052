"""`ettap.capture()`, and the job that is made of what it saw."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.backends import Backend, backend_named, backend_of
from ettap.errors import EttapError, StageError, first_line
from ettap.etrecord.arguments import for_program, is_by_method
from ettap.jobs.job import AnyInputs, Method, Options, Source
from ettap.lowering.lowering import Lowering, NoDelegate
from ettap.lowering.recorded import Export, RecordedLowering, checksum_of
from ettap.model.exported import (
    ExportedModel,
    exported_model,
    made_up_inputs,
    private_copy,
    reference_program,
)
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.recording.edits import interface_of
from ettap.recording.exports import scheme_of
from ettap.recording.replay import Replay, replayable, replayed
from ettap.recording.watcher import MOST_CALLS, Watcher

_OTHER_INTERFACE = (
    "The exported graph was not seen, or a pass changed its inputs or outputs. So the program was "
    "held against its edge graph only, and the steps before that were not checked."
)


@contextlib.contextmanager
def capture() -> Iterator["Captured"]:
    """Watch every lowering inside the block. What it yields is accepted wherever a model is.

    The programs that come out are the same as without it. Calls of them through ExecuTorch's Python
    runtime become the default inputs, and a model that is quantized inside the block with PT2E or
    torchao's `quantize_` gets its float form as the reference.
    """
    watcher = Watcher()
    with watcher.watching():
        yield Captured(watcher)


class Captured(Source):
    """The lowerings that `ettap.capture` saw. Print it to list them."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    @property
    def _recordings(self) -> list[RecordedLowering]:
        return self._watcher.finished or list(self._watcher.unfinished.values())

    @property
    def programs(self) -> list[ExecutorchProgramManager | None]:
        """What came out of each lowering; None if it failed or was not finished."""
        outcomes = (recording.outcome for recording in self._recordings)
        return [each if isinstance(each, ExecutorchProgramManager) else None for each in outcomes]

    def __repr__(self) -> str:
        lines = (f"  {n}. {_described(each)}" for n, each in enumerate(self._recordings, 1))
        return "\n".join([f"{len(self._recordings)} lowering(s):", *lines])

    def recording(self, options: Options) -> RecordedLowering:
        recordings, number = self._recordings, options.get("lowering")
        if self._watcher.is_open:
            raise EttapError("The capture is still open. Leave its `with` block first.")
        if self._watcher.trouble:
            raise EttapError(
                f"ettap could not follow this export ({self._watcher.trouble}). Save the model "
                "with torch.export.save, and diagnose that file."
            )
        if not recordings:
            raise EttapError(
                "Nothing was lowered: to_executorch and to_backend were not called in this "
                "process. If the export runs in a subprocess, put ettap in front of that one."
            )
        if number is None and len(recordings) == 1:
            return recordings[0]
        if not isinstance(number, int) or not 1 <= number <= len(recordings):
            raise EttapError(f"Pick one with --lowering N (lowering=N). The export made {self}")
        return recordings[number - 1]

    def backend(self, options: Options) -> Backend:
        recording = replayable(self.recording(options))
        used = [p for step in recording.steps for p in step.partitioners.values()]
        backends = [backend_of(p) for p in used if not isinstance(p, NoDelegate)] or [
            backend_of(None)
        ]
        if (asked := options.get("backend")) and backend_named(asked) not in backends:
            raise EttapError(f"The export lowers to {backends[0].title}. Leave out --backend.")
        for backend in backends:
            backend.set_up()
        return backends[0]

    def methods(self, inputs: AnyInputs, options: Options) -> dict[str, Method]:
        own = self.recording(options)
        if checksum_of(list(own.edges.values())) != own.checksum:
            raise EttapError(
                "The model's weights were changed in place after this lowering, so it cannot be "
                "made again. Pick the last lowering, or lower a copy of the model."
            )
        recording, chosen = replayable(own), options.get("method")
        names = [chosen] if chosen else recording.methods
        for name in {*names, *(inputs if is_by_method(inputs) else ())} - {*recording.methods}:  # type: ignore[misc]
            raise EttapError(f"No method {name!r}. There are: {', '.join(recording.methods)}.")
        if len(names) > 1 and options.get("device_outputs") is not None:
            raise EttapError("device_outputs= are those of one method. Pass method=.")
        exports = {name: _usable(recording, name) for name in names}
        given = _shared_out(inputs, options, {name: each.program for name, each in exports.items()})
        return {
            name: self._method(own, recording, name, export, given.get(name), options)
            for name, export in exports.items()
        }

    def _method(
        self,
        own: RecordedLowering,
        recording: RecordedLowering,
        name: str,
        export: Export,
        given: list[Any] | None,
        options: Options,
    ) -> Method:
        program, notes = export.program, list[str]()
        is_exported = export is recording.exports.get(name)
        if calls := given or self._calls(own, name, program):
            subject = exported_model(program, list(map(tuple, given or calls[:MOST_CALLS])))
            if not given and not options.get("prompt"):
                first = "first " * (len(calls) > MOST_CALLS)
                notes += [f"The inputs are the command's {first}{len(subject.calls)} call(s)."]
        else:
            subject = exported_model(_with_examples_that_fit(program), None)
            if not subject.made_up and not options.get("prompt"):
                notes += [
                    "The inputs are the export's examples. If they are not real, give --inputs."
                ]
        subject = _with_module(subject, export, notes)
        constants = recording.constant_methods or {}
        ahead = partial(self._watcher.tapped_ahead, own, name)
        lowering = replace(Replay.of(recording, name, subject.exported), ahead=ahead)
        return Method(
            subject,
            subject,
            scheme_of(export, lowering.backend),
            _reference(subject, export, name, options, notes),
            lowering,
            context=constants.get("get_max_context_len") or constants.get("get_max_seq_len"),
            doubts=() if is_exported else (_OTHER_INTERFACE,),
            notes=tuple(notes),
            buffer_addresses=export.buffer_addresses,
        )

    def _calls(self, own: RecordedLowering, method: str, program: ExportedProgram) -> list[Any]:
        """Those that were made after the lowering, and that fit it."""
        position = next(i for i, each in enumerate(self._recordings) if each is own)
        found = []
        for (lowered, name), calls in self._watcher.calls.items():
            for call in calls if name == method and lowered > position else ():
                with contextlib.suppress(EttapError):
                    found += for_program(program, tuple(call))
        return found

    def all_methods(self, options: Options) -> set[str]:
        return set(self.recording(options).methods)

    def number(self, options: Options) -> int:
        return self.recording(options).number

    def program(
        self, options: Options, lowerings: Mapping[str, Lowering]
    ) -> ExecutorchProgramManager:
        recording = replayable(self.recording(options))
        each = {name: Replay.of(recording, name, edge) for name, edge in recording.edges.items()}
        each |= {name: own for name, own in lowerings.items() if isinstance(own, Replay)}
        edges = {name: own.recording.edges[name] for name, own in each.items()}
        edge = replayed(recording, edges, {name: own.partitioners for name, own in each.items()})
        return next(iter(each.values())).emitted(edge)


def _described(recording: RecordedLowering) -> str:
    used = (unwrapped(p) for step in recording.steps for p in step.partitioners.values())
    names = " and ".join(dict.fromkeys(type(p).__name__ for p in used)) or "no partitioner"
    modules = (export.module for export in recording.exports.values())
    classes = dict.fromkeys(f"{type(each).__name__}: " for each in modules if each is not None)
    outcome = recording.outcome
    end = "not finished" if outcome is None else ""
    if isinstance(outcome, StageError):
        end = f"fails ({outcome.said.splitlines()[0][:100]})"
    elif outcome is not None:
        end = f"{len(outcome.buffer):,} bytes"
    return f"{next(iter(classes), '')}{', '.join(recording.methods)}, with {names}; {end}"


def _usable(recording: RecordedLowering, method: str) -> Export:
    """The exported graph, if it can stand for the edge graph. Otherwise that one itself."""
    export, edge = recording.exports.get(method), recording.edges.get(method)
    if export and (edge is None or interface_of(export.program) == interface_of(edge)):
        return export
    assert edge is not None
    return Export(edge)


def _with_examples_that_fit(program: ExportedProgram) -> ExportedProgram:
    try:
        for_program(program, *program.example_inputs or (made_up_inputs(program),))
    except EttapError:
        program = _upstream.copy_without_weights(program)
        program.example_inputs = None
    return program


def _shared_out(
    inputs: Any, options: Options, programs: Mapping[str, ExportedProgram]
) -> dict[str, list[Any]]:
    """Inputs that are not given by method go to each method that they fit.

    In place of inputs there may be a function that reads them for a program.
    """
    kwargs: Any = options.get("kwargs")
    if is_by_method(inputs):
        return {
            name: for_program(programs[name], calls, (kwargs or {}).get(name))
            for name, calls in inputs.items()
            if calls is not None and name in programs
        }
    if inputs is None and not kwargs:
        return {}
    found, errors = {}, []
    for name, program in programs.items():
        try:
            calls = inputs(program) if callable(inputs) else () if inputs is None else inputs
            found[name] = for_program(program, calls, kwargs)
        except EttapError as error:
            errors.append(f"{name}: {error}" if len(programs) > 1 else str(error))
    if not found:
        raise EttapError("\n".join(errors))
    return found


def _with_module(subject: ExportedModel, export: Export, notes: list[str]) -> ExportedModel:
    """A library may have made a module that runs only while it is being exported."""
    if export.module is None:
        return subject
    try:
        replace(subject, module=export.module, calls=subject.calls[:1]).run_module()
    except EttapError as error:
        notes.append(
            f"The module does not run by itself ({first_line(error)}), so the exported graph "
            "stands for it."
        )
        return subject
    return replace(subject, module=export.module)


def _reference(
    subject: ExportedModel, export: Export, name: str, options: Options, notes: list[str]
) -> ExportedProgram | None:
    examples = export.program.example_inputs or subject.arguments(subject.calls[0])
    if (given := options.get("reference")) is not None:
        method = name if isinstance(given, Mapping) or hasattr(given, name) else "forward"
        return reference_program(given, examples, export.settings.get("dynamic_shapes"), method)
    if export.origin is None:
        return None
    (options.get("progress") or str)("Exporting the float model")
    try:
        return torch.export.export(
            private_copy(export.origin.in_float), *examples, **export.settings
        )
    except Exception as error:
        notes.append(
            f"The float model does not export ({first_line(error)}), so what quantization loses "
            "is not known. Pass it as reference=."
        )
        return None
