"""What each input of a method stands for, so that other values for it stay valid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ettap.eager.interpreter import Interpreter
from ettap.etrecord.inputs import Call
from ettap.passes.graph.nodes import is_call, is_quantize, is_tensor, op_name
from ettap.passes.graph.qparams import is_static, representable
from ettap.passes.graph.stretches import is_move

_CASTS = ("to", "_to_copy", "_to_dim_order_copy")


@dataclass(frozen=True)
class Role:
    """What an input stands for, such as data, a mask or positions."""

    name: str
    kind: Literal["data", "mask", "positions", "other"]
    """A number, an empty tensor or a complex one is "other", and keeps its value."""
    is_main: bool = False
    """Whether it is the method's first data."""
    rows: int | None = None
    """Of the smallest embedding table that it indexes."""
    limits: tuple[float, float] | None = None
    """What its quantized form can hold."""


def roles_of(program: ExportedProgram, call: Call) -> list[Role]:
    roles: list[Role] = []
    for node, value in zip(Interpreter(program).inputs, call, strict=True):
        name, is_first = node.name, not any(role.is_main for role in roles)
        if not isinstance(value, Tensor) or not value.numel() or value.is_complex():
            roles.append(Role(name, "other"))
        elif value.dtype == torch.bool or "mask" in name:
            roles.append(Role(name, "mask"))
        elif value.is_floating_point():
            roles.append(Role(name, "data", is_first, limits=_limits(node)))
        else:
            rows = _rows(node)
            is_run = value.dim() < 2 and (value.numel() == 1 or counts_up(value))
            if "pos" in name or (is_run and not is_first and rows is None):
                roles.append(Role(name, "positions"))
            else:
                roles.append(Role(name, "data", is_first, rows))
    return roles


def counts_up(value: Tensor) -> bool:
    return value.dim() > 0 and value.shape[-1] > 1 and bool((value.long().diff() == 1).all())


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each reader of an input's values, with the view or cast of it that it reads."""
    for reader in filter(is_call, node.users):
        yield reader, node
        if is_tensor(reader) and (is_move(reader) or op_name(reader) in _CASTS):
            yield from _readers(reader)


def _rows(node: Node) -> int | None:
    lookups = (
        reader.all_input_nodes[0]
        for reader, read in _readers(node)
        if "embedding" in op_name(reader) and read is not reader.all_input_nodes[0]
    )
    sizes = (table.meta["val"].shape[0] for table in lookups)
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _limits(node: Node) -> tuple[float, float] | None:
    for reader, read in _readers(node):
        if is_quantize(reader) and is_static(reader) and reader.all_input_nodes == [read]:
            return representable(reader, {read: None})
    return None
