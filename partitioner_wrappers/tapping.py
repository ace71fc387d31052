"""The partitioner that adds taps to any other."""

import warnings

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.graph_module import get_control_flow_submodules
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ettap import _limits, _upstream
from ettap._upstream.sinks import add_lasting_sinks, add_sinks
from ettap.errors import EttapError, EttapWarning
from ettap.partitioner_wrappers.wrapper import Specs, Wrapper, amended, is_amended, unwrapped
from ettap.passes.graph.fusion import Groups
from ettap.passes.graph.nodes import (
    is_call,
    is_control_flow,
    is_getitem,
    is_tensor,
    op_name,
    producer,
    writes_in_place,
)
from ettap.passes.insert_taps import add_alias, showing
from ettap.passes.place_taps import default_placement, repeated_taps, selected_placement, values_of
from ettap.passes.resolve_debug_handle import resolve_handles
from ettap.passes.selectors import Predicate, Selection, Selector, as_selector
from ettap.passes.snapshot import BRANCH_TAG, Snapshot, mark_of, take_snapshot
from ettap.passes.thinning import DEFAULT_BUDGET, bytes_of, checked_budget, thinned

__all__ = ["TappingPartitioner"]

IN_BRANCHES = "Delegates inside control flow are not tapped: only their result is observed."


class TappingPartitioner(Wrapper):
    """Partition as `inner` does, and make chosen nodes extra outputs of their delegates.

    The partitions, and the program's inputs and outputs, stay as `inner` alone makes them. The
    wrapper keeps nothing of a model, so it can be used again. Among wrappers it must be outermost.

    Args:
        inner: Any backend's partitioner.
        taps: A selector from `ettap.taps`, or a predicate on an edge node. None taps every place
            where that leaves the backend's fusions alone.
        tap_budget: The most bytes that the values of one call may take. Past it the default taps
            are thinned evenly, with a warning. Selected taps never are.
    """

    def __init__(
        self,
        inner: Partitioner,
        taps: Selector | Predicate | None = None,
        *,
        tap_budget: int = DEFAULT_BUDGET,
    ) -> None:
        super().__init__(inner)
        if isinstance(inner, TappingPartitioner):
            raise EttapError("This partitioner is tapped already. Join the selectors with `|`.")
        self.taps = None if taps is None else as_selector(taps)
        self.tap_budget = checked_budget(tap_budget)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        _limits.NODES.check(len(exported_program.graph.nodes), "The edge graph")
        snapshot, selection = self._survey(exported_program)
        result = self.inner(exported_program)

        def edit(program: ExportedProgram, specs: Specs) -> Specs:
            nonlocal snapshot, selection
            if is_amended(result):  # An inner wrapper has just changed the graph.
                snapshot, selection = self._survey(program)
            self._tap(program, snapshot, selection, specs)
            return specs

        return amended(result, edit, lambda program: snapshot.adopt_weights(program.state_dict))

    def twins_in(
        self, taps: list[Node], snapshot: Snapshot, tags: dict[Node, str]
    ) -> dict[str, str]:
        """For `Snapshot.twins`. `tags` has the partitions whose backend merges equal outputs."""
        return repeated_taps(taps, tags)

    def bears(self, tap: Node) -> bool:
        """Whether the backend takes this tap. Only such a subclass knows one that it does not."""
        return True

    def _survey(self, program: ExportedProgram) -> tuple[Snapshot, Selection | None]:
        resolve_handles(program.graph_module)
        snapshot = take_snapshot(program)
        snapshot.by_wrapper = True
        snapshot.partitioners.add(type(unwrapped(self)).__name__)
        if self.taps is None:
            return snapshot, None
        operators = list(filter(is_call, snapshot.graph.nodes))
        selection = self.taps.select(operators)
        # An earlier wrapper may have asked for nodes that only this one can deliver.
        inherited = {node for node in operators if node.name in snapshot.asked}
        return snapshot, Selection(selection.nodes | inherited, selection.forced)

    def _tap(
        self,
        program: ExportedProgram,
        snapshot: Snapshot,
        selection: Selection | None,
        specs: Specs,
    ) -> None:
        twins = {node.name: node for node in snapshot.graph.nodes}
        live = {twins[mark.name]: node for node in program.graph.nodes if (mark := mark_of(node))}
        tags = {
            twin: node.meta["delegation_tag"]
            for twin, node in live.items()
            if node.meta.get("delegation_tag") in specs
        }
        taps, outside = self._place(snapshot, selection, tags, specs)
        taps = list(filter(self.bears, taps))
        snapshot.settled.update(twin.name for twin in tags)
        snapshot.spared.difference_update(twin.name for twin in tags)
        if selection is None:
            taps = self._within_budget(snapshot, taps)
        _limits.TAPS.check(len(taps), "The program")
        snapshot.asked.difference_update(twin.name for twin in tags)
        snapshot.asked.update(twin.name for twin in (*taps, *outside))
        for name, branch, _ in get_control_flow_submodules(program.graph_module):
            _note_delegates(branch, snapshot.attributes[name], specs, snapshot)
        if snapshot.branch_specs:
            _tell(IN_BRANCHES)

        rules = {tag: self.rules_for(specs[tag].backend_id) for tag in set(tags.values())}
        merging = {node: tag for node, tag in tags.items() if rules[tag].merges_outputs}
        snapshot.twins |= self.twins_in(taps, snapshot, merging)
        own = (twin for twin in taps if twin.name not in snapshot.twins)
        shown = [showing(program, live[twin], rules[tags[twin]].copy) for twin in own]
        if any(each.needs_readers(program.graph) for each in rules.values()):
            add_lasting_sinks(shown)
        else:
            add_sinks(program.graph_module, shown)
        # The runtime logs a split's pieces as one list, for which the Inspector has no rows.
        for twin in (*filter(_is_piece, outside), *filter(_is_never_logged, live)):
            if twin in live and twin not in tags and not _has_copy(live[twin]):
                add_alias(program, live[twin], f"{twin.name}_tap")

    def _place(
        self, snapshot: Snapshot, selection: Selection | None, tags: dict[Node, str], specs: Specs
    ) -> tuple[list[Node], list[Node]]:
        """The taps inside this partitioner's partitions, and the selected values outside them."""
        constants = snapshot.constant_nodes()
        taps: list[Node] = []
        for backend_id in dict.fromkeys(specs[tag].backend_id for tag in tags.values()):
            rules = self.rules_for(backend_id)
            nodes = [node for node, tag in tags.items() if specs[tag].backend_id == backend_id]
            settings = {node: specs[tags[node]].compile_specs for node in nodes}
            barred = {
                node
                for own in {id(each): each for each in settings.values()}.values()
                for node in rules.barred(snapshot.graph, own)
                if settings.get(node) is own
            }
            groups = Groups(rules, tags, constants, barred)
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

    def _within_budget(self, snapshot: Snapshot, taps: list[Node]) -> list[Node]:
        """The results of portable kernels take memory too, when they are brought home."""
        own, returned = set(taps), set(snapshot.graph.output_node().all_input_nodes)
        values = [
            node
            for node in snapshot.graph.nodes
            if (node in own or (node.name not in snapshot.settled and _is_computed(node)))
            and node not in returned
        ]
        kept = set(thinned(values, self.tap_budget, snapshot.constant_nodes())) | returned
        spared = [node for node in values if node not in kept]
        if spared:
            snapshot.spared.update(node.name for node in spared)
            _tell(
                f"All observed values would take {bytes_of(values) / 2**20:,.1f} MiB, and "
                f"tap_budget is {self.tap_budget / 2**20:,.1f} MiB, so they were thinned evenly "
                f"to {len(values) - len(spared)} of {len(values)}."
            )
        return [node for node in taps if node in kept]


