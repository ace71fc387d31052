"""The comparisons that run something: of bare programs, and of recordings."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from ettap._upstream import pytree
from ettap.api import diagnose
from ettap.errors import EttapError, NoRuntimeError, NotSimulatedError, RunError, StageError
from ettap.etrecord.arguments import Signature, is_by_method
from ettap.etrecord.inputs import Call, laid_out
from ettap.etrecord.inventory import inventory_of
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import Program, emitted
from ettap.jobs.of_a_recording import methods_in
from ettap.measure.outputs import worst_sqnr
from ettap.model.input_files import InputFiles
from ettap.noise.constants import FORMATS, LOSSY_DB, QUANTIZED_LOSSY_DB
from ettap.recording.format import is_recording
from ettap.recording.recording import Recording, RecordingFile
from ettap.report.changes import Figure, of_two_programs
from ettap.report.inventory import Inventory
from ettap.report.report import Report
from ettap.report.words import decibels
from ettap.targets.session import Session
from ettap.targets.target import Target


@dataclass(frozen=True)
class _Side:
    """One of the two programs, with what its recording knows of it."""

    program: Program
    graphs: Mapping[str, ExportedProgram] = field(default_factory=dict)
    calls: Mapping[str, list[tuple[Any, ...]]] = field(default_factory=dict)

    @staticmethod
    def of(given: Any) -> "_Side":
        if not (isinstance(given, Recording) or is_recording(given)):
            return _Side(given)
        recorded = (given if isinstance(given, Recording) else RecordingFile(given)).chosen(None)
        if recorded.outcome is None or isinstance(recorded.outcome, StageError):
            raise StageError("The recorded export made no program.", "lowering")
        methods = {name: m.subject for name, m in methods_in(recorded, None, {}).items()}
        graphs = {name: subject.exported for name, subject in methods.items()}
        calls = {name: list(map(tuple, subject.given)) for name, subject in methods.items()}
        return _Side(recorded.outcome, graphs, calls)

    def signature(self, method: str) -> Signature:
        if method in self.graphs:
            return Signature.of(self.graphs[method])
        return Signature.of_plan(plan_of(emitted(self.program), method))


def of_recordings(
    before: Any, after: Any, inputs: Any, options: Mapping[str, Any]
) -> tuple[Report, Report, list[Figure]]:
    """Their reports on the same inputs, and what differs in the make of their programs."""
    try:
        old, new = map(_Side.of, (before, after))
    except StageError:  # The reports say so.
        return diagnose(before, inputs, **options), diagnose(after, inputs, **options), []
    inventories = inventory_of(old.program), inventory_of(new.program)
    said = ("size", "weights", "operators outside the delegates")  # The reports tell these better.
    figures = [figure for figure in of_two_programs(*inventories) if figure.name not in said]
    is_alike = inventories[0].signatures == inventories[1].signatures
    same = old.calls if inputs is None and is_alike else inputs
    return diagnose(before, inputs, **options), diagnose(after, same, **options), figures


def of_programs(before: Any, after: Any, inputs: Any, options: Mapping[str, Any]) -> list[Figure]:
    old, new = map(_Side.of, (before, after))
    inventories = inventory_of(old.program), inventory_of(new.program)
    target = Target.of(options.get("runner"), options.get("timeout"), None, options.get("device"))
    names = [name for name in inventories[0].signatures if name in inventories[1].signatures]
    if chosen := options.get("method"):
        names = [plan_of(emitted(side.program), chosen).name for side in (old, new)][:1]
    inputs = InputFiles([inputs]) if isinstance(inputs, str | os.PathLike) else inputs
    inputs = (old.calls or new.calls or None) if inputs is None else inputs
    least, figures, errors = _rounding_db(*inventories), [], []
    for name in names:
        title = "outputs against the first's" if names == ["forward"] else f"outputs of {name}"
        signature = (new if new.graphs and not old.graphs else old).signature(name)
        try:
            calls = _calls(signature, inputs, name)
        except EttapError as error:
            errors.append(str(error))
            figures.append(Figure(title, "unknown", note="the inputs do not fit it"))
            continue
        figure = _outputs(title, name, (old, new), calls, target.as_one("diff"), least)
        if signature.slots or figure.change != "same":  # The others only hold constants.
            figures.append(figure)
    if errors and all(figure.change == "unknown" for figure in figures):
        raise EttapError(errors[0])
    notes = inputs.notes if isinstance(inputs, InputFiles) else ()
    converted = [Figure("inputs", "same", note=note) for note in notes]
    return [*figures, *of_two_programs(*inventories), *converted]


def _calls(signature: Signature, inputs: Any, method: str) -> list[Call] | None:
    if not signature.slots:
        return [[]]
    if isinstance(inputs, InputFiles):
        return [piece.call for _, piece in inputs.pieces(signature)]
    inputs = inputs.get(method) if is_by_method(inputs) else inputs
    return None if inputs is None else signature.calls(inputs)


def _rounding_db(old: Inventory, new: Inventory) -> float:
    """Outputs this close differ only by rounding. To quantize a float program is more than that."""
    if old.is_quantized and new.is_quantized:
        # The same integers with other ranges for the activations: only calibration has changed.
        return QUANTIZED_LOSSY_DB if old.weights == new.weights else LOSSY_DB
    floats = (each.float_type for each in (old, new) if not each.is_quantized)
    return min(FORMATS[name].half_the_digits_db for name in floats)


def _outputs(
    title: str,
    method: str,
    sides: tuple[_Side, _Side],
    calls: list[Call] | None,
    target: Target,
    least: float,
) -> Figure:
    if calls is None:
        return Figure(title, "unknown", note="give --inputs to compare them")
    results = []
    for side in sides:
        try:
            results.append(list(_run(side, method, calls, target)))
        except (NoRuntimeError, NotSimulatedError) as error:
            return Figure(title, "unknown", note=str(error))
        except EttapError as error:
            if not results and not isinstance(error, RunError):
                raise
            which, said = "second" if results else "first", " ".join(str(error).split())
            return Figure(title, "worse" if results else "unknown", note=f"the {which}: {said}")
    counts = set(map(len, itertools.chain(*results)))
    sqnr = worst_sqnr(reference=results[0], actual=results[1]) if len(counts) == 1 else -math.inf
    note = f"over {len(calls)} call(s); rounding explains down to {least:.0f} dB"
    note += "; simulated" * any(d in target.simulated for s in sides for d in _backends(s, method))
    return Figure(title, "same" if sqnr >= least else "worse", "", decibels(sqnr), note)


def _backends(side: _Side, method: str) -> list[str]:
    return [delegate.id for delegate in plan_of(emitted(side.program), method).delegates]


def _run(side: _Side, method: str, calls: list[Call], target: Target) -> Iterator[list[Any]]:
    signature = side.signature(method)
    own = [laid_out(c, signature.slots) for c in signature.calls(list(map(tuple, calls)))]
    with Session(side.program, method, target, graph=side.graphs.get(method)) as session:
        yield from (pytree.tree_leaves(list(outputs)) for outputs in session.call(own))
