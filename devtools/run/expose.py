"""Edits of a scratch .pte's plan. Payloads are untouched, so nothing is lowered again."""

import bisect
import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from executorch.exir import schema

from ettap import _upstream
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.record.plans import byte_size, plan_of, results_of

_ALIGNMENT = 64


def expose_taps(pte: Path, manifest: Manifest) -> schema.ExecutionPlan:
    """Give the method more outputs, and return its new plan.

    First come the observed values, each copied to memory of its own right behind its instruction;
    then the late reads; then the buffers as the call found them, and as it left them. The memory
    plan stays as it is, and so does a fault in it.
    """
    with edited(pte) as program:
        plan = plan_of(program, manifest.method)
        copied = [
            (item.id + 1, results_of(plan, item.id, len(item.outputs))[index])
            for item, index, _ in manifest.observed()
        ]
        copied += [(read.instruction, read.value) for read in manifest.late_reads]
        ends = 0, len(plan.chains[0].instructions)
        _add_copies(plan, copied + [(end, i) for end in ends for i in manifest.state.values()])
    return plan


def move_values(
    pte: Path, method: str, places: Mapping[int, int], size: int
) -> schema.ExecutionPlan:
    """Add `size` bytes to the main arena, and put each of these values at its offset in them."""
    with edited(pte) as program:
        plan = plan_of(program, method)
        start = _allocate(plan, size)
        for index, offset in places.items():
            plan.values[index].val.allocation_info = _place(start + offset)
    return plan


@contextlib.contextmanager
def edited(pte: Path) -> Iterator[schema.Program]:
    with pte.open("rb") as source:
        program = _upstream.read_pte_head(source)
        yield program
        segment_bytes = os.fstat(source.fileno()).st_size - source.tell()
        pte.unlink()  # Renaming a file over it would wait for the disk.
        with pte.open("wb") as target:
            target.write(_upstream.pte_head(program, segment_bytes))
            shutil.copyfileobj(source, target, 2**20)


def _add_copies(plan: schema.ExecutionPlan, copied: list[tuple[int, int]]) -> None:
    """Each pair is an instruction, and a value that is copied to a new output before it."""
    chain = plan.chains[0]
    plan.operators.append(schema.Operator("aten::clone", "out"))
    no_format = _add_value(plan, schema.Null())
    copies: dict[int, list[schema.Instruction]] = {}
    for place, source in copied:
        target = _add_value(plan, _allocate_like(plan, plan.values[source].val))
        plan.outputs.append(target)
        call = schema.KernelCall(len(plan.operators) - 1, [source, no_format, target, target])
        copies.setdefault(place, []).append(schema.Instruction(call))

    places = sorted(place for place, _ in copied)
    for index, step in enumerate(chain.instructions):
        if isinstance(jump := step.instr_args, schema.JumpFalseCall):
            # A loop must not repeat the copies before it, nor a branch pass over those behind it.
            to = jump.destination_instruction
            count = bisect.bisect_right if to <= index else bisect.bisect_left
            jump.destination_instruction += count(places, to)
    chain.instructions = [
        step
        for index in range(len(chain.instructions) + 1)
        for step in (*copies.get(index, ()), *chain.instructions[index : index + 1])
    ]
    chain.stacktrace = None


def _add_value(plan: schema.ExecutionPlan, value: object) -> int:
    plan.values.append(schema.EValue(value))
    return len(plan.values) - 1


def _allocate_like(plan: schema.ExecutionPlan, tensor: schema.Tensor) -> schema.Tensor:
    place = _place(_allocate(plan, byte_size(tensor)))
    return replace(tensor, allocation_info=place, data_buffer_idx=0, extra_tensor_info=None)


def _allocate(plan: schema.ExecutionPlan, size: int) -> int:
    # The first entry of this list is reserved; the second is the main arena.
    plan.non_const_buffer_sizes += [0] * (2 - len(plan.non_const_buffer_sizes))
    offset: int = -(-plan.non_const_buffer_sizes[1] // _ALIGNMENT) * _ALIGNMENT
    plan.non_const_buffer_sizes[1] = offset + max(size, 1)
    return offset


def _place(offset: int) -> schema.AllocationDetails:
    return schema.AllocationDetails(1, offset & 0xFFFFFFFF, offset >> 32)
