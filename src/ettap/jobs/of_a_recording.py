"""The methods of a recorded lowering, each with the inputs that a question gives it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from ettap.backends import Backend, backend_named, backend_of
from ettap.errors import EttapError
from ettap.etrecord.arguments import for_program, is_by_method
from ettap.jobs.job import Method, Options
from ettap.lowering.lowering import Lowering, NoDelegate
from ettap.lowering.recorded import RecordedLowering
from ettap.model.exported import calls_for, exported_model, reference_program
from ettap.recording.exports import scheme_of
from ettap.recording.methods import (
    usable_export,
    with_float_program,
    with_own_inputs,
    with_runnable_module,
)

_OTHER_INTERFACE = (
    "The exported graph was not seen, or a pass changed its inputs or outputs. So the program was "
    "held against its edge graph only, and the steps before that were not checked."
)


def backend_in(recorded: RecordedLowering, asked: str | None) -> Backend:
    used = (p for step in recorded.steps for p in step.partitioners.values())
    backends = [backend_of(p) for p in used if not isinstance(p, NoDelegate)] or [backend_of(None)]
    if asked and backend_named(asked) not in backends:
        raise EttapError(f"The export lowers to {backends[0].title}. Leave out --backend.")
    for backend in backends:
        backend.set_up()
    return backends[0]


def methods_in(recorded: RecordedLowering, inputs: Any, options: Options) -> dict[str, Method]:
    names = [chosen] if (chosen := options.get("method")) else recorded.methods
    for name in {*names, *(inputs if is_by_method(inputs) else ())} - {*recorded.methods}:
        raise EttapError(f"No method {name!r}. There are: {', '.join(recorded.methods)}.")
    if len(names) > 1 and options.get("device_outputs") is not None:
        raise EttapError("device_outputs= are those of one method. Pass method=.")
    given = _shared_out(inputs, options, {n: usable_export(recorded, n).program for n in names})
    methods = {name: _method(recorded, name, given.get(name), options) for name in names}
    return methods | {name: methods[name].fed_by(inputs) for name in given}


def _method(
    recorded: RecordedLowering, name: str, calls: list[Any] | None, options: Options
) -> Method:
    export, note = usable_export(recorded, name), ""
    is_exported = export is recorded.exports.get(name)
    if calls:
        model = exported_model(export.program, list(map(tuple, calls)))
    else:
        model, note = with_own_inputs(export.program, recorded.calls.get(name, ()))
    export = with_runnable_module(export, model)
    model = replace(model, module=export.module)
    has_prompt = options.get("prompt") is not None or options.get("text") is not None
    given: Any = options.get("reference")
    is_original = (
        has_prompt and hasattr(given, "generate") and type(given) is not type(model.module)
    )
    if given is None or is_original:
        reference = (export := with_float_program(export, model)).float_program
    else:
        examples = export.program.example_inputs or model.arguments(model.calls[0])
        method = name if isinstance(given, Mapping) or hasattr(given, name) else "forward"
        reference = reference_program(
            given, examples, export.settings.get("dynamic_shapes"), method
        )
    return Method(
        model,
        model,
        scheme_of(export, Lowering.of(recorded, name, model.exported).backend),
        reference,
        original=given if is_original else None,
        doubts=() if is_exported else (_OTHER_INTERFACE,),
        notes=(*[note] * bool(note and not has_prompt), *export.notes),
        buffer_addresses=export.buffer_addresses,
        module_run=export.module_run,
    )


def _shared_out(
    inputs: Any, options: Options, programs: Mapping[str, ExportedProgram]
) -> dict[str, list[Any]]:
    """Inputs that are not given by method go to each method that they fit."""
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
            found[name] = calls_for(program, inputs, kwargs)
        except EttapError as error:
            errors.append(f"{name}: {error}" if len(programs) > 1 else str(error))
    if not found:
        raise EttapError("\n".join(errors))
    return found
