"""Edits that bring a program's values home, or move them."""

import bisect
from collections.abc import Mapping
from pathlib import Path

from executorch.exir import schema

from ettap.etrecord.manifest import Manifest
from ettap.etrecord.plans import plan_of, results_of
from ettap.targets.editing import (
    add_value,
    allocate,
    copying,
    edited,
    place,
    with_own_memory,
)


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
        start = allocate(plan, size)
        for index, offset in places.items():
            plan.values[index].val.allocation_info = place(start + offset)
    return plan


def _add_copies(plan: schema.ExecutionPlan, copied: list[tuple[int, int]]) -> None:
    """Each pair is an instruction, and a value that is copied to a new output before it."""
    chain = plan.chains[0]
    copies: dict[int, list[schema.Instruction]] = {}
    for before, source in copied:
        target = add_value(plan, with_own_memory(plan, plan.values[source].val))
        plan.outputs.append(target)
        copies.setdefault(before, []).append(copying(plan, source, target))

    places = sorted(before for before, _ in copied)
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
