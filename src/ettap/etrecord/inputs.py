"""The inputs of a method: what it takes, and whether the user's fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ettap._limits import CALLS
from ettap._upstream import pytree
from ettap.errors import EttapError

Inputs = tuple[Any, ...] | list[tuple[Any, ...]]
"""A tuple for one call, or a list of tuples for calls in order on one loaded program."""
Call = list[Any]
"""The inputs of one call, flat, as the runtime takes them."""

_UNBOUNDED = 2**62


@dataclass(frozen=True)
class Slot:
    """One input of a method. Only a tensor has a dtype."""

    name: str
    dtype: torch.dtype | None = None
    sizes: tuple[range, ...] = ()
    dim_order: tuple[int, ...] = ()
    fixed: tuple[Any, ...] = ()
    """The one value that it can have, if export has baked that in."""

    def describe(self) -> str:
        def text(size: range) -> str:
            if len(size) == 1:
                return str(size.start)
            return "any" if size.stop > _UNBOUNDED else f"{size.start}..{size.stop - 1}"

        return f"{self.dtype} [{', '.join(map(text, self.sizes))}]"


def split_calls(inputs: Inputs) -> list[tuple[Any, ...]]:
    if isinstance(inputs, tuple):
        return [inputs]
    if isinstance(inputs, list) and inputs and all(isinstance(call, tuple) for call in inputs):
        CALLS.check(len(inputs), "`inputs`")
        return inputs
    raise EttapError(
        "`inputs` is a tuple for one call, such as `(x,)`, or a list of tuples for several calls; "
        f"this is {'an empty list' if isinstance(inputs, list) and not inputs else type(inputs)}."
    )


def flat_calls(inputs: Inputs, slots: Sequence[Slot]) -> list[Call]:
    """Flatten each call, and refuse one that the method does not take."""
    calls = [pytree.tree_leaves(call) for call in split_calls(inputs)]
    for index, call in enumerate(calls):
        where = f" in call {index}" if len(calls) > 1 else ""
        if len(call) != len(slots):
            names = ", ".join(slot.name for slot in slots)
            raise EttapError(
                f"The model takes {len(slots)} input(s) ({names}) and got {len(call)}{where}. "
                "Give the inputs that it was exported with, keyword arguments last."
            )
        for value, slot in zip(call, slots, strict=True):
            if not fits(value, slot):
                is_tensor = isinstance(value, torch.Tensor)
                given = f"{value.dtype} {list(value.shape)}" if is_tensor else type(value).__name__
                wanted = slot.describe() if slot.dtype else "no tensor"
                raise EttapError(
                    f"Input {slot.name!r}{where} is {given}, but the model takes {wanted}. "
                    "Convert the input, or export the model again with it."
                )
            if slot.fixed and (value,) != slot.fixed and repr(value) != repr(slot.fixed[0]):
                raise EttapError(
                    f"Input {slot.name!r}{where} is {value!r}, but the model was exported with "
                    f"{slot.fixed[0]!r}, which is now a constant of its graph. Give that value, "
                    "export the model again with this one, or make the input a tensor."
                )
    return calls


def fits(value: Any, slot: Slot) -> bool:
    if not isinstance(value, torch.Tensor):
        return slot.dtype is None
    return (
        value.dtype == slot.dtype
        and value.dim() == len(slot.sizes)
        and all(size in allowed for size, allowed in zip(value.shape, slot.sizes, strict=True))
    )


def has_layout(tensor: torch.Tensor, dim_order: Sequence[int]) -> bool:
    return tensor.permute(tuple(dim_order)).is_contiguous()


def strides_of(shape: Sequence[int], dim_order: Sequence[int]) -> tuple[int, ...]:
    return torch.empty_permuted(tuple(shape), tuple(dim_order), device="meta").stride()


def in_layout(tensor: torch.Tensor, dim_order: Sequence[int]) -> torch.Tensor:
    """A copy of `tensor` whose memory is in `dim_order`."""
    copy = torch.empty_permuted(tensor.shape, tuple(dim_order), dtype=tensor.dtype)
    return copy.copy_(tensor.detach())


def laid_out(call: Call, slots: Sequence[Slot]) -> Call:
    """Copies of the inputs, each in the layout that the method expects."""
    return [
        in_layout(value, slot.dim_order) if slot.dtype else value
        for value, slot in zip(call, slots, strict=True)
    ]


def misplaced(calls: Sequence[Call], slots: Sequence[Slot]) -> list[Slot]:
    """The inputs that are given in another memory layout than the method's."""
    return [
        slot
        for index, slot in enumerate(slots)
        if slot.dtype and not all(has_layout(call[index], slot.dim_order) for call in calls)
    ]


