"""The parts of a plan that lie between its simulated delegates, as methods for the real runtime.

A block's method takes every value that its instructions touch, and returns them all. Tensors keep
their planned places, so a fault in the memory plan stays one.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import schema

from ettap.etrecord.plans import byte_size

_LISTS = (schema.TensorList, schema.OptionalTensorList, schema.IntList)
_ALIGNMENT = 64
SCALARS = {
    schema.Int: schema.ScalarType.LONG,
    schema.Double: schema.ScalarType.DOUBLE,
    schema.Bool: schema.ScalarType.BOOL,
}


@dataclass(frozen=True)
class Block:
    """A run of instructions between simulated delegates, as a method of its own."""

    method: schema.ExecutionPlan
    values: list[int]
    """Its inputs and its outputs, as indices in the whole plan. A number goes in as a tensor."""
    shift: int
    """From the index of one of its instructions to that in the whole plan."""


def is_stored(value: Any) -> bool:
    """Whether the program's files hold its contents: a weight, or a buffer's initial value."""
    if not isinstance(value, schema.Tensor):
        return False
    where = getattr(value.extra_tensor_info, "location", None)
    return bool(value.data_buffer_idx > 0 or where == schema.TensorDataLocation.EXTERNAL)


def reading(plan: schema.ExecutionPlan, values: Sequence[int]) -> Block:
    """A method that only returns these stored values."""
    method = _Method(plan)
    outputs = list(map(method.copy_of, values))
    return Block(method.finished("stored", [], outputs, []), list(values), 0)


def block_of(plan: schema.ExecutionPlan, span: range, numbers: Set[int]) -> Block:
    """`numbers` are the values that are no tensors, and are known only when the plan runs."""
    method, calls = _Method(plan), list[Any]()
    for step in plan.chains[0].instructions[span.start : span.stop]:
        call, args = step.instr_args, list(map(method.copy_of, step.instr_args.args))
        if isinstance(call, schema.KernelCall):
            calls.append(schema.KernelCall(method.operator(plan.operators[call.op_index]), args))
        else:
            method.delegates.append(plan.delegates[call.delegate_index])
            calls.append(schema.DelegateCall(len(method.delegates) - 1, args))
    passed, inputs, first = list[int](), list[int](), list[Any]()
    for index, own in list(method.places.items()):
        value = plan.values[index].val
        if index in numbers:
            # The runtime refuses a number as an input, unless it is the one that was exported.
            inputs.append(method.add(method.planned(_holder(SCALARS[type(value)]))))
            reader = method.operator(schema.Operator("aten::_local_scalar_dense", ""))
            first.append(schema.KernelCall(reader, [inputs[-1], own]))
        elif isinstance(value, schema.Tensor) and (value.allocation_info or not is_stored(value)):
            fresh = replace(value, data_buffer_idx=0, extra_tensor_info=None)
            method.values[own] = fresh if value.allocation_info else method.planned(fresh)
            inputs.append(own)
        else:
            continue
        passed.append(index)
    outputs = [method.places[index] for index in passed]
    finished = method.finished(f"from_{span.start}", inputs, outputs, first + calls)
    return Block(finished, passed, span.start - len(first))


def _holder(kind: schema.ScalarType) -> schema.Tensor:
    return schema.Tensor(kind, 0, [], [], False, 0, 0, None, schema.TensorShapeDynamism.STATIC)


class _Method:
    """A plan in the making, with only as many of the whole plan's values as it needs."""

    def __init__(self, whole: schema.ExecutionPlan) -> None:
        self.whole = whole
        self.values: list[Any] = []
        self.places: dict[int, int] = {}
        self.delegates: list[Any] = []
        self._operators: list[schema.Operator] = []
        self._arenas = [0] * max(2, len(whole.non_const_buffer_sizes))

    def add(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def copy_of(self, index: int) -> int:
        if index >= 0 and index not in self.places:
            value = self.whole.values[index].val
            if isinstance(value, _LISTS):
                value = replace(value, items=list(map(self.copy_of, value.items)))
            elif place := getattr(value, "allocation_info", None):
                end = place.memory_offset + byte_size(value)
                self._arenas[place.memory_id] = max(self._arenas[place.memory_id], end)
            self.places[index] = self.add(value)
        return self.places.get(index, index)

    def operator(self, operator: schema.Operator) -> int:
        if operator not in self._operators:
            self._operators.append(operator)
        return self._operators.index(operator)

    def planned(self, tensor: schema.Tensor) -> schema.Tensor:
        """Behind all else, so this comes after the last `copy_of`."""
        offset = -(-self._arenas[1] // _ALIGNMENT) * _ALIGNMENT
        self._arenas[1] = offset + byte_size(tensor)
        place = schema.AllocationDetails(1, offset & 0xFFFFFFFF, offset >> 32)
        return replace(tensor, allocation_info=place)

    def finished(
        self, name: str, inputs: list[int], outputs: list[int], calls: Iterable[Any]
    ) -> schema.ExecutionPlan:
        return replace(
            self.whole,
            name=name,
            values=list(map(schema.EValue, self.values)),
            inputs=inputs,
            outputs=outputs,
            chains=[schema.Chain(inputs, outputs, list(map(schema.Instruction, calls)), None)],
            operators=self._operators,
            delegates=self.delegates,
            # Kernels may read a little past the end of a tensor.
            non_const_buffer_sizes=[0, *(size + _ALIGNMENT for size in self._arenas[1:])],
        )
