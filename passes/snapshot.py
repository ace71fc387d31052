"""The graph as it was just before partitioning, carried to the end of lowering in `node.meta`.

Every computing node gets a `Mark` that points to the snapshot and names its twin there. That is
how `save_etrecord` needs nothing but the finished program, and ettap no global state.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from executorch.exir.backend.partitioner import DelegationSpec
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Graph, Node

from ettap import _upstream
from ettap.passes.graph.nodes import (
    constant_nodes,
    first_input,
    is_call,
    is_delegate_call,
    is_getitem,
    is_tensor,
)

BRANCH_TAG = "ettap_branch_tag"
"""A key in `meta["custom"]`, which outlives an export."""
_KEY = "ettap"
_serials = itertools.count()


class _Shared:
    """An object that is never copied, although lowering deep-copies `node.meta` many times."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@dataclass(eq=False, repr=False)
class Snapshot(_Shared):
    """An edge graph without delegates. It shares its weights with the program being lowered."""

    graph: Graph
    attributes: dict[str, Any]
    signature: ExportGraphSignature
    state_dict: dict[str, Any]
    constants: dict[str, Any]
    settings: dict[str, Any]
    """What else an `ExportedProgram` is made of."""
    asked: set[str] = field(default_factory=set)
    """The nodes whose values must arrive."""
    settled: set[str] = field(default_factory=set)
    """The nodes inside the partitions of a wrapped partitioner, tapped or not."""
    spared: set[str] = field(default_factory=set)
    """The nodes that would be observed, but for the memory budget."""
    twins: dict[str, str] = field(default_factory=dict)
    """The taps that were left out, and for each the output that its backend makes one with it."""
    branch_specs: dict[str, DelegationSpec] = field(default_factory=dict)
    """The delegates inside control flow, by the tag that their nodes carry under `BRANCH_TAG`."""
    partitioners: set[str] = field(default_factory=set)
    """The names of the classes that wrappers have had partition it."""
    by_wrapper: bool = False
    """False if a pass took it, and so other passes may have run afterwards."""
    serial: int = field(default_factory=lambda: next(_serials))

    def adopt_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Swap the fake weights that a partitioner is shown for the real ones."""
        for name, tensor in state_dict.items():
            if _upstream.is_fake(self.state_dict.get(name)):
                self.state_dict[name] = tensor

    def constant_nodes(self) -> set[Node]:
        return constant_nodes(self.graph, self.signature)

    def program(self) -> ExportedProgram:
        """The snapshot as a program of its own, which the caller may change."""
        graph = Graph()
        outputs = graph.graph_copy(self.graph, {})
        graph.output(outputs).meta = dict(self.graph.output_node().meta)
        root = torch.nn.Module()
        for name, value in self.attributes.items():
            setattr(root, name, copy.deepcopy(value))
        return ExportedProgram(
            root=root,
            graph=graph,
            graph_signature=copy.deepcopy(self.signature),
            state_dict=dict(self.state_dict),
            constants=dict(self.constants),
            **self.settings,
        )


@dataclass(frozen=True, eq=False)
class Mark(_Shared):
    """A node's link to the snapshot, and its name and debug handle there."""

    snapshot: Snapshot
    name: str
    handle: int


def mark_of(node: Node) -> Mark | None:
    """Lowering copies `meta` onto placeholders and delegates' getitems; those marks are stale."""
    mark: Mark | None = node.meta.get(_KEY) if is_computing(node) else None
    return mark


def is_computing(node: Node) -> bool:
    """Whether `node` is an operator of the model, and not the plumbing around a delegate."""
    return (
        is_call(node)
        and not is_delegate_call(node)
        and not (is_getitem(node) and is_delegate_call(first_input(node)))
    )


def lowered_module(call: Node) -> Any:
    """The `LoweredBackendModule` that a delegate call runs."""
    return getattr(call.graph.owning_module, str(first_input(call).target))


def computing_nodes(graph: Graph) -> Iterator[Node]:
    """The model's operators in `graph`, those inside its delegates too."""
    for node in graph.nodes:
        if is_delegate_call(node):
            yield from computing_nodes(lowered_module(node).original_module.graph)
        elif is_computing(node):
            yield node


def find_snapshot(graph: Graph) -> Snapshot | None:
    snapshots = {mark.snapshot for node in computing_nodes(graph) if (mark := mark_of(node))}
    return max(snapshots, key=lambda snapshot: snapshot.serial, default=None)


def take_snapshot(program: ExportedProgram) -> Snapshot:
    """Copy the graph of `program`, whose handles are resolved, and mark its nodes.

    Delegates that earlier partitioners made are opened up again, and their taps stay asked for.
    """
    copier = _Copier(program)
    snapshot = copier.snapshot(program)
    for node, twin in copier.twins:
        if earlier := mark_of(node):
            snapshot.partitioners |= earlier.snapshot.partitioners
            if earlier.name in earlier.snapshot.asked:
                snapshot.asked.add(twin.name)
            if earlier.name in earlier.snapshot.settled:
                snapshot.settled.add(twin.name)
            if earlier.name in earlier.snapshot.spared:
                snapshot.spared.add(twin.name)
        node.meta[_KEY] = Mark(snapshot, twin.name, node.meta["debug_handle"])
    return snapshot


