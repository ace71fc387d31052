"""The ETDump and its debug buffer: how large a run's are, and what is in them."""

import hashlib
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ettap._files import StrPath, existing
from ettap._limits import SMALL_FILE
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call
from ettap.etrecord.limits import LOGGED_DTYPES, etdump_limits, in_words
from ettap.etrecord.manifest import Manifest
from ettap.etrecord.plans import byte_size, expand
from ettap.targets.raw import digest_of
from ettap.targets.tensor_file import LazyTensors, Reader, TensorFile

_ALIGNMENT = 64
_OUTPUTS = -2
# The last bytes of a debug buffer that ettap wrote: magic, version, hashes of the .pte and ETDump.
_SEAL = struct.Struct("<8sI32s32s")
_MAGIC, _SEAL_VERSION = b"ettapbuf", 2
_INPUTS_HASH = 32  # From version 2 on, these bytes come before it.


def debug_buffer_size(plan: schema.ExecutionPlan, calls: int) -> int:
    """Enough for all that the runtime logs, if no instruction runs twice in a call."""
    for limit in etdump_limits(delegate.id for delegate in plan.delegates):
        raise EttapError(limit)
    logged = list(plan.outputs)
    for instruction in plan.chains[0].instructions:
        call = instruction.instr_args
        if isinstance(call, schema.DelegateCall):
            logged += call.args
        elif isinstance(call, schema.KernelCall):
            logged += call.args[-1:]
    values = [plan.values[item].val for index in logged for item in expand(plan, index)]
    dtypes = {str(get_scalar_type(v.scalar_type)) for v in values if isinstance(v, schema.Tensor)}
    nones = {"None" for value in values if isinstance(value, schema.Null)}
    if unfit := dtypes - LOGGED_DTYPES | nones:
        raise EttapError(
            f"An ETDump cannot hold this program's {in_words(unfit)} values: the runtime would "
            "abort, or write a file that does not parse. Leave out etdump=, and pass "
            "taps_as_outputs=True."
        )
    return _ALIGNMENT + calls * sum(byte_size(value) + _ALIGNMENT for value in values)


def seal(debug_buffer: Path, *, etdump: Path, program_sha256: str, calls: list[Call]) -> None:
    """Note what run the buffer belongs to. Other readers never get this far."""
    hashes = bytes.fromhex(program_sha256), hashlib.sha256(etdump.read_bytes()).digest()
    with debug_buffer.open("ab") as file:
        file.write(bytes.fromhex(digest_of(value for call in calls for value in call)))
        file.write(_SEAL.pack(_MAGIC, _SEAL_VERSION, *hashes))


@dataclass(frozen=True)
class DumpedCall:
    """The inputs, taps and outputs of one call in an ETDump."""

    taps: Mapping[str, torch.Tensor]
    """Each observed value, by its node's name."""
    inputs: Mapping[int, torch.Tensor]
    """Those inputs of the method that a delegate took, and so logged, by position."""
    outputs: list[Any] | None
    inputs_sha256: str
    """Of the inputs of all the run's calls; empty unless ettap made the run."""


