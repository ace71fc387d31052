"""A .pte that any app can run: it takes no inputs, and its one output is a run's file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ettap._limits import APP_OUTPUT
from ettap.errors import EttapError
from ettap.etrecord.inputs import Call
from ettap.etrecord.manifest import Record
from ettap.targets.editing import add_value, allocate, place, placed
from ettap.targets.expose import expose_taps
from ettap.targets.layout import OutputLayout
from ettap.targets.results import head_of_run
from ettap.targets.runner_session import constant_output
from ettap.targets.unrolled import unrolled

_BYTES = schema.Tensor(
    schema.ScalarType.BYTE, 0, [0], [0], False, 0, 0, None, schema.TensorShapeDynamism.STATIC
)


def make_for_an_app(pte: Path, record: Record, calls: list[Call]) -> None:
    """Change a scratch copy of the record's program. Its method is now called "forward"."""
    method, layout = record.manifest.method, OutputLayout.of(record.manifest)
    exposed = expose_taps(pte, record.manifest)
    shapes = [layout.shapes_at(record.reference, call) for call in calls]
    with unrolled(pte, pte, method, calls, shapes, keeps_inputs=False) as edit:
        plan = edit.plan
        blanks = {index: _blank(plan.values[index].val) for index in plan.outputs}
        runs = []
        for call, copies, known in zip(calls, edit.copies, shapes, strict=True):
            values = [
                partial(constant_output, exposed, position, known)
                if index is None
                else partial(blanks.__getitem__, index)
                for position, index in enumerate(copies)
            ]
            runs.append(layout.outputs(values, call))
        head, offsets, size = head_of_run(runs)
        APP_OUTPUT.check(size, "The file that the app would save")
        plan.non_const_buffer_sizes[1] = edit.start_of_copies
        start = allocate(plan, size)
        for index, blank in blanks.items():
            plan.values[index].val.allocation_info = place(start + offsets[id(blank)])
        add_value(plan, edit.filled(placed(replace(_BYTES, sizes=[len(head)]), start), head))
        plan.outputs[:] = [add_value(plan, placed(replace(_BYTES, sizes=[size]), start))]
        plan.name = "forward"


def _blank(tensor: schema.Tensor) -> Any:
    if tensor.shape_dynamism != schema.TensorShapeDynamism.STATIC:
        raise EttapError(
            "A shape in this model depends on its data, so a file for an app cannot be laid out. "
            "Use --pte, with ettap_runner."
        )
    dtype = get_scalar_type(tensor.scalar_type)
    return torch.empty_permuted(tensor.sizes, tensor.dim_order, dtype=dtype, device="meta")
