"""Build the manifest of a finished program, and check that it can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchProgramManager, schema
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.backends import backend_for, backend_of_class, backend_of_kernel
from ettap.backends.base import PORTABLE, CompileSpecs
from ettap.errors import EttapError, MissingTapError
from ettap.etrecord.instructions import EmittedInstruction, InstructionDescriber
from ettap.etrecord.late_passes import late_reads
from ettap.etrecord.manifest import Instruction, Manifest, Record, skipped_taps
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import fingerprint
from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import (
    first_input,
    is_call,
    is_delegate_call,
    module_of,
    op_name,
)
from ettap.passes.restore_quantization import restore_quantization
from ettap.passes.snapshot import (
    Snapshot,
    computing_nodes,
    find_snapshot,
    lowered_module,
    take_snapshot,
)


def snapshot_of(program: ExecutorchProgramManager, method: str) -> Snapshot | None:
    """A method without operators has none to carry a snapshot, and is its own."""
    if method not in program.methods:
        return None
    emitted = program.exported_program(method)
    is_empty = next(computing_nodes(emitted.graph), None) is None
    return take_snapshot(emitted) if is_empty else find_snapshot(emitted.graph)


@_upstream.exclusive()
def describe(program: ExecutorchProgramManager, method: str) -> Record:
    """The record's reference is the caller's to change."""
    if not isinstance(program, ExecutorchProgramManager):
        raise EttapError(
            f"Expected the result of `to_executorch()`, not {type(program).__name__}. "
            "Call `to_executorch()` on the lowered program first."
        )
    plan = plan_of(program.executorch_program, method)
    if (snapshot := snapshot_of(program, method)) is None:
        raise EttapError(
            f"The method {method!r} has no operator that was lowered through ettap. Wrap its "
            "partitioner: `partitioner=[ettap.TappingPartitioner(...)]`."
        )
    graph = program.exported_program(method).graph
    describer = InstructionDescriber(program, method, snapshot)
    calls = filter(is_delegate_call, describer.graph.nodes)
    specs = {call.meta["debug_handle"]: lowered_module(call).compile_specs for call in calls}
    instructions = tuple(
        _with_its_backend(item, specs, snapshot) for item in describer.instructions()
    )
    if not snapshot.by_wrapper:
        _refuse_spoiled(list(describer.spoiled(instructions)))
    reference = snapshot.program()
    untapped = skipped_taps(reference, instructions, specs)
    skipped = tuple(name for name in untapped if name not in snapshot.twins)
    held = _held(graph)
    late = tuple(late_reads(graph, instructions, describer.twin, plan, reference))
    packed = _packed(reference, instructions)
    instructions = tuple(_with_quantization(item, reference) for item in instructions)
    manifest = Manifest(
        method=method,
        program_sha256=fingerprint(program),
        instructions=instructions,
        uninitialized=_uninitialized(program.exported_program(method), snapshot)
        + tuple(name for name in held if backend_for(held[name]).lost_state_hint),
        handles={node.name: node.meta["debug_handle"] for node in computing_nodes(reference.graph)},
        state=_state(program.exported_program(method), snapshot, plan),
        late_reads=late,
        skipped=skipped,
        twins=dict(snapshot.twins),
        held=held,
        packed=packed,
    )
    _check_arrival(snapshot, manifest)
    return Record(manifest, reference)


def _with_its_backend(
    item: EmittedInstruction, specs: Mapping[int, CompileSpecs], snapshot: Snapshot
) -> Instruction:
    """A delegate's id may be shared by two backends. Then its partitioner's class tells."""
    if item.kind == "kernel":
        library = backend_of_kernel(item.name)
        return Instruction(**vars(item), arithmetic=library.arithmetic([]) if library else PORTABLE)
    used = filter(None, map(backend_of_class, snapshot.partitioners))
    backend = next((b for b in used if b.registered_as == item.name), backend_for(item.name))
    named = replace(item, name=backend.backend_id)
    return Instruction(**vars(named), arithmetic=backend.arithmetic(specs[item.id]))


def _with_quantization(instruction: Instruction, reference: ExportedProgram) -> Instruction:
    """Gives the reference back the quantization that the instruction's backend folded away."""
    backend = backend_for(instruction.name) if instruction.kind == "delegate" else None
    if backend is None or backend.folded_grid is None:
        return instruction
    inside = set(instruction.nodes)
    nodes = restore_quantization(reference, inside, backend.folded_grid, backend.reader_grid)
    return replace(instruction, nodes=tuple(nodes))


