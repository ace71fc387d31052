"""Reading the execution plans of an emitted program."""

import math

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ettap.errors import EttapError


def plan_of(program: schema.Program, method: str) -> schema.ExecutionPlan:
    plans = {plan.name: plan for plan in program.execution_plan}
    if method not in plans:
        raise EttapError(
            f"The program has no method {method!r}. Pass method= with one of: {', '.join(plans)}."
        )
    return plans[method]


def expand(plan: schema.ExecutionPlan, index: int) -> list[int]:
    """The value `index`, or its items if it is a list of tensors."""
    value = plan.values[index].val
    return list(value.items) if isinstance(value, schema.TensorList) else [index]


def results_of(plan: schema.ExecutionPlan, instruction: int, count: int) -> list[int]:
    """The values that an instruction writes. A plan does not say how many a delegate has."""
    call = plan.chains[0].instructions[instruction].instr_args
    if isinstance(call, schema.DelegateCall):
        return list(call.args[len(call.args) - count :])
    return expand(plan, call.args[-1])


def byte_size(value: object) -> int:
    """The most that a value takes; 0 unless it is a tensor."""
    if not isinstance(value, schema.Tensor):
        return 0
    return int(math.prod(value.sizes) * get_scalar_type(value.scalar_type).itemsize)