def _is_computed(node: Node) -> bool:
    """A portable view is the very memory of its base."""
    return is_call(node) and is_tensor(node) and op_name(node) != "view_copy"


def _is_piece(node: Node) -> bool:
    return is_getitem(node) and _upstream.returns_list(producer(node).target)


def _is_never_logged(node: Node) -> bool:
    """Without a copy of such a value, a fault in it would fall on the next layer."""
    source = producer(node)
    is_hidden = is_control_flow(source) or writes_in_place(source)
    return is_hidden and is_getitem(node) and is_tensor(node) and bool(node.users)


def _has_copy(piece: Node) -> bool:
    return [user.target for user in piece.users] == [_upstream.ALIAS_COPY]


def _note_delegates(
    branch: GraphModule, twin: GraphModule, specs: Specs, snapshot: Snapshot
) -> None:
    """Tell the snapshot's copy of a branch which of its nodes go to which delegate."""
    for node, copy in zip(branch.graph.nodes, twin.graph.nodes, strict=True):
        if (tag := node.meta.get("delegation_tag")) in specs:
            copy.meta["custom"] = {**copy.meta.get("custom", {}), BRANCH_TAG: tag}
            snapshot.branch_specs[tag] = specs[tag]
    for name, inner, _ in get_control_flow_submodules(branch):
        _note_delegates(inner, twin.get_submodule(name), specs, snapshot)  # type: ignore[arg-type]


def _tell(notice: str) -> None:
    warnings.warn(notice, EttapWarning, stacklevel=2)