def open_delegates(
    program: ExportedProgram,
) -> tuple[ExportedProgram, list[tuple[DelegationSpec, set[int]]]]:
    """A copy of `program` without delegates; and for each, its spec and its nodes' positions."""
    copier = _Copier(program)
    position = {node: index for index, node in enumerate(copier.graph.nodes)}
    delegates = [
        (DelegationSpec(module.backend_id, module.compile_specs), {position[n] for n in nodes})
        for module, nodes in copier.opened
    ]
    return copier.snapshot(program).program(), delegates


class _Copier:
    """Copies a program's graph, with the original graph of each delegate in place of its call."""

    def __init__(self, program: ExportedProgram) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.state_dict: dict[str, Any] = {}
        self.constants: dict[str, Any] = {}
        self.input_specs: list[InputSpec] = []
        self.output_specs: list[OutputSpec] = []
        self.twins: list[tuple[Node, Node]] = []
        self.opened: list[tuple[Any, list[Node]]] = []
        self._lifted: dict[str | None, Node] = {}
        self._outputs: list[Any] = []

        calls = filter(is_delegate_call, program.graph.nodes)
        for owner in [*(lowered_module(call).original_module for call in calls), program]:
            self._copy_placeholders(owner, user_inputs=owner is program)
        user_inputs = [
            twin
            for twin, spec in zip(self.graph.nodes, self.input_specs, strict=True)
            if spec.kind == InputKind.USER_INPUT
        ]
        for value, spec in self._copy_body(program, user_inputs):
            self._add_output(value, spec)
        self.graph.output(tuple(self._outputs)).meta = dict(program.graph.output_node().meta)

    def snapshot(self, program: ExportedProgram) -> Snapshot:
        return Snapshot(
            graph=self.graph,
            attributes=self.attributes,
            signature=ExportGraphSignature(self.input_specs, self.output_specs),
            state_dict=self.state_dict,
            constants=self.constants,
            settings={
                "range_constraints": dict(program.range_constraints),
                "module_call_graph": copy.deepcopy(program.module_call_graph),
                "verifiers": program.verifiers,
            },
        )

    def _copy(self, node: Node, values: Mapping[Node, Any]) -> Node:
        twin = self.graph.node_copy(node, values.__getitem__)
        twin.meta.pop(_KEY, None)
        twin.meta.pop("delegation_tag", None)
        return twin

    def _copy_placeholders(self, owner: ExportedProgram, *, user_inputs: bool) -> None:
        self.state_dict.update(owner.state_dict)
        self.constants.update(owner.constants)
        placeholders = owner.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, owner.graph_signature.input_specs, strict=True):
            is_user_input = spec.kind == InputKind.USER_INPUT
            if user_inputs if is_user_input else spec.target not in self._lifted:
                twin = self._copy(node, {})
                twin.target = twin.name
                self.input_specs.append(replace(spec, arg=replace(spec.arg, name=twin.name)))
                if not is_user_input:
                    self._lifted[spec.target] = twin

    def _copy_body(self, owner: ExportedProgram, args: list[Any]) -> list[tuple[Any, OutputSpec]]:
        values: dict[Node, Any] = {}
        given, specs = iter(args), iter(owner.graph_signature.input_specs)
        for node in owner.graph.nodes:
            if node.op == "placeholder":
                spec = next(specs)
                is_user_input = spec.kind == InputKind.USER_INPUT
                values[node] = next(given) if is_user_input else self._lifted[spec.target]
            elif node.op == "get_attr":
                if not any(map(is_delegate_call, node.users)):
                    attribute = getattr(owner.graph_module, node.target)
                    self.attributes[node.target] = copy.deepcopy(attribute)
                    values[node] = self._copy(node, values)
            elif is_delegate_call(node):
                values[node] = self._open(node, [values.get(arg, arg) for arg in node.args[1:]])
            elif is_computing(node):
                values[node] = self._copy(node, values)
                self.twins.append((node, values[node]))
            elif is_getitem(node):
                values[node] = values[node.args[0]][node.args[1]]
        outputs = torch.fx.map_arg(owner.graph.output_node().args[0], values.__getitem__)
        return list(zip(outputs, owner.graph_signature.output_specs, strict=True))

    def _open(self, call: Node, args: list[Any]) -> list[Any]:
        module, first, results = lowered_module(call), len(self.twins), []
        outputs = self._copy_body(module.original_module, args)
        specs = module.original_module.graph_signature.input_specs
        weights = [self._lifted[s.target] for s in specs if s.kind != InputKind.USER_INPUT]
        self.opened.append((module, weights + [twin for _, twin in self.twins[first:]]))
        for value, spec in outputs:
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(value)
            else:  # The delegate had taken a buffer over, and its update with it.
                self._add_output(value, spec)
        return results

    def _add_output(self, value: Any, spec: OutputSpec) -> None:
        named = isinstance(value, Node) and (is_tensor(value) or bool(spec.arg.name))
        self._outputs.append(value)
        self.output_specs.append(
            replace(spec, arg=replace(spec.arg, name=value.name if named else spec.arg.name))
        )
