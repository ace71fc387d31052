"""A kernel call of a plan, computed by the Python implementation of its operator."""

from collections.abc import Callable
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ettap import _upstream
from ettap.errors import RunError, first_line


def result_of(
    plan: schema.ExecutionPlan, call: schema.KernelCall, get: Callable[[int], Any]
) -> Any:
    """`get` reads a value of the plan. The call is of the out variant, whose result comes last."""
    name = plan.operators[call.op_index].name
    space, _, operator = name.partition("::")
    function = getattr(getattr(torch.ops, space), operator).default

    def argument(index: int, kind: str) -> Any:
        value = plan.values[index].val
        if isinstance(value, schema.IntList | schema.TensorList):
            return list(map(get, value.items))
        return (
            get_scalar_type(schema.ScalarType(get(index))) if kind == "ScalarType" else get(index)
        )

    given = zip(_upstream.argument_types(function).items(), call.args, strict=False)
    try:
        return function(**{key: argument(index, kind) for (key, kind), index in given})
    except Exception as error:
        raise RunError(f"The reference of {name} failed: {first_line(error)}") from error
