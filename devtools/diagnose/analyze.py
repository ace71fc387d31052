"""`ettap.analyze`: the same verdict, from a record and a run that were made elsewhere."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ettap._files import StrPath
from ettap._upstream import pytree
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.metrics import same_bits
from ettap.devtools.diagnose.outputs import Criteria
from ettap.devtools.diagnose.overlay import check_overlay, write_overlay
from ettap.devtools.diagnose.reference_loss import ReferenceLoss, reference_program
from ettap.devtools.diagnose.replay import Replay
from ettap.devtools.diagnose.subject import Model
from ettap.devtools.diagnose.verdict import Findings, combined, conclude
from ettap.devtools.record.etrecord import Record, load_record
from ettap.devtools.record.inputs import Call, slots_of_graph
from ettap.devtools.report.findings import Cause
from ettap.devtools.report.report import Report
from ettap.devtools.run.etdump import DumpedCall, foreign_run, read_etdump
from ettap.devtools.run.results import Outputs, load_outputs
from ettap.errors import EttapError
from ettap.passes.stretches import is_product

# A backend that gets every one of this many products wrong is less likely than a mix-up of files.
_SUSPICIOUSLY_MANY = 3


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
) -> Report:
    """Name the layer at fault in a run of a tapped program. Nothing is lowered or run here.

    Args:
        etrecord: What `save_etrecord` wrote. The file must be trusted.
        etdump: With `debug_buffer`, the files of a run on the record's inputs, on any runtime.
        outputs: In their place, the result of `run(..., taps_as_outputs=True)`, or the file
            that its `save_outputs=` wrote.
        metric: This and the other arguments are as for `diagnose`.

    Raises:
        EttapError: If a file is missing, cut short, or from another program or other inputs.
    """
    criteria = Criteria.of(atol, rtol, metric, min_score)
    if (outputs is None) == (etdump is None):
        raise EttapError("Give one run: etdump= with debug_buffer=, or outputs= from ettap.run.")
    if etdump is not None and debug_buffer is None:
        raise EttapError("An ETDump only points to its tensors. Give the run's debug_buffer= too.")
    if overlay is not None:
        check_overlay(overlay)
    record = load_record(etrecord)
    findings = Findings()
    results = None
    if etdump is not None and debug_buffer is not None:
        run = read_etdump(etdump, debug_buffer, record.manifest)
    else:
        if isinstance(outputs, str | os.PathLike):
            outputs = load_outputs(outputs)
        results = [outputs] if isinstance(outputs, Outputs) else list(outputs or ())
        run = [DumpedCall(_taps(call, record), {}) for call in results]

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        calls = _calls(findings, record, run)
        _check_shapes(record, run[0])
        taps = [call.values for call in run]
        examination = Examination(
            record.manifest,
            record.reference,
            calls,
            taps,
            state=[call.state for call in results or ()],
            results=results,
            tolerance=criteria.tolerance,
        )
        findings.add_run(examination)
        findings.causes += _nondeterminism(record, calls, run)
        findings.notes += _advice(examination)
        loss = None
        if reference is not None:
            arguments = pytree.tree_unflatten(calls[0], record.reference.call_spec.in_spec)
            loss = ReferenceLoss(
                examination, reference_program(reference, arguments, None, record.manifest.method)
            )
        expected = (
            Replay(record.reference).results(calls)
            if record.manifest.uninitialized
            else examination.judge.expected
        )
        report = conclude(
            findings,
            examination,
            criteria,
            expected=expected,
            actual=examination.results,
            loss=loss,
        )
    if overlay is not None:
        write_overlay(examination, overlay)
    return combined({record.manifest.method: report})


def _taps(call: Any, record: Record) -> Mapping[str, Tensor]:
    taps: Mapping[str, Tensor] = getattr(call, "taps", {})
    if not taps:
        raise EttapError("outputs= holds no taps. Use ettap.run(..., taps_as_outputs=True).")
    if call.program_sha256 != record.manifest.program_sha256:
        raise foreign_run("the .pte that was run is not the one that was recorded")
    return taps


def _calls(findings: Findings, record: Record, run: Sequence[DumpedCall]) -> list[Call]:
    """The inputs of each call of the run, as the runtime read them."""
    recorded = record.calls * len(run) if len(record.calls) == 1 else record.calls
    if not 0 < len(run) <= len(recorded):
        raise EttapError(
            f"The run has {len(run)} calls and the record {len(recorded)}. Give save_etrecord the "
            "inputs of every call."
        )
    if len(run) < len(recorded):
        findings.doubts.append(
            f"The run has only {len(run)} of the record's {len(recorded)} calls."
        )
    slots = slots_of_graph(record.reference)
    calls = [list(call) for call in recorded[: len(run)]]
    scrambled = {}
    for call, dumped in zip(calls, run, strict=True):
        for position, seen in dumped.inputs.items():
            given, name = call[position], slots[position].name
            if seen.dtype == given.dtype and same_bits([seen], [given]):
                continue
            if not _is_rearranged(given, seen):
                raise EttapError(
                    f"The run's input {name!r} is not the one in the record. Run the program on "
                    "the inputs that save_etrecord got, and give the debug buffer of that run."
                )
            call[position] = seen
            scrambled[name] = Cause(
                "input_layout",
                f"Input {name!r} reached the runtime in another memory layout than the program "
                "was exported with. Convert it before the call. The layers were judged on the "
                "input as the runtime read it.",
                breaks_outputs=True,
            )
    findings.causes += scrambled.values()
    return calls


def _is_rearranged(given: Tensor, seen: Tensor) -> bool:
    if (given.shape, given.dtype) != (seen.shape, seen.dtype):
        return False
    return same_bits([given.flatten().sort().values], [seen.flatten().sort().values])


def _check_shapes(record: Record, dumped: DumpedCall) -> None:
    for node in record.reference.graph.nodes:
        if node.name in dumped.values:
            expected, got = node.meta["val"].shape, dumped.values[node.name].shape
            if len(expected) != len(got) or any(
                isinstance(size, int) and size != other
                for size, other in zip(expected, got, strict=True)
            ):
                raise foreign_run(f"{node.name} has shape {list(got)}, not {list(expected)}")


def _nondeterminism(
    record: Record, calls: list[Call], run: Sequence[DumpedCall]
) -> Iterator[Cause]:
    """A run that repeats a call of a model without state must repeat its results."""
    if record.reference.graph_signature.buffers_to_mutate:
        return
    for call, dumped in zip(calls[1:], run[1:], strict=True):
        if same_bits(call, calls[0]):
            for name, value in dumped.values.items():
                if not same_bits([value], [run[0].values[name]]):
                    message = f"The results differ from run to run, first in {name}."
                    yield Cause("nondeterminism", message, breaks_outputs=False)
                    return


def _advice(examination: Examination) -> Iterator[str]:
    wrong = [item.stretch for item in examination.at_fault()]
    if any(stretch.is_unclear() for stretch in wrong):
        yield "A faulty stretch holds several layers. Tap them, and run again to tell them apart."
    products = [m for m in examination.measurements if is_product(m.stretch.main)]
    if len(products) >= _SUSPICIOUSLY_MANY and all(m.status == "wrong" for m in products):
        yield (
            "Every convolution and matrix product is wrong. Check that the .pte which was run has "
            "the same weights as the record."
        )