def inputs_and_outputs(program: ExportedProgram) -> tuple[list[Any], list[Any]]:
    """The nodes of the user's own. An output may be a constant."""
    signature, graph = program.graph_signature, program.graph
    given = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    # From the end, since `to_executorch` drops updated buffers from the graph alone.
    returned = zip(graph.output_node().args[0][::-1], signature.output_specs[::-1], strict=False)
    return (
        [node for node, spec in given if spec.kind == InputKind.USER_INPUT],
        [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT][::-1],
    )


def slots_of_graph(program: ExportedProgram) -> list[Slot]:
    def allowed(size: int | torch.SymInt) -> range:
        if isinstance(size, int):
            return range(size, size + 1)
        bounds = program.range_constraints.get(size.node.expr)
        lower = int(bounds.lower) if bounds is not None else 0
        upper = int(min(bounds.upper, _UNBOUNDED)) if bounds is not None else _UNBOUNDED
        # Export assumes that a dynamic size is at least 2, but the program works for less.
        return range(lower if lower > 2 else 0, upper + 1)

    slots = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        value = node.meta.get("val")
        if spec.kind != InputKind.USER_INPUT:
            continue
        if isinstance(value, torch.Tensor):
            sizes = tuple(map(allowed, value.shape))
            slots.append(Slot(node.name, value.dtype, sizes, tuple(value.dim_order())))
        else:
            is_fixed = isinstance(spec.arg, ConstantArgument)
            slots.append(Slot(node.name, fixed=(getattr(spec.arg, "value", None),) * is_fixed))
    return slots


def shape_at(
    program: ExportedProgram, call: Call, nodes: Sequence[Any]
) -> list[Sequence[int] | None]:
    """The shapes that nodes have for these inputs. None for a constant, or a data-dependent one."""
    inputs = [node.meta.get("val") for node in inputs_and_outputs(program)[0]]
    known = {
        size.node.expr: given
        for symbolic, value in zip(inputs, call, strict=True)
        for size, given in zip(
            getattr(symbolic, "shape", ()), getattr(value, "shape", ()), strict=True
        )
        if isinstance(size, torch.SymInt)
    }

    def shape(node: Any) -> Sequence[int] | None:
        if not hasattr(node, "meta"):
            return None
        symbolic = getattr(node.meta["val"], "shape", ())
        sizes = [s if isinstance(s, int) else s.node.expr.subs(known) for s in symbolic]
        return None if any(getattr(s, "free_symbols", ()) for s in sizes) else list(map(int, sizes))

    return list(map(shape, nodes))


def slots_of_plan(plan: schema.ExecutionPlan, *, of_outputs: bool = False) -> list[Slot]:
    """A .pte knows no names, and of dynamic sizes only the upper bounds."""
    slots = []
    for position, index in enumerate(plan.outputs if of_outputs else plan.inputs):
        value = plan.values[index].val
        if not isinstance(value, schema.Tensor):
            slots.append(Slot(str(position)))
            continue
        static = value.shape_dynamism == schema.TensorShapeDynamism.STATIC
        sizes = tuple(range(size if static else 0, size + 1) for size in value.sizes)
        dtype = get_scalar_type(value.scalar_type)
        slots.append(Slot(str(position), dtype, sizes, tuple(value.dim_order)))
    return slots