def _packed(reference: ExportedProgram, instructions: Sequence[Instruction]) -> dict[str, str]:
    """export_llm has QNN keep a cache as integers, and leaves its tensors float.

    That is sound while only such delegates read them. Any other reader gets garbage.
    """
    nodes, signature = {n.name: n for n in reference.graph.nodes}, reference.graph_signature
    holders = {buffer: nodes[name] for name, buffer in signature.inputs_to_buffers.items()}
    owners = {name: item.name for item in instructions for name in item.nodes}
    found = {}
    for item in (item for item in instructions if item.kind == "delegate"):
        dtype_of = backend_for(item.name).integer_dtype
        for output in item.outputs:
            node = nodes.get(output.node or "")
            if not (node and (dtype := dtype_of(node)) and "float" in str(output.dtype)):
                continue
            buffer = holders.get(signature.buffers_to_mutate.get(node.name, ""))
            readers = (n for n in (*node.users, *(buffer.users if buffer else ())) if is_call(n))
            is_returned = node.name in signature.user_outputs or (buffer and not dtype_of(buffer))
            if not is_returned and all(owners.get(n.name) == item.name for n in readers):
                found[node.name] = str(dtype).removeprefix("torch.")
    return found


def _mutable_buffers(emitted: ExportedProgram, snapshot: Snapshot) -> dict[str, Node]:
    mutable = set(snapshot.signature.buffers_to_mutate.values())
    buffers = emitted.graph_signature.inputs_to_buffers
    placeholders = emitted.graph.find_nodes(op="placeholder")
    return {buffers[n.name]: n for n in placeholders if buffers.get(n.name) in mutable}


def _held(emitted: Any) -> dict[str, str]:
    return {
        name: module.backend_id
        for module in map(lowered_module, filter(is_delegate_call, emitted.nodes))
        for name in module.original_module.graph_signature.buffers_to_mutate.values()
    }


def _uninitialized(emitted: ExportedProgram, snapshot: Snapshot) -> tuple[str, ...]:
    buffers = _mutable_buffers(emitted, snapshot)
    return tuple(name for name, node in buffers.items() if not node.meta.get("et_init_buffer"))


def _state(
    emitted: ExportedProgram, snapshot: Snapshot, plan: schema.ExecutionPlan
) -> dict[str, int]:
    """A plan has no names, but a buffer is the first value that lives at its planned address."""
    first_at: dict[tuple[int, int], int] = {}
    for index, value in enumerate(plan.values):
        if place := getattr(value.val, "allocation_info", None):
            first_at.setdefault((place.memory_id, place.memory_offset), index)
    found = {}
    for name, node in _mutable_buffers(emitted, snapshot).items():
        spec = node.meta["spec"]
        first = first_at.get((spec.mem_id, spec.mem_offset))
        if first is not None and plan.values[first].val.sizes == list(spec.shape):
            found[name] = first
    return found


def _refuse_spoiled(findings: list[str]) -> None:
    if findings:
        raise EttapError(
            f"A pass after ResolveDebugHandle spoiled its handles ({'; '.join(findings[:4])}), so "
            "rows would be paired with the wrong tensors. Make ResolveDebugHandle the last pass, "
            "or use TappingPartitioner, which applies it at the right time."
        )


def _check_arrival(snapshot: Snapshot, manifest: Manifest) -> None:
    observed = {name for _, _, name in manifest.observed()} | manifest.twins.keys()
    delegated = {
        name: instruction.name
        for instruction in manifest.instructions
        if instruction.kind == "delegate"
        for name in instruction.nodes
    }

    def arrived(node: Node) -> bool:
        if node.name in observed or node.op == "placeholder":
            return True
        # A portable view runs no kernel: it is the very memory of its base.
        is_view = op_name(node) == "view_copy" or is_no_op(node)
        return is_view and node.name not in delegated and arrived(first_input(node))

    missing = [n for n in snapshot.graph.nodes if n.name in snapshot.asked and not arrived(n)]
    if not missing:
        return
    first = missing[0]
    if first.name in snapshot.settled:
        advice = (
            "Lowering did not make it an output of its delegate. Keep TappingPartitioner the "
            "outermost wrapper, and use a version of executorch that ettap supports."
        )
    elif first.name in delegated:
        advice = (
            f"It went to {delegated[first.name]} through a partitioner that does not tap it. "
            "Wrap that partitioner too, or narrow the selector."
        )
    else:
        advice = (
            "No kernel puts it out: a pass after partitioning replaced it. Narrow the selector."
        )
    raise MissingTapError(
        f"{len(missing)} tap(s) did not arrive; the first is {first.name} in module "
        f"{module_of(first)!r}. {advice}"
    )
