"""Partitioners that delegate less than the one that they wrap."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence, Set
from typing import Any

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from ettap.errors import EttapError, EttapWarning
from ettap.partitioner_wrappers.registry import registered_rules
from ettap.partitioner_wrappers.tapping import TappingPartitioner
from ettap.partitioner_wrappers.wrapper import Specs, Wrapper, amended
from ettap.passes.decompose import decompose, is_torchaos
from ettap.passes.flag_nodes import DEFAULT_FLAG, is_flagged
from ettap.passes.graph.fusion import FusionRules
from ettap.passes.graph.nodes import (
    all_graphs,
    all_operators,
    branches_of,
    constant_nodes,
    is_call,
    is_control_flow,
)
from ettap.passes.graph.units import Unit, constant_units, units_of, units_with
from ettap.passes.selectors import Predicate, Selector, as_selector
from ettap.passes.untag import untag

__all__ = ["ExcludingPartitioner", "FlagBasedPartitioner"]

_KEPT_OFF = "ettap_kept_off"


class Restricting(Wrapper):
    """A partitioner that lets `inner` partition, and then takes whole units out again."""

    def __init__(self, inner: Partitioner) -> None:
        super().__init__(inner)
        if isinstance(inner, TappingPartitioner):
            raise EttapError(
                "TappingPartitioner must be the outermost wrapper. Write "
                f"TappingPartitioner({type(self).__name__}(inner, ...))."
            )

    @abstractmethod
    def kept_off(self, operators: Sequence[Node], units: Sequence[Unit]) -> Sequence[Unit]:
        """Which of the units that `inner` would delegate must not be."""

    def constants_kept_off(
        self, operators: Sequence[Node], units: Sequence[Unit]
    ) -> Sequence[Unit]:
        """Which units on constants alone must not be delegated. The others follow their readers."""
        return []

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        """Lowering ends by checking that none of these is left, but some have no decomposition."""
        ops, is_supported = self.inner.ops_to_not_decompose(ep)
        if not any(_KEPT_OFF in node.meta for node in all_operators(ep.graph_module)):
            return ops, is_supported
        return (
            ops,
            lambda node: _KEPT_OFF not in node.meta and (not is_supported or is_supported(node)),
        )

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return amended(self.inner(exported_program), self._restrict)

    def _restrict(self, program: ExportedProgram, specs: Specs) -> Specs:
        constants = constant_nodes(program.graph, program.graph_signature)
        units = delegated_units(program, specs, self.rules_for)
        operators = all_operators(program.graph_module)
        tagged = constants & _tags(program.graph, specs).keys()
        off = set[Node]().union(
            *self.kept_off(operators, units),
            *self.constants_kept_off(operators, constant_units(operators, tagged)),
        )
        if not off:
            return specs
        kept: Specs = {}
        for graph in all_graphs(program.graph_module):
            origins = untag(graph, _tags(graph, specs), off, constants)
            kept |= {tag: specs[origin] for tag, origin in origins.items()}
        delegable = {node for unit in units for node in unit} | constants
        feeding = set(off)
        for node in filter(feeding.__contains__, reversed(operators)):
            feeding.update(constants.intersection(node.all_input_nodes))
        for node in operators:
            if node in delegable and node.meta.get("delegation_tag") not in kept:
                node.meta[_KEPT_OFF] = True
                # Another layer's weights may be waiting for a later partitioner, or for a fusion.
                if node in feeding or not is_torchaos(node):
                    decompose(program, node)
        return kept


class ExcludingPartitioner(Restricting):
    """Partition as `inner` does, but keep the selected nodes off the delegate.

    They run on portable kernels, or go to a later partitioner of the list. A quantized group is
    kept off as a whole. For an allow list, pass `~selector`, or use `FlagBasedPartitioner`.
    """

    def __init__(self, inner: Partitioner, selector: Selector | Predicate) -> None:
        super().__init__(inner)
        self.selector = as_selector(selector)

    def kept_off(self, operators: Sequence[Node], units: Sequence[Unit]) -> Sequence[Unit]:
        return units_with(units, _with_branches(self.selector.select(operators).nodes))

    constants_kept_off = kept_off


class FlagBasedPartitioner(Restricting):
    """Of the nodes that `inner` would delegate, delegate only the flagged ones.

    A node is flagged if `node.meta["custom"][flag]` is true: see `FlagNodes`. It takes its weights
    and its whole quantized group with it.
    """

    def __init__(self, inner: Partitioner, flag: str = DEFAULT_FLAG) -> None:
        super().__init__(inner)
        self.flag = flag

    def kept_off(self, operators: Sequence[Node], units: Sequence[Unit]) -> Sequence[Unit]:
        flagged = {node for node in operators if is_flagged(node, self.flag)}
        if not flagged:
            warnings.warn(
                f"No node is flagged {self.flag!r}, so nothing is delegated. Add "
                "ettap.FlagNodes(selector) to transform_passes.",
                EttapWarning,
                stacklevel=2,
            )
        allowed = {unit[0] for unit in units_with(units, _with_branches(flagged))}
        return [unit for unit in units if unit[0] not in allowed]


def delegated_units(
    program: ExportedProgram,
    specs: Specs,
    rules_for: Callable[[str], FusionRules] = registered_rules,
) -> list[Unit]:
    """The units of a program that a partitioner has tagged."""
    constants = constant_nodes(program.graph, program.graph_signature)
    tags = {
        node: tag
        for graph in all_graphs(program.graph_module)
        for node, tag in _tags(graph, specs).items()
        if is_call(node) and node not in constants
    }
    rules = {tag: rules_for(spec.backend_id) for tag, spec in specs.items()}
    return units_of(list(tags), lambda node: rules[tags[node]])


def _tags(graph: Graph, specs: Specs) -> dict[Node, str]:
    return {node: tag for node in graph.nodes if (tag := node.meta.get("delegation_tag")) in specs}


def _with_branches(chosen: Set[Node]) -> set[Node]:
    """To choose a `cond` or a `map` is to choose all that is inside it."""
    inside = (branch for node in filter(is_control_flow, chosen) for branch in branches_of(node))
    return {*chosen, *(node for branch in inside for node in all_operators(branch))}
