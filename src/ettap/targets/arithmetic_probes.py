"""A tiny program that finds out how a target computes fp16."""

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch
from executorch.exir import ExecutorchProgramManager
from torch import Tensor, nn
from torch.export import ExportedProgram

from ettap._logs import logs_hidden
from ettap.backends import backend_for
from ettap.errors import RunError
from ettap.passes.graph.nodes import all_operators
from ettap.targets.emulator import COMMONEST
from ettap.targets.results import HalfPrecision
from ettap.targets.session import Session
from ettap.targets.target import Target

_TERMS = 4096
_ONE_ROUNDING = 2**-10


def has_fp16(program: ExportedProgram) -> bool:
    values = (node.meta.get("val") for node in all_operators(program.graph_module))
    return any(getattr(value, "dtype", None) == torch.float16 for value in values)


def probed(target: Target, backend_ids: Iterable[str]) -> Target:
    """For a program that has fp16 tensors: with what its backends do to those on each core."""
    ids = {i for i in backend_ids if backend_for(i).arithmetic([]).varies_by_processor}
    if target.cores:
        cores = {name: probed(core, ids) for name, core in target.cores}
        return replace(cores[COMMONEST], cores=tuple(cores.items()))
    asked = _probe if target.runner else _probe_here
    answers = {backend_id: asked(target, backend_id) for backend_id in ids - target.simulated}
    wide, keeping = (frozenset(i for i in answers if answers[i][part]) for part in (0, 1))
    return replace(target, half_precision=HalfPrecision(wide, keeping))


def _probe(target: Target, backend_id: str) -> tuple[bool, bool]:
    """Whether it sums in fp32, and whether it keeps subnormals.

    Summed in fp16, even in many parts, some results of the first rows are several roundings off.
    The last row is subnormal.
    """
    program, x, expected = _linear_layer(backend_id)
    try:
        with Session(program, "forward", target) as session:
            actual = session.call([[x]])[0][0].float()
    except RunError:  # The model's own run will tell why.
        return False, False
    return torch.allclose(actual[:-1], expected[:-1], _ONE_ROUNDING, 0), bool(actual[-1].all())


_probe_here = functools.cache(_probe)


@functools.cache
def _linear_layer(backend_id: str) -> tuple[ExecutorchProgramManager, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.rand(rows, _TERMS, generator=generator).half() for rows in (32, 5))
    x[-1] = torch.finfo(torch.float16).tiny / 2
    layer = nn.Linear(_TERMS, len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    backend = backend_for(backend_id)
    assert backend.partitioner is not None
    with logs_hidden():
        programs = {"forward": torch.export.export(layer, (x,))}
        program = backend.lower(programs, [backend.partitioner(False)], None, None).to_executorch()
    return program, x, x.float() @ weight.float().T
