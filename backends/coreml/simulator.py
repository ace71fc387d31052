"""Evaluates a MIL program in PyTorch: each operator in fp32, and then rounded to its own type."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ettap.backends.base import Interior
from ettap.backends.coreml import elementwise, layers, shapes, weights
from ettap.backends.coreml.payload import MOVES, Function, Operation, Variable
from ettap.errors import NotSimulatedError, RunError, first_line

OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.OPERATORS,
    **layers.OPERATORS,
    **shapes.OPERATORS,
    **weights.OPERATORS,
    "read_state": lambda input: input,
    "write_state": lambda input, data: (),
}
# They only select, so their results need no rounding.
_EXACT = {*shapes.MOVING, "relu", "relu6", "max_pool", "identity", "read_state"}
_INTEGERS = ("INT8", "UINT8", "INT16", "UINT16", "INT32")
_HALF = torch.finfo(torch.float16)


class Simulator:
    """One loaded model. Its states start as zeros, as the runtime leaves them after its warm-up."""

    def __init__(self, function: Function) -> None:
        if lacking := {op.kind for op in function.operations} - OPERATORS.keys():
            raise NotSimulatedError(f"the MIL operator {', '.join(sorted(lacking))}")
        self._function = function
        self._arguments = [item for item in function.inputs if not item.is_state]
        self.input_count = len(self._arguments)
        self._constants, self._steps = dict(function.constants), list[Operation]()
        for op in function.operations:
            if op.kind.startswith("constexpr_"):
                _execute(op, self._constants, None)
            else:
                self._steps.append(op)
        last = {name: index for index, op in enumerate(self._steps) for name in op.reads}
        kept = {*function.outputs, *(item.name for item in function.inputs if item.is_state)}
        self._spent: list[list[str]] = [[] for _ in self._steps]
        for name in last.keys() - kept:
            self._spent[last[name]].append(name)
        self.reset()

    def reset(self) -> None:
        states = (item for item in self._function.inputs if item.is_state)
        self._state = {item.name: torch.zeros([n or 0 for n in item.shape]) for item in states}

    def run(self, inputs: Sequence[Tensor], *, watch: bool) -> list[tuple[Tensor, Interior | None]]:
        outputs = self._function.outputs
        if len(set(outputs)) < len(outputs):
            name = Counter(outputs).most_common(1)[0][0]
            raise NotSimulatedError(
                f"a model whose outputs share the name {name}; the runtime may bind those wrongly"
            )
        values, seen = self._constants | self._state, dict[str, Interior]()
        for item, given in zip(self._arguments, inputs, strict=True):
            given = torch.atleast_1d(given)
            self._check_shape(item, list(given.shape))
            values[item.name] = _rounded(given, item.dtype)
            if watch and item.dtype == "FLOAT16":
                seen[item.name] = _hazards("the cast of its input", given.float())
        for op, spent in zip(self._steps, self._spent, strict=True):
            _execute(op, values, seen if watch else None)
            for name in spent:
                del values[name]
        self._state = {name: values[name] for name in self._state}
        interiors = self._interiors(seen) if watch else [None] * len(outputs)
        return list(zip(map(values.__getitem__, outputs), interiors, strict=True))

    def _check_shape(self, item: Variable, shape: list[int]) -> None:
        feature = self._function.features[item.name]
        if listed := [list(each.shape) for each in feature.enumeratedShapes.shapes]:
            fits, wanted = shape in listed, f"one of {listed}"
        else:
            ranges = [(r.lowerBound, r.upperBound) for r in feature.shapeRange.sizeRanges]
            ranges = ranges or [(size, size) for size in feature.shape]
            fits = len(ranges) == len(shape) and all(
                low <= size and (size <= high or high < 0)
                for size, (low, high) in zip(shape, ranges, strict=True)
            )
            wanted = f"sizes within {ranges}"
        if not fits:
            raise RunError(
                f"Core ML's input {item.name} has the shape {shape}, and takes {wanted}."
            )

    def _interiors(self, seen: dict[str, Interior]) -> Iterator[Interior]:
        """An output's operators reach back to the other outputs, or to what those are casts of."""
        writers = {item.name: op for op in self._steps for item in op.outputs}
        position = {id(op): index for index, op in enumerate(self._steps)}

        def sources(name: str) -> set[str]:
            op = writers.get(name)
            is_copy = op is not None and op.kind in ("cast", "identity")
            return {name} | (sources(op.inputs["x"][0]) if op and is_copy else set())

        ends = set().union(*map(sources, self._function.outputs))
        for output in self._function.outputs:
            others, inside, pending = ends - sources(output), set[str](), [output]
            while pending:
                if (name := pending.pop()) not in inside and name not in others:
                    inside.add(name)
                    pending += writers[name].reads if name in writers else ()
            names = sorted(inside, key=lambda name: (position.get(id(writers.get(name)), -1), name))
            ops = {id(op): op.kind for op in map(writers.get, names) if op}
            found = [seen[name] for name in names if name in seen]
            tiny = (item for item in found if item.underflow)
            yield Interior(
                tuple(kind for kind in ops.values() if kind not in MOVES) or tuple(ops.values()),
                next((item.overflow for item in found if item.overflow), ""),
                min(tiny, key=lambda item: item.peak, default=Interior()).underflow,
                max((item.peak for item in found), default=0.0),
            )


