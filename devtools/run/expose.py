"""Make every observed value an output of the program, by editing the emitted plan."""

import bisect
import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from executorch.exir import schema

from ettap import _upstream
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.record.plans import byte_size, plan_of, results_of

_ALIGNMENT = 64


def expose_taps(pte: Path, manifest: Manifest, buffers: Iterable[str]) -> schema.ExecutionPlan:
    """Rewrite a scratch `pte`, so that its method has more outputs. Returns the new plan.

    First come the observed values, each copied to memory of its own right behind its instruction;
    then `buffers`, as the call found them. Payloads and the memory plan are untouched, so nothing
    is lowered again and a fault in either stays a fault.
    """
    with pte.open("rb") as source:
        program = _upstream.read_pte_head(source)
        plan = plan_of(program, manifest.method)
        copied = [
            (item.id + 1, results_of(plan, item.id, len(item.outputs))[index])
            for item, index, _ in manifest.observed()
        ]
        _add_copies(plan, copied + [(0, manifest.state[name]) for name in buffers])
        segment_bytes = os.fstat(source.fileno()).st_size - source.tell()
        pte.unlink()  # Renaming a file over it would wait for the disk.
        with pte.open("wb") as target:
            target.write(_upstream.pte_head(program, segment_bytes))
            shutil.copyfileobj(source, target, 2**20)
    return plan


def _add_copies(plan: schema.ExecutionPlan, copied: list[tuple[int, int]]) -> None:
    """Each pair is an instruction, and a value that is copied to a new output before it."""
    chain = plan.chains[0]
    plan.operators.append(schema.Operator("aten::clone", "out"))
    no_format = _add_value(plan, schema.Null())
    # The first entry of this list is reserved; the second is the main arena.
    plan.non_const_buffer_sizes += [0] * (2 - len(plan.non_const_buffer_sizes))

    copies: dict[int, list[schema.Instruction]] = {}
    for place, source in copied:
        target = _add_value(plan, _allocate_like(plan, plan.values[source].val))
        plan.outputs.append(target)
        call = schema.KernelCall(len(plan.operators) - 1, [source, no_format, target, target])
        copies.setdefault(place, []).append(schema.Instruction(call))

    places = sorted(place for place, _ in copied)
    for step in chain.instructions:
        if isinstance(jump := step.instr_args, schema.JumpFalseCall):
            jump.destination_instruction += bisect.bisect_right(
                places, jump.destination_instruction
            )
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
    offset = -(-plan.non_const_buffer_sizes[1] // _ALIGNMENT) * _ALIGNMENT
    plan.non_const_buffer_sizes[1] = offset + max(byte_size(tensor), 1)
    place = schema.AllocationDetails(1, offset & 0xFFFFFFFF, offset >> 32)
    return replace(tensor, allocation_info=place, data_buffer_idx=0, extra_tensor_info=None)
