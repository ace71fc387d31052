"""`ettap.analyze`: the same verdict, from a record and a run that were made elsewhere."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ettap import _upstream
from ettap._files import StrPath
from ettap._upstream import pytree
from ettap.calls.blind_spots import blind_spots
from ettap.diagnosis.conclude import with_criteria
from ettap.diagnosis.overlay import check_overlay, with_overlay
from ettap.eager.metrics import same_bits
from ettap.errors import EttapError
from ettap.etrecord.etrecord import load_record
from ettap.etrecord.inputs import Call, inputs_and_outputs, slots_of_graph
from ettap.etrecord.manifest import Record
from ettap.jobs.opening import checked_precision
from ettap.judge.status import prove
from ettap.judge.verdict import combined, judge
from ettap.measure.evidence import Comparison, Evidence
from ettap.measure.repeats import first_difference, initial_state
from ettap.measure.run import MeasuredRun, measure
from ettap.model.criteria import Criteria
from ettap.model.exported import Model, reference_program
from ettap.noise.constants import SUSPICIOUSLY_MANY
from ettap.options import Request, refuse_unused
from ettap.passes.graph.stretches import is_product
from ettap.report.report import Report
from ettap.report.types import Cause
from ettap.targets.etdump import DumpedCall, foreign_run, read_etdump
from ettap.targets.integer_interface import as_integers, grid_for
from ettap.targets.raw import digest_of
from ettap.targets.results import Outputs, load_outputs
from ettap.targets.trace import Trace, TracedCall

_RUN_AGAIN = "Run the program on the inputs that save_etrecord got, and give that run."


@_upstream.exclusive()
def analyze(
    etrecord: StrPath,
    *,
    etdump: StrPath | None = None,
    debug_buffer: StrPath | None = None,
    outputs: Outputs | Sequence[Outputs] | StrPath | None = None,
    metric: Callable[[Any, Any], float] | None = None,
    min_score: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    reference: Model | None = None,
    overlay: StrPath | None = None,
    precision: str | None = None,
) -> Report:
    """Name the layer at fault in a run of a tapped program. Nothing is lowered or run here.

    Args:
        etrecord: What `save_etrecord` wrote. The file must be trusted.
        etdump: With `debug_buffer`, the files of a run on the record's inputs, on any runtime.
        outputs: In their place, the result of `run(..., taps_as_outputs=True)`, or the file
            that its `save_outputs=` or an app wrote, or a folder that holds that file.
        metric: This and the other arguments are as for `diagnose`.

    Raises:
        EttapError: If a file is missing, cut short, or from another program or other inputs.
    """
    asked = {"atol": atol, "rtol": rtol, "metric": metric, "min_score": min_score}
    refuse_unused(Request("analyze", {**asked, "etdump": etdump, "debug_buffer": debug_buffer}))
    criteria = Criteria.of(asked)
    if (outputs is None) == (etdump is None):
        raise EttapError("Give one run: etdump= with debug_buffer=, or outputs= from ettap.run.")
    if etdump is not None and debug_buffer is None:
        raise EttapError("An ETDump only points to its tensors. Give the run's debug_buffer= too.")
    if overlay is not None:
        check_overlay(overlay)
    record = load_record(etrecord)
    causes: list[Cause] = []
    if etdump is not None and debug_buffer is not None:
        trace, causes = _of_etdump(record, read_etdump(etdump, debug_buffer, record.manifest))
    else:
        if isinstance(outputs, str | os.PathLike):
            outputs = load_outputs(outputs)
        trace = _of_outputs(record, [outputs] if isinstance(outputs, Outputs) else outputs or ())
    _check_shapes(record, trace.calls[0].taps)
    trace = trace.unpacked(record)

    method, first = record.manifest.method, trace.calls[0]
    # A run that repeats a call of a model without state must repeat its results.
    repeats = [(first, call) for call in trace.calls[1:] if same_bits(call.inputs, first.inputs)]
    has_state = record.reference.graph_signature.buffers_to_mutate
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        measured = measure(record, trace, criteria.tolerance, checked_precision(precision))
        state, expected = initial_state(record, measured.expected)
        evidence = Evidence(
            {"run": 1, "state": 1, "criteria": 1},
            (measured.run,),
            comparisons=(state, *(Comparison("layout", state.sqnr, cause=c) for c in causes)),
            varies_in=None if has_state else first_difference(record, repeats),
            calls=len(record.calls),
            doubts=tuple(blind_spots(measured.graph, [call.inputs for call in trace.calls])),
            notes=(*_advice(measured), *[f"It ran on {trace.device}."] * bool(trace.device)),
        )
        arguments = pytree.tree_unflatten(first.inputs, record.reference.call_spec.in_spec)
        float_model = (
            None if reference is None else reference_program(reference, arguments, None, method)
        )
        model = "the record's edge graph", expected
        evidence = with_criteria(evidence, measured, criteria, float_model, model, measured.outputs)
        return with_overlay(combined({method: judge(evidence)}), {method: measured}, overlay)


def _recorded_calls(record: Record, count: int) -> list[Call]:
    recorded = list(record.calls) * count if len(record.calls) == 1 else record.calls
    if not 0 < count <= len(recorded):
        raise EttapError(
            f"The run has {count} calls and the record {len(recorded)}. Give save_etrecord the "
            "inputs of every call."
        )
    return [list(call) for call in recorded[:count]]


def _check_inputs(digest: str, values: list[Any]) -> None:
    if digest and digest != digest_of(values):
        raise EttapError(f"The run's input is not the one in the record. {_RUN_AGAIN}")


def _of_outputs(record: Record, results: Sequence[Any]) -> Trace:
    calls = _recorded_calls(record, len(results))
    for call, result in zip(calls, results, strict=True):
        if not getattr(result, "program_sha256", None):
            raise EttapError("outputs= holds no taps. Use ettap.run(..., taps_as_outputs=True).")
        if result.program_sha256 != record.manifest.program_sha256:
            raise foreign_run("the .pte that was run is not the one that was recorded")
        _check_inputs(result.inputs_sha256, call)
    is_verified = all(result.inputs_sha256 for result in results)
    return Trace.of(
        calls, results, unverified=frozenset(() if is_verified else range(len(calls[0])))
    )


def _of_etdump(record: Record, run: Sequence[DumpedCall]) -> tuple[Trace, list[Cause]]:
    """The trace has the inputs as the runtime read them."""
    calls, slots = _recorded_calls(record, len(run)), slots_of_graph(record.reference)
    inputs = inputs_and_outputs(record.reference)[0]
    _check_inputs(run[0].inputs_sha256, [value for call in calls for value in call])
    scrambled = {}
    for call, dumped in zip(calls, run, strict=True):
        for position, seen in dumped.inputs.items():
            given, name = call[position], slots[position].name
            grid = grid_for(inputs[position], seen.dtype)
            fed = as_integers(given, grid) if grid else given
            if seen.dtype == fed.dtype and same_bits([seen], [fed]):
                continue
            if not _is_rearranged(given, seen):
                raise EttapError(
                    f"The run's input {name!r} is not the one in the record. {_RUN_AGAIN}"
                )
            call[position] = seen
            scrambled[name] = Cause(
                "input_layout",
                f"Input {name!r} reached the runtime in another memory layout than the program "
                "was exported with. Convert it before the call. The layers were judged on the "
                "input as the runtime read it.",
                breaks_outputs=True,
            )
    unverified = () if run[0].inputs_sha256 else set(range(len(slots))) - run[0].inputs.keys()
    traced = [TracedCall(call, d.taps, d.outputs) for call, d in zip(calls, run, strict=True)]
    return Trace(traced, unverified=frozenset(unverified)), list(scrambled.values())


def _is_rearranged(given: Tensor, seen: Tensor) -> bool:
    if (given.shape, given.dtype) != (seen.shape, seen.dtype):
        return False
    return same_bits([given.flatten().sort().values], [seen.flatten().sort().values])


def _check_shapes(record: Record, taps: Mapping[str, Tensor]) -> None:
    for node in record.reference.graph.nodes:
        if node.name in taps:
            expected, got = node.meta["val"].shape, taps[node.name].shape
            if len(expected) != len(got) or any(
                isinstance(size, int) and size != other
                for size, other in zip(expected, got, strict=True)
            ):
                raise foreign_run(f"{node.name} has shape {list(got)}, not {list(expected)}")


def _advice(measured: MeasuredRun) -> Iterator[str]:
    proof = prove(measured.run)
    if any(finding.measurement.is_unclear for finding in proof.culprits):
        yield "A faulty stretch holds several layers. Tap them, and run again to tell them apart."
    products = {node.name for node in measured.graph.operators if is_product(node)}
    found = [f.measurement.excess > 1 for f in proof.findings if f.measurement.main in products]
    if len(found) >= SUSPICIOUSLY_MANY and all(found):
        yield (
            "Every convolution and matrix product is wrong. Check that the .pte which was run has "
            "the same weights as the record."
        )
