"""`ettap.run`, which runs a program and brings its outputs and taps home."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram

from ettap._files import StrPath, writable
from ettap.errors import EttapError, EttapWarning
from ettap.etrecord.arguments import GivenCalls, Signature
from ettap.etrecord.describe import describe
from ettap.etrecord.etrecord import load_record
from ettap.etrecord.inputs import (
    Call,
    laid_out,
    misplaced,
)
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import Program, emitted, fingerprint
from ettap.passes.snapshot import find_snapshot
from ettap.targets import results
from ettap.targets.arithmetic_probes import has_fp16, probed
from ettap.targets.runners import Command
from ettap.targets.session import Session
from ettap.targets.target import Target


def run(
    program: Program,
    inputs: GivenCalls | None = None,
    *,
    etdump: StrPath | None = None,
    debug_buffer: StrPath | None = None,
    taps_as_outputs: bool = False,
    save_outputs: StrPath | None = None,
    etrecord: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    method: str | None = None,
    runner: Command | None = None,
    device: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Run a program in another process: on the installed ExecuTorch runtime, or through a runner.

    Args:
        program: The result of `to_executorch()`, or a .pte as a path or as bytes.
        inputs: A tuple or a dict for one call, or a list of those for calls in order on one loaded
            program. The default is the inputs in `etrecord`.
        etdump: Where to write the ETDump. It goes together with `debug_buffer`.
        debug_buffer: Where to write the tensors that the ETDump points to.
        taps_as_outputs: Bring every observed value home in `.taps`. This works for any dtype.
        save_outputs: Do that, and write outputs and taps to this file, for `analyze(outputs=)`.
        etrecord: The record of a .pte, which is needed to find its taps.
        data: The .ptd with the weights of a .pte, or several. The default is one of the same name
            beside it.
        method: The method to call. The default is the record's, or "forward".
        runner: The path of an ettap_runner, executor_runner or qnn_executor_runner. Or a command
            template, such as "./on_board.sh {pte} {inputs} {output}"; docs/devices.md has more.
        device: "adb" or "adb:SERIAL": push the runner to that Android phone, and run it there. Or
            an emulated core, such as "cortex-a76", which needs no runner.
        timeout: The most seconds to wait. A runner gets 600 by default.

    Returns:
        The `Outputs` of the call, or a list of them if `inputs` is a list.

    Raises:
        EttapError: If the inputs do not fit, or the runtime fails, crashes or runs out of time.
    """
    taps_as_outputs = taps_as_outputs or (save_outputs is not None and bool(writable(save_outputs)))
    if (etdump is None) != (debug_buffer is None):
        raise EttapError(
            "Give both etdump= and debug_buffer=: the dump only points to its tensors."
        )
    files = [writable(path) for path in (etdump, debug_buffer) if path is not None]
    if files and taps_as_outputs:
        raise EttapError("Taps come home in an ETDump or as outputs. Ask for one of the two.")
    if files and files[0].resolve() == files[1].resolve():
        raise EttapError("etdump= and debug_buffer= name the same file. Give two names.")
    record = None if etrecord is None else load_record(etrecord)
    method = method or (record.manifest.method if record else "forward")
    if inputs is None:
        if record is None:
            raise EttapError(
                "Give the inputs, as a tuple such as `(x,)`, or a record that has them."
            )
        inputs = list(map(tuple, record.calls))

    target = Target.of(runner, timeout, False, device).as_one("run")
    plan, graph = plan_of(emitted(program), method), _graph_of(program, method)
    manifest, reference = None, None
    if record:
        manifest, reference = record.manifest, record.reference
        if (manifest.program_sha256, manifest.method) != (fingerprint(program), method):
            raise EttapError(
                f"{str(etrecord)!r} is the record of another program or method. Save the .pte and "
                "the record from the same lowering."
            )
    elif graph and (taps_as_outputs or (target.runner and find_snapshot(graph.graph))):
        described = describe(program, method)
        manifest, reference = described.manifest, described.reference
    elif taps_as_outputs:
        raise EttapError("A .pte does not say where its taps are. Pass its record as etrecord=.")

    graph = reference or graph
    calls = _laid_out_calls(inputs, Signature.of(graph) if graph else Signature.of_plan(plan))
    if taps_as_outputs and reference and has_fp16(reference):
        target = probed(target, (delegate.id for delegate in plan.delegates))
    with Session(program, method, target, graph=graph, data=data) as session:
        if taps_as_outputs and manifest:
            session.expose(manifest)
        outputs = (
            session.dump(calls, files[0], files[1], manifest) if files else session.call(calls)
        )
    if save_outputs is not None:
        results.save_outputs(outputs, save_outputs)
    return outputs[0] if isinstance(inputs, tuple | Mapping) else outputs


def _laid_out_calls(inputs: GivenCalls, signature: Signature) -> list[Call]:
    calls, slots = signature.calls(inputs), signature.slots
    for slot in misplaced(calls, slots):
        warnings.warn(
            f"Input {slot.name!r} is not in the memory layout that the program was exported "
            f"with (dim order {slot.dim_order}). ettap converted it; a runner may not.",
            EttapWarning,
            stacklevel=3,
        )
    return [laid_out(call, slots) for call in calls]


def _graph_of(program: Any, method: str) -> ExportedProgram | None:
    has_graph = isinstance(program, ExecutorchProgramManager) and method in program.methods
    return program.exported_program(method) if has_graph else None
