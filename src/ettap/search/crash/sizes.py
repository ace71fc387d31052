"""A dynamic size without a maximum, which memory planning fixes at the example's."""

import sys

from torch.export import ExportedProgram

from ettap import _upstream
from ettap.etrecord.inputs import Call, slots_of_graph
from ettap.report.types import Cause, Failure

_NO_BOUND = sys.maxsize // 2


def unbounded_size(program: ExportedProgram, calls: list[Call], failure: Failure) -> Cause | None:
    """The cause, if the runtime could not resize a tensor and an input is past such a size."""
    if failure.stage != "execute" or "resiz" not in failure.message.lower():
        return None
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    for position, slot in enumerate(slots_of_graph(program)):
        for axis in (i for i, allowed in enumerate(slot.sizes) if allowed.stop > _NO_BOUND):
            planned = _upstream.example_of(values[slot.name].shape[axis])
            sizes = [call[position].shape[axis] for call in calls]
            if (largest := max(sizes)) > planned:
                message = (
                    f"Axis {axis} of input {slot.name!r} is dynamic with no maximum, so memory was "
                    f"planned for the example's size, {planned}, and the runtime refuses the "
                    f"{largest} of call {sizes.index(largest)}. No layer is at fault. Export with "
                    f"the largest size you need: torch.export.Dim(name, max={largest}) or more."
                )
                return Cause("unbounded_size", message, breaks_outputs=True)
    return None
