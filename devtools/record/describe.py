"""Build the manifest of a finished program, and check that it can be trusted."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchProgramManager, schema
from executorch.exir.tensor import get_scalar_type
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ettap import _upstream
from ettap.backends import backend_for
from ettap.backends.base import PORTABLE
from ettap.devtools.record.late_passes import late_reads
from ettap.devtools.record.manifest import Instruction, Manifest, Output, Record, skipped_taps
from ettap.devtools.record.plans import plan_of, results_of
from ettap.devtools.record.pte import fingerprint
from ettap.errors import EttapError, MissingTapError
from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import (
    first_input,
    has_several_outputs,
    is_delegate_call,
    is_getitem,
    is_tensor,
    module_of,
    op_name,
    producer,
)
from ettap.passes.restore_quantization import restore_quantization
from ettap.passes.snapshot import (
    Snapshot,
    computing_nodes,
    find_snapshot,
    is_computing,
    lowered_module,
    mark_of,
    take_snapshot,
)

# What `to_executorch` adds to a graph by itself, or makes out of a view.
_EMITTER_OPS = {"alloc", "free", "view", "copy_", "_to_dim_order_copy", "_h2d_copy", "_d2h_copy"}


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
    describer = _Describer(snapshot, plan, program.debug_handle_map[method])
    instructions = tuple(describer.instructions(graph))
    if not snapshot.by_wrapper:
        _refuse_spoiled(list(describer.spoiled(graph, instructions)))
    reference = snapshot.program()
    skipped = tuple(n for n in skipped_taps(reference, instructions) if n not in snapshot.twins)
    held = _held(graph)
    late = tuple(late_reads(graph, instructions, describer.twin, plan, reference))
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
    )
    _check_arrival(snapshot, manifest)
    return Record(manifest, reference)


def _with_quantization(instruction: Instruction, reference: ExportedProgram) -> Instruction:
    """Gives the reference back the quantization that the instruction's backend folded away."""
    backend = backend_for(instruction.name) if instruction.kind == "delegate" else None
    if backend is None or backend.folded_grid is None:
        return instruction
    inside = set(instruction.nodes)
    nodes = restore_quantization(reference, inside, backend.folded_grid, backend.reader_grid)
    return replace(instruction, nodes=tuple(nodes))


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


class _Describer:
    def __init__(
        self, snapshot: Snapshot, plan: schema.ExecutionPlan, handles: dict[int, Any]
    ) -> None:
        self.snapshot = snapshot
        self.plan = plan
        self.handles = handles
        self.twins = {node.name: node for node in snapshot.graph.nodes}

    def twin(self, node: Any) -> Node | None:
        """The snapshot's node that `node` still is, if it has not become another operator."""
        mark = mark_of(node) if isinstance(node, Node) else None
        if mark is None or mark.snapshot is not self.snapshot:
            return None
        twin = self.twins[mark.name]
        is_copied = is_getitem(twin) or twin.name in self.snapshot.signature.buffers_to_mutate
        is_copy = is_copied and op_name(node) == "alias_copy"
        return twin if is_copy or op_name(node).rstrip("_") == op_name(twin).rstrip("_") else None

    def instructions(self, graph: Any) -> Iterator[Instruction]:
        """The emitter has replaced each emitted node's handle with its instruction's id."""
        kernels = {
            node: twin
            for node in graph.nodes
            if not is_getitem(node)
            and (twin := self.twin(node))
            and self.handles.get(node.meta.get("debug_handle")) == twin.meta["debug_handle"]
        }
        claims = Counter(kernels.values())
        for node in graph.nodes:
            if is_delegate_call(node):
                yield self._delegate(node)
            elif node in kernels and claims[kernels[node]] == 1:
                twin = kernels[node]
                if is_tensor(twin) or has_several_outputs(twin):
                    yield self._kernel(node.meta["debug_handle"], twin, claims)

    def _delegate(self, call: Node) -> Instruction:
        lowered, index = lowered_module(call), call.meta["debug_handle"]
        original = lowered.original_module
        results = [
            self.twin(node)
            for node, spec in zip(
                original.graph.output_node().args[0],
                original.graph_signature.output_specs,
                strict=True,
            )
            if spec.kind == OutputKind.USER_OUTPUT
        ]
        args = self.plan.chains[0].instructions[index].instr_args.args
        positions = {value: position for position, value in enumerate(self.plan.inputs)}
        return Instruction(
            id=index,
            kind="delegate",
            name=lowered.backend_id,
            nodes=tuple({twin.name: None for twin in map(self.twin, original.graph.nodes) if twin}),
            inputs=tuple(map(positions.get, args[: len(args) - len(results)])),
            outputs=self._outputs(index, results),
            arithmetic=backend_for(lowered.backend_id).arithmetic(lowered.compile_specs),
        )

    def _kernel(self, index: int, twin: Node, claims: Counter[Node]) -> Instruction:
        results: list[Node | None] = [twin]
        if has_several_outputs(twin):
            # A piece that has a copy of its own is observed there.
            items = {user.args[1]: user for user in twin.users if user not in claims}
            results = [items.get(position) for position in range(len(twin.meta["val"]))]
        return Instruction(
            id=index,
            kind="kernel",
            name=_upstream.qualified_name(producer(twin).target) or op_name(producer(twin)),
            nodes=tuple(dict.fromkeys(node.name for node in (twin, *results) if node)),
            inputs=(),
            outputs=self._outputs(index, results),
            arithmetic=PORTABLE,
            is_list=_upstream.returns_list(twin.target),
        )

    def _outputs(self, index: int, twins: list[Node | None]) -> tuple[Output, ...]:
        values = [self.plan.values[i].val for i in results_of(self.plan, index, len(twins))]
        return tuple(
            Output(
                twin.name if twin else None,
                str(get_scalar_type(value.scalar_type)),
                (*value.dim_order,),
            )
            if isinstance(value, schema.Tensor)
            else Output(None, None, ())
            for twin, value in zip(twins, values, strict=True)
        )

    def spoiled(self, graph: Any, instructions: tuple[Instruction, ...]) -> Iterator[str]:
        """How the program differs from the graph whose handles were resolved."""
        seen: set[Node] = set()
        for node in computing_nodes(graph):
            twin, on_top = self.twin(node), node.graph is graph
            if on_top and (is_getitem(node) or (twin is None and op_name(node) in _EMITTER_OPS)):
                continue
            if twin is None or twin in seen:
                yield f"{node.name} has no handle of its own"
            elif not on_top and node.meta.get("debug_handle") != twin.meta["debug_handle"]:
                yield f"{node.name} was renumbered"
            if twin is not None:
                seen.add(twin)
        computed = {name for instruction in instructions for name in instruction.nodes}
        constants = self.snapshot.constant_nodes()
        for twin in filter(is_computing, self.snapshot.graph.nodes):
            if _needs_an_instruction(twin) and twin not in constants and twin.name not in computed:
                yield f"{twin.name} is gone or was renumbered"


def _needs_an_instruction(node: Node) -> bool:
    """Getitems, views, control flow and arithmetic on sizes are emitted in other ways."""
    is_operator = _upstream.qualified_name(node.target) and op_name(node) != "view_copy"
    return bool(is_operator and node.users and (is_tensor(node) or has_several_outputs(node)))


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
