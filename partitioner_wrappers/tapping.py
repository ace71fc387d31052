"""The partitioner that adds taps to any other."""

import warnings
from collections.abc import Callable
from typing import Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.graph_module import get_control_flow_submodules
from torch.export import ExportedProgram
from torch.fx import Node

from ettap import _upstream
from ettap.backends import backend_for
from ettap.errors import EttapError, EttapWarning
from ettap.passes.fusion import FusionRules, Groups
from ettap.passes.insert_taps import add_alias, add_sinks
from ettap.passes.nodes import is_call, is_control_flow, is_getitem, is_tensor, producer
from ettap.passes.place_taps import default_placement, selected_placement, values_of
from ettap.passes.resolve_debug_handle import resolve_handles
from ettap.passes.selectors import Predicate, Selection, Selector, as_selector
from ettap.passes.snapshot import Snapshot, mark_of, take_snapshot

__all__ = ["TappingPartitioner"]


class TappingPartitioner(Partitioner):  # type: ignore[misc]
    """Partition as `inner` does, and make chosen nodes extra outputs of their delegates.

    The partitions, and the program's inputs and outputs, stay as `inner` alone makes them. The
    wrapper keeps nothing of a model, so it can be used again. Among wrappers it must be outermost.

    Args:
        inner: Any backend's partitioner.
        taps: A selector from `ettap.taps`, or a predicate on an edge node. None taps every place
            where that leaves the backend's fusions alone.
    """

    def __init__(self, inner: Partitioner, taps: Selector | Predicate | None = None) -> None:
        if not isinstance(inner, Partitioner):
            raise EttapError(
                f"TappingPartitioner wraps one Partitioner instance, not {inner!r}. Write "
                "TappingPartitioner(XnnpackPartitioner()), and wrap each one of a list by itself."
            )
        if isinstance(inner, TappingPartitioner):
            raise EttapError("This partitioner is tapped already. Join the selectors with `|`.")
        super().__init__(getattr(inner, "spec", {}))
        self.inner = inner
        self.taps = None if taps is None else as_selector(taps)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self.inner.ops_to_not_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self.inner.transform_for_pre_decomposition(exported_program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        resolve_handles(exported_program.graph_module)
        snapshot = take_snapshot(exported_program)
        snapshot.by_wrapper = True
        selection = self._select(snapshot)

        result = self.inner(exported_program)
        program, specs = result.tagged_exported_program, result.partition_tags
        twins = {node.name: node for node in snapshot.graph.nodes}
        live = {twins[mark.name]: node for node in program.graph.nodes if (mark := mark_of(node))}
        tags = {
            twin: node.meta["delegation_tag"]
            for twin, node in live.items()
            if node.meta.get("delegation_tag") in specs
        }
        taps, outside = self._place(snapshot, selection, tags, specs)
        if _delegates_in_branches(program, specs):
            _tell("Delegates inside control flow are not tapped: only their result is observed.")
        snapshot.settled.update(twin.name for twin in tags)
        snapshot.asked.difference_update(twin.name for twin in tags)
        snapshot.asked.update(twin.name for twin in (*taps, *outside))

        def edit_graph() -> None:
            add_sinks(program.graph_module, [live[twin] for twin in taps])
            # The runtime logs a split's pieces as one list, for which the Inspector has no rows.
            # It logs nothing of control flow, whose faults would fall on the next layer.
            hidden = [*filter(_is_piece, outside), *filter(_leaves_control_flow, live)]
            for twin in hidden:
                if twin in live and twin not in tags and not _has_copy(live[twin]):
                    add_alias(program, live[twin], f"{twin.name}_tap")

        return _TappedResult(program, specs, snapshot, edit_graph)

    def rules_for(self, backend_id: str) -> FusionRules:
        """What the backend fuses. A subclass may know better than its file in `ettap.backends`."""
        return backend_for(backend_id).fusion

    def _select(self, snapshot: Snapshot) -> Selection | None:
        if self.taps is None:
            return None
        operators = list(filter(is_call, snapshot.graph.nodes))
        selection = self.taps.select(operators)
        # An earlier wrapper may have asked for nodes that only this one can deliver.
        inherited = {node for node in operators if node.name in snapshot.asked}
        return Selection(selection.nodes | inherited, selection.forced)

    def _place(
        self,
        snapshot: Snapshot,
        selection: Selection | None,
        tags: dict[Node, str],
        specs: dict[str, DelegationSpec],
    ) -> tuple[list[Node], list[Node]]:
        """The taps inside this partitioner's partitions, and the selected values outside them."""
        constants = snapshot.constant_nodes()
        taps: list[Node] = []
        for backend_id in dict.fromkeys(specs[tag].backend_id for tag in tags.values()):
            groups = Groups(self.rules_for(backend_id), tags, constants)
            nodes = [node for node, tag in tags.items() if specs[tag].backend_id == backend_id]
            if selection is None:
                placement = default_placement(nodes, groups)
            else:
                placement = selected_placement(nodes, groups, selection)
            taps += placement.taps
            for notice in placement.notices:
                _tell(notice)
        if selection is None:
            return taps, []
        others = [n for n in snapshot.graph.nodes if n in selection.nodes and n not in tags]
        if not taps and constants.issuperset(others):
            raise EttapError(
                f"The selector {self.taps} matches only nodes that cannot be tapped: weights, "
                "or copies of a delegate's input. Select the layer that uses them."
            )
        outside = (
            value
            for node in others
            if node not in constants and node.name not in snapshot.settled
            for value in values_of(node)
        )
        return taps, list(dict.fromkeys(outside))


class _TappedResult(PartitionResult):  # type: ignore[misc]
    """A result that edits its graph when `partition_tags` is first read.

    `to_backend` asserts that a partitioner leaves the graph alone, and reads the tags only after
    that check. Upstream does not promise this order, so the manifest checks that each tap arrived.
    """

    def __init__(
        self,
        program: ExportedProgram,
        specs: dict[str, DelegationSpec],
        snapshot: Snapshot,
        edit_graph: Callable[[], None],
    ) -> None:
        self.tagged_exported_program = program
        self._specs = specs
        self._snapshot = snapshot
        self._pending = [edit_graph]

    @property
    def partition_tags(self) -> dict[str, DelegationSpec]:
        while self._pending:
            self._pending.pop()()
        # The real weights are put in between the first read and the second.
        self._snapshot.adopt_weights(self.tagged_exported_program.state_dict)
        return self._specs


def _is_piece(node: Node) -> bool:
    return is_getitem(node) and _upstream.returns_list(producer(node).target)


def _leaves_control_flow(node: Node) -> bool:
    return is_getitem(node) and is_tensor(node) and is_control_flow(producer(node))


def _has_copy(piece: Node) -> bool:
    return [user.target for user in piece.users] == [_upstream.ALIAS_COPY]


def _delegates_in_branches(program: ExportedProgram, specs: dict[str, DelegationSpec]) -> bool:
    return any(
        node.meta.get("delegation_tag") in specs
        for _, branch, _ in get_control_flow_submodules(program.graph_module)
        for node in branch.graph.nodes
    )


def _tell(notice: str) -> None:
    warnings.warn(notice, EttapWarning, stacklevel=2)
