"""A program that holds its own inputs, and makes all its calls in one.

So a runner that can make only one call, or an app, can still run a decode loop.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import schema
from torch import Tensor

from ettap.etrecord.inputs import Call
from ettap.etrecord.plans import plan_of
from ettap.targets.editing import add_value, allocate, copying, edited, with_own_memory
from ettap.targets.raw import to_bytes

Shapes = Sequence[Sequence[int] | None]
"""Of each output of a call, where it is known."""

_SCALARS = {bool: schema.Bool, int: schema.Int, float: schema.Double}


class UnrolledPlan:
    """A plan that is being edited to make several calls in one.

    Attributes:
        copies: For each call, the value that each output is copied to; None unless it is a tensor.
        start_of_copies: From here on, the main arena holds only those.
    """

    def __init__(self, program: schema.Program, method: str, segment: bytearray) -> None:
        self.plan = plan_of(program, method)
        self.copies: list[list[int | None]] = []
        self.start_of_copies = 0
        self._segment, self._offsets = segment, [0]  # Index 0 stands for no data.
        program.execution_plan = [self.plan]
        # Index 0 is also the default, so the program's own entry, if any, stays the first.
        own = program.mutable_data_segments or []
        self._entry = len(own)
        entry = schema.SubsegmentOffsets(len(program.segments), self._offsets)
        program.mutable_data_segments = [*own, entry]

    def filled(self, tensor: schema.Tensor, data: bytes) -> schema.Tensor:
        """A planned tensor that starts with `data`, as an initialized buffer does."""
        if not data:
            return tensor
        self._offsets.append(len(self._segment))
        self._segment += data
        info = schema.ExtraTensorInfo(mutable_data_segments_idx=self._entry)
        return replace(tensor, data_buffer_idx=len(self._offsets) - 1, extra_tensor_info=info)

    def unroll(self, calls: Sequence[Call], shapes: Sequence[Shapes], keeps_inputs: bool) -> None:
        plan, chain = self.plan, self.plan.chains[0]
        inputs, outputs, body = plan.inputs, plan.outputs, chain.instructions
        for value in (plan.values[index] for index in (*inputs, *outputs)):
            tensor = value.val
            if isinstance(tensor, schema.Tensor) and _is_the_callers(tensor):
                value.val = with_own_memory(plan, tensor)
        plan.inputs, chain.instructions, chain.stacktrace = [], [], None
        settings = [
            [self._setting(i, x, keeps_inputs and not n) for i, x in zip(inputs, call, strict=True)]
            for n, call in enumerate(calls)
        ]
        self.start_of_copies = allocate(plan, 0)
        for steps, known in zip(settings, shapes, strict=True):
            chain.instructions += steps
            chain.instructions += [_shifted(step, len(chain.instructions)) for step in body]
            self.copies.append(list(map(self._copy, outputs, known)))
        plan.outputs = [index for call in self.copies for index in call if index is not None]
        chain.inputs, chain.outputs = plan.inputs, plan.outputs

    def _setting(self, index: int, given: Any, is_kept: bool) -> schema.Instruction:
        if not isinstance(given, Tensor):
            number = _SCALARS[type(given)](given) if given is not None else schema.Null()
            return schema.Instruction(schema.MoveCall(add_value(self.plan, number), index))
        tensor = self._like(index, given.shape)
        if not is_kept:
            tensor = self.filled(tensor, to_bytes(given, tensor.dim_order))
        source = add_value(self.plan, tensor)
        self.plan.inputs += [source] * is_kept
        return copying(self.plan, source, index)

    def _copy(self, index: int, shape: Sequence[int] | None) -> int | None:
        if not isinstance(self.plan.values[index].val, schema.Tensor):
            return None
        target = add_value(self.plan, self._like(index, shape))
        self.plan.chains[0].instructions.append(copying(self.plan, index, target))
        return target

    def _like(self, index: int, shape: Sequence[int] | None) -> schema.Tensor:
        tensor = self.plan.values[index].val
        if shape is not None:
            static = schema.TensorShapeDynamism.STATIC
            tensor = replace(tensor, sizes=list(shape), shape_dynamism=static)
        return with_own_memory(self.plan, tensor)


@contextlib.contextmanager
def unrolled(
    pte: Path,
    to: Path,
    method: str,
    calls: Sequence[Call],
    shapes: Sequence[Shapes],
    *,
    keeps_inputs: bool,
) -> Iterator[UnrolledPlan]:
    """Its outputs are the tensors of each call. It may keep the first call's tensors as inputs."""
    with edited(pte, to, segment := bytearray()) as program:
        (edit := UnrolledPlan(program, method, segment)).unroll(calls, shapes, keeps_inputs)
        yield edit
        if not segment:
            program.mutable_data_segments.pop()


def _is_the_callers(tensor: schema.Tensor) -> bool:
    info = tensor.extra_tensor_info
    is_external = info is not None and info.location == schema.TensorDataLocation.EXTERNAL
    return not (tensor.allocation_info or tensor.data_buffer_idx or is_external)


def _shifted(step: schema.Instruction, by: int) -> schema.Instruction:
    if isinstance(step.instr_args, schema.JumpFalseCall):
        step = copy.deepcopy(step)
        step.instr_args.destination_instruction += by
    return step
