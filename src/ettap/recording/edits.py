"""Changes to a lowered program that no replay of the watched steps would make."""

from typing import Any

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.etrecord.inputs import slots_of_graph


def interface_of(program: ExportedProgram) -> Any:
    """The types and ranks of its inputs, and the types of its outputs."""
    inputs = [(slot.dtype, len(slot.sizes)) for slot in slots_of_graph(program)]
    outputs, count = program.graph.output_node().args[0], len(program.graph_signature.user_outputs)
    values = (getattr(node, "meta", {}).get("val") for node in outputs[len(outputs) - count :])
    return inputs, [getattr(value, "dtype", None) for value in values]


def name_the_outputs(program: ExportedProgram) -> None:
    """Bring the signature up to date. `quantize_output` leaves it naming a node that is gone."""
    outputs = program.graph.output_node().args[0]
    for node, spec in zip(outputs, program.graph_signature.output_specs, strict=True):
        if isinstance(node, Node):
            spec.arg.name = node.name


def outline_of(edge: EdgeProgramManager) -> Any:
    """A value that changes with any edit of the graphs, or of which tensors they use.

    It is None once `to_executorch` has rewritten them, which is no edit of the user's.
    """
    programs = list(map(edge.exported_program, _upstream.methods_in_order(edge)))
    if any("spec" in node.meta for program in programs for node in program.graph.nodes):
        return None
    return [
        (
            interface_of(program),
            [
                (node.name, node.target, repr((node.args, node.kwargs)))
                for node in program.graph.nodes
            ],
            {name: id(x) for name, x in (program.state_dict | program.constants).items()},
        )
        for program in programs
    ]
