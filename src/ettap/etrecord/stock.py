"""An ETRecord from which the stock Inspector makes one true row for each tap.

Its graph is the edge graph just before partitioning. Any method is saved as `forward`, the only
one that the Inspector reads. Outputs are counted for kernels as well as for delegates.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from ettap import _upstream
from ettap.etrecord.instructions import EmittedInstruction
from ettap.passes.graph.nodes import first_input, is_getitem, is_tensor
from ettap.passes.insert_taps import add_alias
from ettap.passes.snapshot import computing_nodes


def stock_etrecord(
    delegate_map: Mapping[Any, Any],
    reference: ExportedProgram,
    instructions: Sequence[EmittedInstruction],
    inputs: Sequence[Any],
    extras: Mapping[str, Any],
) -> Any:
    """Changes `reference`. The Inspector ignores `extras`, which go into the delegate map."""
    handles = {node.name: node.meta["debug_handle"] for node in computing_nodes(reference.graph)}
    # Handles that no node has, for unused outputs. The Inspector passes over those.
    unused = itertools.count(-2, -1)
    _name_getitems(reference)
    return _upstream.new_etrecord(
        reference,
        handles={item.id: _handle_list(item, handles, unused) for item in instructions},
        output_counts={item.id: 1 if item.is_list else len(item.outputs) for item in instructions},
        delegate_map={"forward": delegate_map, **extras},
        inputs=inputs,
    )


def _handle_list(
    instruction: EmittedInstruction, handles: dict[str, int], unused: "itertools.count[int]"
) -> list[int]:
    """The Inspector pairs output -k with entry -k of this list, so the outputs go last."""
    if instruction.is_list:  # One entry, which the Inspector pairs with the whole list.
        return [handles[instruction.nodes[0]]]
    tail = [handles[output.node] if output.node else next(unused) for output in instruction.outputs]
    return [handles[name] for name in instruction.nodes if handles[name] not in tail] + tail


def _name_getitems(reference: ExportedProgram) -> None:
    """The Inspector skips nodes named getitem, so a live copy of each takes over its handle."""
    for item in [node for node in reference.graph.nodes if is_getitem(node) and is_tensor(node)]:
        source = first_input(item)
        add_alias(reference, item, f"{source.name.replace('getitem', 'item')}_out{item.args[1]}")
        item.meta["debug_handle"] = source.meta["debug_handle"]
    reference.graph_module.recompile()
