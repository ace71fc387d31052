"""A recorded method as a model: its graph, its module, its inputs and its float form."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from ettap import _upstream
from ettap.errors import EttapError, first_line
from ettap.etrecord.arguments import for_program
from ettap.etrecord.inputs import Call
from ettap.lowering.recorded import Export, RecordedLowering
from ettap.model.exported import ExportedModel, exported_model, made_up_inputs, private_copy
from ettap.recording.edits import interface_of
from ettap.recording.watcher import MOST_CALLS


def usable_export(recorded: RecordedLowering, method: str) -> Export:
    """The exported graph, if it can stand for the edge graph. Otherwise that one itself."""
    export, edge = recorded.exports.get(method), recorded.edges.get(method)
    if export and (edge is None or interface_of(export.program) == interface_of(edge)):
        return export
    assert edge is not None
    return Export(edge)


def with_own_inputs(program: ExportedProgram, seen: Sequence[Call]) -> tuple[ExportedModel, str]:
    """With those of the runtime's calls that fit, or else its examples; and a note on that."""
    calls: list[Call] = []
    for call in seen:
        with contextlib.suppress(EttapError):
            calls += for_program(program, tuple(call))
    if calls:
        model = exported_model(program, list(map(tuple, calls[:MOST_CALLS])))
        first = "first " * (len(calls) > MOST_CALLS)
        return model, f"The inputs are the command's {first}{len(model.calls)} call(s)."
    model = exported_model(_with_examples_that_fit(program), None)
    note = "The inputs are the export's examples. If they are not real, give --inputs."
    return model, "" if model.made_up else note


def _with_examples_that_fit(program: ExportedProgram) -> ExportedProgram:
    try:
        for_program(program, *program.example_inputs or (made_up_inputs(program),))
    except EttapError:
        program = _upstream.copy_without_weights(program)
        program.example_inputs = None
    return program


def with_runnable_module(export: Export, model: ExportedModel) -> Export:
    """A library may have made a module that runs only while it is being exported."""
    try:
        replace(model, module=export.module, calls=model.calls[:1]).run_module()
    except EttapError as error:
        note = (
            f"The module does not run by itself ({first_line(error)}), so the exported graph "
            "stands for it."
        )
        return replace(export, module=None, notes=(*export.notes, note))
    return export


def with_float_program(export: Export, model: ExportedModel) -> Export:
    if export.origin is None or export.float_program is not None:
        return export
    examples = export.program.example_inputs or model.arguments(model.calls[0])
    try:
        in_float = private_copy(export.origin.in_float)
        program = torch.export.export(in_float, *examples, **export.settings)
    except Exception as error:
        note = (
            f"The float model does not export ({first_line(error)}), so what quantization loses "
            "is not known. Pass it as reference=."
        )
        return replace(export, notes=tuple(dict.fromkeys((*export.notes, note))))
    return replace(export, float_program=program)
