"""What a report keeps of its program and its model, so that two reports can be compared."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ettap.eager.metrics import as_real
from ettap.etrecord.inputs import Call
from ettap.measure.outputs import Results
from ettap.measure.run import MeasuredRun
from ettap.noise.constants import QUANTIZED_LOSSY_DB
from ettap.noise.rounding import coarsest, format_of
from ettap.passes.graph.nodes import (
    all_operators,
    constant_nodes,
    is_delegate_call,
    is_quantization,
    is_tensor,
)
from ettap.passes.graph.stretches import calculates
from ettap.passes.snapshot import lowered_module
from ettap.report.types import ModelSummary, ProgramSummary
from ettap.targets.raw import digest_of

_SKETCH = 32


def program_summary(measured: MeasuredRun) -> ProgramSummary:
    authors = measured.meters[0].authors
    layers = [node for node in measured.graph.operators if calculates(node)]
    runtimes = [authors.runtime_of(node) for node in layers if node not in authors.ignored]
    return ProgramSummary(len(runtimes) - runtimes.count("portable"), len(runtimes))


def layers_of_a_program(emitted: ExportedProgram) -> tuple[int, int]:
    """How many are delegated, and how many there are. For a program that was not diagnosed."""

    def count(program: ExportedProgram) -> int:
        constants = constant_nodes(program.graph, program.graph_signature)
        nodes = (n for n in all_operators(program.graph_module) if n not in constants)
        return sum(calculates(n) for n in nodes if is_tensor(n) or n.all_input_nodes)

    calls = list(filter(is_delegate_call, all_operators(emitted.graph_module)))
    inside = sum(count(lowered_module(call).original_module) for call in calls)
    return inside, inside + count(emitted) - sum(map(calculates, calls))


def model_summary(model: ExportedProgram, calls: Sequence[Call], outputs: Results) -> ModelSummary:
    """`outputs` are the model's own, in PyTorch."""
    stored = {name: x for name, x in model.state_dict.items() if type(x.data) is Tensor}
    floats = [x.dtype for x in stored.values() if x.is_floating_point()]
    is_quantized = any(map(is_quantization, model.graph.nodes))
    columns = [
        [x for x in column if isinstance(x, Tensor)] for column in zip(*outputs, strict=True)
    ]
    return ModelSummary(
        weights={name: _checksum(x) for name, x in stored.items() if not is_quantized},
        inputs=digest_of(value for call in calls for value in call)[:16],
        outputs=tuple(map(_sketch, columns)),
        elements=min((sum(x.numel() for x in column) for column in columns if column), default=0),
        same_db=QUANTIZED_LOSSY_DB
        if is_quantized
        else format_of(coarsest([torch.float32, *floats])).half_the_digits_db,
    )


def _checksum(weight: Tensor) -> int:
    data: Any = weight.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return zlib.crc32(data)


def _sketch(values: list[Tensor]) -> tuple[float, ...]:
    """A few sums with random signs. Two sketches are about as far apart as their tensors."""
    sums, random = torch.zeros(_SKETCH, dtype=torch.float64), torch.Generator().manual_seed(0)
    for value in values:
        for part in as_real(value.detach()).flatten().split(2**20):
            place = torch.randint(2 * _SKETCH, part.shape, generator=random)
            both = place.bincount(part.nan_to_num(0, 0, 0).double(), 2 * _SKETCH)
            sums += both[:_SKETCH] - both[_SKETCH:]
    return tuple(sums.tolist())