def read_etdump(etdump: StrPath, debug_buffer: StrPath, manifest: Manifest) -> list[DumpedCall]:
    """The values of each call. Unlike the Inspector, this honours strides and invents no zeros."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    for limit in etdump_limits(i.name for i in manifest.instructions if i.kind == "delegate"):
        raise EttapError(limit)
    data = existing(etdump, "ETDump", SMALL_FILE, kinds=["etdump"]).read_bytes()
    buffer = TensorFile(existing(debug_buffer, "debug buffer"))
    try:
        # flatc reads past the end of a short file, so the length prefix is checked first.
        if data[8:10] != b"ED" or struct.unpack_from("<I", data)[0] + 4 > len(data):
            raise ValueError("not a whole ETDump")
        runs = deserialize_from_etdump_flatcc(data).run_data
    except Exception as error:
        raise EttapError(
            f"{str(etdump)!r} cannot be read as an ETDump: it is another kind of file, was cut "
            "short, or comes from a run with fp16 or bf16 tensors. Run the program again; for "
            "half precision use ettap.run(..., taps_as_outputs=True)."
        ) from error
    digest = _check_seal(buffer, data, manifest)
    logs = [log for run in runs if (log := _logged_by_instruction(run))]
    if not logs:
        raise EttapError(
            f"{str(etdump)!r} holds no tensors. Run with a debug buffer, and with the event "
            "tracer's debug level at kIntermediateOutputs."
        )
    return [_read_call(log, buffer, manifest, digest) for log in logs]


def _check_seal(buffer: TensorFile, etdump: bytes, manifest: Manifest) -> str:
    """Returns the hash of the inputs, if the seal has one."""
    magic, version, program, dump = _SEAL.unpack(buffer.last_bytes(_SEAL.size).rjust(_SEAL.size))
    if magic != _MAGIC or version > _SEAL_VERSION:
        return ""  # Another runtime wrote it.
    if dump != hashlib.sha256(etdump).digest():
        raise EttapError("The debug buffer and the ETDump are from different runs. Use one run's.")
    if program.hex() != manifest.program_sha256:
        raise foreign_run("the .pte that was run is not the one that was recorded")
    return buffer.last_bytes(_SEAL.size + _INPUTS_HASH)[:_INPUTS_HASH].hex() if version > 1 else ""


def foreign_run(evidence: str) -> EttapError:
    return EttapError(
        f"The run is of another program than the ETRecord: {evidence}. Save the .pte and the "
        "record from one lowering, and run that .pte."
    )


def _logged_by_instruction(run: Any) -> dict[int, list[Any]]:
    """The tensors that each instruction logged, with None for other values."""
    log: dict[int, list[Any]] = {}
    for event in filter(None, (event.debug_event for event in run.events or ())):
        entry = event.debug_entry
        is_backends_own = event.delegate_debug_id_str or event.delegate_debug_id_int not in (
            None,
            -1,
        )
        if not is_backends_own:
            tensors = entry.tensor_list.tensors if entry.tensor_list else [entry.tensor]
            # The method's outputs are logged too, under a misleading instruction id.
            is_output = entry.output and entry.output.bool_val
            log.setdefault(_OUTPUTS if is_output else event.instruction_id, []).extend(tensors)
    return log


def _read_call(
    log: dict[int, list[Any]], buffer: TensorFile, manifest: Manifest, digest: str
) -> DumpedCall:
    values: dict[str, Reader] = {}
    inputs: dict[int, Reader] = {}
    for instruction in manifest.instructions:
        logged, count = log.get(instruction.id, []), len(instruction.outputs)
        # Newer runtimes log a delegate's inputs before its outputs.
        if len(logged) not in (count, count + len(instruction.inputs)):
            raise foreign_run(
                f"instruction {instruction.id} ({instruction.name}) has {count} output(s), and "
                f"the ETDump has {len(logged)} value(s) for it"
            )
        for position, tensor in zip(instruction.inputs, logged[:-count], strict=False):
            if position is not None and tensor is not None:
                inputs.setdefault(position, _reader(tensor, buffer))
        for output, tensor in zip(instruction.outputs, logged[-count:], strict=True):
            if output.node is None:
                continue
            if tensor is None or str(get_scalar_type(tensor.scalar_type)) != output.dtype:
                raise foreign_run(f"{output.node} is not logged as a {output.dtype} tensor")
            values[output.node] = _reader(tensor, buffer)
        for read in manifest.late_reads:
            if read.instruction == instruction.id and read.argument < len(logged) - count:
                values[read.node] = _reader(logged[read.argument], buffer)
    outputs = [tensor and _reader(tensor, buffer)() for tensor in log.get(_OUTPUTS, ())]
    return DumpedCall(LazyTensors(values), LazyTensors(inputs), outputs or None, digest)


def _reader(logged: Any, buffer: TensorFile) -> Reader:
    dtype = get_scalar_type(logged.scalar_type)
    size = math.prod(logged.sizes) * dtype.itemsize
    if size and (logged.offset is None or not 0 <= logged.offset <= buffer.size - size):
        raise EttapError(
            f"The debug buffer is too small: it has {buffer.size} bytes, and the ETDump points "
            "past its end. Copy the whole file, or run again with a larger buffer."
        )
    return buffer.reader(logged.offset, dtype, logged.sizes, logged.strides)
