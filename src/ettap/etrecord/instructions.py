"""Which node of the snapshot each output of each instruction is. This knows no backend."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from executorch.exir import ExecutorchProgramManager, schema
from executorch.exir.tensor import get_scalar_type
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ettap import _upstream
from ettap.etrecord.plans import plan_of, results_of
from ettap.passes.graph.nodes import (
    has_several_outputs,
    is_delegate_call,
    is_getitem,
    is_tensor,
    op_name,
    producer,
)
from ettap.passes.snapshot import Snapshot, computing_nodes, is_computing, lowered_module, mark_of

# What `to_executorch` adds to a graph by itself, or makes out of a view.
_EMITTER_OPS = {"alloc", "free", "view", "copy_", "_to_dim_order_copy", "_h2d_copy", "_d2h_copy"}


@dataclass(frozen=True)
class Output:
    """One output of an instruction, and the node whose value it is."""

    node: str | None
    """None if the graph does not use this output, or it is no tensor."""
    dtype: str | None
    dim_order: tuple[int, ...]


@dataclass(frozen=True)
class EmittedInstruction:
    """An instruction, as far as the program itself tells."""

    id: int
    kind: Literal["delegate", "kernel"]
    name: str
    """The backend's id, or the kernel's operator."""
    nodes: tuple[str, ...]
    """The nodes that it computes."""
    inputs: tuple[int | None, ...]
    """For each argument of a delegate, which input of the method it is, if any."""
    outputs: tuple[Output, ...]
    is_list: bool = False
    """Whether the outputs are logged as one list of tensors."""


class InstructionDescriber:
    """Pairs one method of a finished program with the snapshot that was taken of it."""

    def __init__(self, program: ExecutorchProgramManager, method: str, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.graph = program.exported_program(method).graph
        self.plan = plan_of(program.executorch_program, method)
        self.handles = program.debug_handle_map[method]
        self.twins = {node.name: node for node in snapshot.graph.nodes}

    def twin(self, node: Any) -> Node | None:
        """The snapshot's node that `node` still is, if it has not become another operator."""
        mark = mark_of(node) if isinstance(node, Node) else None
        if mark is None or mark.snapshot is not self.snapshot:
            return None
        twin = self.twins[mark.name]
        is_copied = is_getitem(twin) or twin.name in self.snapshot.signature.buffers_to_mutate
        is_copy = is_copied and op_name(node) in ("alias_copy", "view_copy")
        return twin if is_copy or op_name(node).rstrip("_") == op_name(twin).rstrip("_") else None

    def instructions(self) -> Iterator[EmittedInstruction]:
        """The emitter has replaced each emitted node's handle with its instruction's id."""
        kernels = {
            node: twin
            for node in self.graph.nodes
            if not is_getitem(node)
            and (twin := self.twin(node))
            and self.handles.get(node.meta.get("debug_handle")) == twin.meta["debug_handle"]
        }
        claims = Counter(kernels.values())
        for node in self.graph.nodes:
            if is_delegate_call(node):
                yield self._delegate(node)
            elif node in kernels and claims[kernels[node]] == 1:
                twin = kernels[node]
                if is_tensor(twin) or has_several_outputs(twin):
                    yield self._kernel(node.meta["debug_handle"], twin, claims)

    def _delegate(self, call: Node) -> EmittedInstruction:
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
        return EmittedInstruction(
            id=index,
            kind="delegate",
            name=lowered.backend_id,
            nodes=tuple({twin.name: None for twin in map(self.twin, original.graph.nodes) if twin}),
            inputs=tuple(map(positions.get, args[: len(args) - len(results)])),
            outputs=self._outputs(index, results),
        )

    def _kernel(self, index: int, twin: Node, claims: Counter[Node]) -> EmittedInstruction:
        results: list[Node | None] = [twin]
        if has_several_outputs(twin):
            # A piece that has a copy of its own is observed there.
            items = {user.args[1]: user for user in twin.users if user not in claims}
            results = [items.get(position) for position in range(len(twin.meta["val"]))]
        return EmittedInstruction(
            id=index,
            kind="kernel",
            name=_upstream.qualified_name(producer(twin).target) or op_name(producer(twin)),
            nodes=tuple(dict.fromkeys(node.name for node in (twin, *results) if node)),
            inputs=(),
            outputs=self._outputs(index, results),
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

    def spoiled(self, instructions: Sequence[EmittedInstruction]) -> Iterator[str]:
        """How the program differs from the graph whose handles were resolved."""
        seen: set[Node] = set()
        for node in computing_nodes(self.graph):
            twin, on_top = self.twin(node), node.graph is self.graph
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
