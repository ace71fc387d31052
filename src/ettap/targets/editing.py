"""How a scratch .pte's plan is edited. Payloads are untouched, so nothing is lowered again."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from executorch.exir import schema

from ettap._upstream.pte_header import pte_head, read_pte_head
from ettap.etrecord.plans import byte_size

_ALIGNMENT = 64


@contextlib.contextmanager
def edited(
    pte: Path, to: Path | None = None, segment: bytearray | None = None
) -> Iterator[schema.Program]:
    """What the block leaves in `segment` becomes the program's last one."""
    with pte.open("rb") as source:
        program = read_pte_head(source)
        yield program
        size, tail = os.fstat(source.fileno()).st_size - source.tell(), b""
        if segment:
            program.segments.append(schema.DataSegment(_aligned(size), len(segment)))
            tail = bytes(_aligned(size) - size) + segment
        (to or pte).unlink(missing_ok=True)  # Renaming a file over it would wait for the disk.
        with (to or pte).open("wb") as target:
            target.write(pte_head(program, size + len(tail)))
            shutil.copyfileobj(source, target, 2**20)
            target.write(tail)


def add_value(plan: schema.ExecutionPlan, value: object) -> int:
    plan.values.append(schema.EValue(value))
    return len(plan.values) - 1


def copying(plan: schema.ExecutionPlan, source: int, target: int) -> schema.Instruction:
    """The runtime gives the target the source's shape, if its own is dynamic."""
    if (clone := schema.Operator("aten::clone", "out")) not in plan.operators:
        plan.operators.append(clone)
    arguments = [source, add_value(plan, schema.Null()), target, target]
    return schema.Instruction(schema.KernelCall(plan.operators.index(clone), arguments))


def with_own_memory(plan: schema.ExecutionPlan, tensor: schema.Tensor) -> schema.Tensor:
    return placed(tensor, allocate(plan, byte_size(tensor)))


def placed(tensor: schema.Tensor, offset: int) -> schema.Tensor:
    return replace(tensor, allocation_info=place(offset), data_buffer_idx=0, extra_tensor_info=None)


def allocate(plan: schema.ExecutionPlan, size: int) -> int:
    """Add `size` bytes to the main arena, and return their offset."""
    # The first entry of this list is reserved; the second is the main arena.
    plan.non_const_buffer_sizes += [0] * (2 - len(plan.non_const_buffer_sizes))
    offset = _aligned(plan.non_const_buffer_sizes[1])
    plan.non_const_buffer_sizes[1] = offset + max(size, 1)
    return offset


def place(offset: int) -> schema.AllocationDetails:
    return schema.AllocationDetails(1, offset & 0xFFFFFFFF, offset >> 32)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