def _execute(op: Operation, values: dict[str, Any], seen: dict[str, Interior] | None) -> None:
    operator = OPERATORS[op.kind]
    forms = _forms(operator)
    if unknown := op.inputs.keys() - forms.keys():
        raise NotSimulatedError(f"the argument {min(unknown)} of the MIL operator {op.kind}")
    given = {key: forms[key]([values[n] for n in names]) for key, names in op.inputs.items()}
    try:
        result = operator(**given)
    except (RuntimeError, IndexError, ValueError) as error:
        raise RunError(f"The MIL operator {op.kind} fails ({first_line(error)}).") from error
    if op.kind == "write_state":
        values[op.inputs["input"][0]] = given["data"]
    results = [result] if isinstance(result, Tensor) else result
    for item, wide in zip(op.outputs, results, strict=False):
        is_exact = op.kind in _EXACT and wide.is_floating_point()
        values[item.name] = wide if is_exact else _rounded(wide, item.dtype)
        if seen is not None and item.dtype == "FLOAT16" and not is_exact:
            seen[item.name] = found = _hazards(op.kind, wide.float())
            if not found.overflow and wide.sum().isnan():
                seen[item.name] = replace(found, overflow=_from_a_constant(op, given))


@cache
def _forms(operator: Callable[..., Any]) -> dict[str, Callable[[list[Any]], Any]]:
    """An argument is a tensor, or a list of them; or else, if it is annotated so, plain Python."""

    def plain(values: list[Any]) -> Any:
        given = [value.tolist() if isinstance(value, Tensor) else value for value in values]
        return given[0]

    def form(annotation: Any) -> Callable[[list[Any]], Any]:
        if annotation == list[Tensor]:
            return list
        is_tensor = annotation in (inspect.Parameter.empty, Tensor, Tensor | None)
        return (lambda values: values[0]) if is_tensor else plain

    return {name: form(p.annotation) for name, p in inspect.signature(operator).parameters.items()}


def _rounded(value: Tensor, dtype: str) -> Tensor:
    if dtype.startswith("FLOAT"):
        return value.half().float() if dtype == "FLOAT16" else value.float()
    if dtype in _INTEGERS:
        return value.long().to(getattr(torch, dtype.lower())).long()
    return value.bool() if dtype == "BOOL" else value


def _hazards(kind: str, wide: Tensor) -> Interior:
    """What rounding this result to fp16 does at the two ends of its range."""
    if not wide.numel():
        return Interior()
    low, high = map(float, wide.aminmax())
    if not math.isfinite(low + high):
        low, high = map(float, (wide := wide.nan_to_num(0, 0, 0)).aminmax())
    peak, span = max(-low, high), f"{kind} gives values from {low:.4g} to {high:.4g}"
    if torch.tensor(peak).half().isinf():
        return Interior(overflow=f"{span}, and fp16 ends at {_HALF.max:.0f}")
    sizes = wide.abs()
    tiny = int((sizes < _HALF.tiny).count_nonzero()) - (sizes.numel() - int(sizes.count_nonzero()))
    if 10 * tiny < sizes.numel():
        return Interior(peak=peak)
    share = (
        f"{tiny / sizes.numel():.0%} of them below {_HALF.tiny:.2g}, where fp16 loses its digits"
    )
    return Interior(underflow=f"{span}, {share}", peak=peak)


def _from_a_constant(op: Operation, given: dict[str, Any]) -> str:
    """The converter rounds constants, so one that was too large arrives as an infinity."""
    for key, value in given.items():
        is_one = isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1
        if is_one and value.isinf():
            return (
                f"{op.kind} makes NaN, since its operand {key} is {float(value)}: fp16 ends at "
                f"{_HALF.max:.0f}"
            )
    return ""
