"""Units: the sets of nodes that go to a delegate together, or not at all."""

from collections.abc import Callable, Iterator, Sequence, Set

from torch.fx import Node

from ettap.passes.graph.fusion import FusionRules
from ettap.passes.graph.nodes import (
    first_input,
    is_dequantize,
    is_dynamic_quantization,
    is_getitem,
    is_quantization,
    is_quantize,
)
from ettap.passes.graph.stretches import calculates, is_epilogue, is_layer

Unit = list[Node]


def units_of(nodes: Sequence[Node], rules_of: Callable[[Node], FusionRules]) -> list[Unit]:
    """Group operators, which are in the graph's order and on no weight's path.

    A unit is an operator with its getitems, the parts of one that the backend rebuilds, or a
    quantized group: dequantize, operator, activation, quantize. Units are ordered by their ends.
    """
    unit_of = {node: [node] for node in nodes}
    for node in nodes:
        for other in _bound_to(node, rules_of(node)):
            if other in unit_of and unit_of[other] is not unit_of[node]:
                small, large = sorted((unit_of[node], unit_of[other]), key=len)
                large += small
                unit_of.update(dict.fromkeys(small, large))
    position = {node: index for index, node in enumerate(nodes)}
    distinct = {id(unit): unit for unit in unit_of.values()}.values()
    units = [sorted(unit, key=position.__getitem__) for unit in distinct]
    return sorted(units, key=lambda unit: position[unit[-1]])


def constant_units(operators: Sequence[Node], constants: Set[Node]) -> list[Unit]:
    """Of operators on constants alone, those that calculate, as for a table of positions.

    The others only move, cast or dequantize a weight, and cannot leave without its readers.
    """
    units = units_of(
        [node for node in operators if node in constants], lambda node: FusionRules(())
    )
    return [unit for unit in units if any(map(calculates, unit))]


def _bound_to(node: Node, rules: FusionRules) -> Iterator[Node]:
    if is_dequantize(node) or is_dynamic_quantization(node):
        yield from (user for user in node.users if not _starts_another_grid(node, user))
    elif is_quantize(node):
        if not is_dequantize(first_input(node)):
            yield first_input(node)
    else:
        yield from (user for user in node.users if is_getitem(user) or rules.rebuilds(node, user))
        if len(node.users) == 1 and any(map(is_dequantize, node.all_input_nodes)):
            user = next(iter(node.users))
            if is_epilogue(user) and user.users and all(map(is_quantize, user.users)):
                yield user


def _starts_another_grid(node: Node, user: Node) -> bool:
    return not is_dynamic_quantization(node) and is_dynamic_quantization(user)


def layers_in(unit: Unit) -> list[Node]:
    """Without the plumbing, if there is anything else."""
    return list(filter(is_layer, unit)) or unit


def units_with(units: Sequence[Unit], chosen: Set[Node]) -> list[Unit]:
    """A dequantize node goes by the name of the layer before it, so it chooses no unit for it."""
    layers = {node for node in chosen if not is_quantization(node)} or chosen
    return [unit for unit in units if not layers.isdisjoint(unit)]
