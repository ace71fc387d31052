"""The ETDump and its debug buffer: how large a run's are, and what is in them."""

import hashlib
import struct
from pathlib import Path

from executorch.exir import schema

from ettap.devtools.record.plans import byte_size, expand
from ettap.errors import EttapError

_ALIGNMENT = 64
_HALF_TYPES = (schema.ScalarType.HALF, schema.ScalarType.BFLOAT16)
# The last bytes of a debug buffer that ettap wrote: magic, version, hashes of the .pte and ETDump.
_SEAL = struct.Struct("<8sI32s32s")
_MAGIC, _SEAL_VERSION = b"ettapbuf", 1


def debug_buffer_size(plan: schema.ExecutionPlan, calls: int) -> int:
    """Enough for all that the runtime logs, if no instruction runs twice in a call."""
    logged = list(plan.outputs)
    for instruction in plan.chains[0].instructions:
        call = instruction.instr_args
        if isinstance(call, schema.DelegateCall):
            logged += call.args
        elif isinstance(call, schema.KernelCall):
            logged += call.args[-1:]
    values = [plan.values[item].val for index in logged for item in expand(plan, index)]
    if any(getattr(value, "scalar_type", None) in _HALF_TYPES for value in values):
        raise EttapError(
            "An ETDump cannot hold this program's fp16 or bf16 tensors: the runtime would write "
            "a file that does not parse. Leave out etdump=, and pass taps_as_outputs=True."
        )
    return _ALIGNMENT + calls * sum(byte_size(value) + _ALIGNMENT for value in values)


def seal(debug_buffer: Path, *, etdump: Path, pte: bytes) -> None:
    """Note which program and ETDump the buffer belongs to. Other readers never get this far."""
    hashes = hashlib.sha256(pte).digest(), hashlib.sha256(etdump.read_bytes()).digest()
    with debug_buffer.open("ab") as file:
        file.write(_SEAL.pack(_MAGIC, _SEAL_VERSION, *hashes))
