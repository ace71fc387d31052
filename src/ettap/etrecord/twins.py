"""Outputs of a delegate that its converter has made into one. A runtime may bind those wrongly."""

from executorch.exir import ExecutorchProgramManager

from ettap.backends import backend_for
from ettap.etrecord.manifest import Record
from ettap.passes.graph.nodes import is_delegate_call
from ettap.passes.snapshot import lowered_module


def merged_taps(program: ExecutorchProgramManager, record: Record) -> dict[str, str]:
    """For each tap that shares its name in the payload: the output that can stand for it."""
    manifest, nodes = record.manifest, {n.name: n for n in record.reference.graph.nodes}
    by_id, found = {item.id: item for item in manifest.instructions}, dict[str, str]()
    for call in filter(is_delegate_call, program.exported_program(manifest.method).graph.nodes):
        item = by_id[call.meta["debug_handle"]]
        backend, inside = backend_for(item.name), set(item.nodes)
        if not (backend.fusion.merges_outputs and backend.read_payload):
            continue
        labels = backend.read_payload(lowered_module(call)).outputs
        named = [(o.node, label) for o, label in zip(item.outputs, labels, strict=False) if o.node]
        needed = {n for n, _ in named if any(user.name not in inside for user in nodes[n].users)}
        keepers = {label: n for n, label in reversed(named)}
        keepers |= {label: n for n, label in named if n in needed}
        found |= {n: keepers[label] for n, label in named if n not in (keepers[label], *needed)}
    return found
