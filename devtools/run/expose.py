"""Make every observed value an output of the program, by editing the emitted plan."""

import bisect
from dataclasses import replace

from executorch.exir import schema

from ettap import _upstream
from ettap.devtools.record.manifest import Manifest
from ettap.devtools.record.plans import byte_size, plan_of, results_of

_ALIGNMENT = 64


def expose_taps(pte: bytes, manifest: Manifest) -> tuple[bytes, schema.ExecutionPlan]:
    """A .pte whose method also returns the observed values, after its own outputs; and its plan.

    Right behind each instruction, its results are copied to memory of their own. Payloads and the
    memory plan are untouched, so nothing is lowered again and a fault in either stays a fault.
    """
    file = _upstream.read_pte(pte)
    plan = plan_of(file.program, manifest.method)
    chain = plan.chains[0]
    plan.operators.append(schema.Operator("aten::clone", "out"))
    no_format = _add_value(plan, schema.Null())
    # The first entry of this list is reserved; the second is the main arena.
    plan.non_const_buffer_sizes += [0] * (2 - len(plan.non_const_buffer_sizes))

    copies: dict[int, list[schema.Instruction]] = {}
    for instruction, index, _ in manifest.observed():
        source = results_of(plan, instruction.id, len(instruction.outputs))[index]
        target = _add_value(plan, _allocate_like(plan, plan.values[source].val))
        plan.outputs.append(target)
        call = schema.KernelCall(len(plan.operators) - 1, [source, no_format, target, target])
        copies.setdefault(instruction.id, []).append(schema.Instruction(call))

    inserted = sorted(index for index, calls in copies.items() for _ in calls)
    for step in chain.instructions:
        if isinstance(jump := step.instr_args, schema.JumpFalseCall):
            jump.destination_instruction += bisect.bisect_left(
                inserted, jump.destination_instruction
            )
    chain.instructions = [
        step
        for index, original in enumerate(chain.instructions)
        for step in (original, *copies.get(index, ()))
    ]
    chain.stacktrace = None
    return _upstream.write_pte(file), plan


def _add_value(plan: schema.ExecutionPlan, value: object) -> int:
    plan.values.append(schema.EValue(value))
    return len(plan.values) - 1


def _allocate_like(plan: schema.ExecutionPlan, tensor: schema.Tensor) -> schema.Tensor:
    offset = -(-plan.non_const_buffer_sizes[1] // _ALIGNMENT) * _ALIGNMENT
    plan.non_const_buffer_sizes[1] = offset + max(byte_size(tensor), 1)
    place = schema.AllocationDetails(1, offset & 0xFFFFFFFF, offset >> 32)
    return replace(tensor, allocation_info=place, data_buffer_idx=0, extra_tensor_info=None)
