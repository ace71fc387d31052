"""Tiny programs that find out what a target does."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._logs import logs_hidden
from ettap.backends import Backend, backend_for
from ettap.errors import RunError
from ettap.passes.graph.nodes import all_operators
from ettap.targets.session import Session
from ettap.targets.target import Target

_TERMS = 4096
_ONE_ROUNDING = 2**-10


def has_fp16(program: ExportedProgram) -> bool:
    values = (node.meta.get("val") for node in all_operators(program.graph_module))
    return any(getattr(value, "dtype", None) == torch.float16 for value in values)


def probed(target: Target, backend_ids: Iterable[str]) -> Target:
    """For a program that has fp16 tensors: with those backends that sum them in fp32 there."""
    varying = (i for i in set(backend_ids) if backend_for(i).arithmetic([]).varies_by_processor)
    asked = _sums_widely if target.runner else _sums_widely_here
    wide = (i for i in varying if i not in target.simulated and asked(target, i))
    return replace(target, wide_sums=frozenset(wide))


def _sums_widely(target: Target, backend_id: str) -> bool:
    """Summed in fp16, even in many parts, some of these results are several roundings off."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.rand(rows, _TERMS, generator=generator).half() for rows in (32, 4))
    layer = nn.Linear(_TERMS, len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    backend = backend_for(backend_id)
    assert backend.partitioner is not None
    try:
        actual = _run(target, backend, [backend.partitioner(False)], layer, x)
    except RunError:  # The model's own run will tell why.
        return False
    return torch.allclose(actual.float(), x.float() @ weight.float().T, _ONE_ROUNDING, 0)


_sums_widely_here = functools.cache(_sums_widely)


def _run(
    target: Target, backend: Backend, partitioners: list[Partitioner], model: nn.Module, x: Tensor
) -> Any:
    with logs_hidden():
        programs = {"forward": torch.export.export(model, (x,))}
        program = backend.lower(programs, partitioners, None, None).to_executorch()
    with Session(program, "forward", target) as session:
        return session.call([[x]])[0][0]
