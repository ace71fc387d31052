"""What the HTP fuses, as far as its results show. Its compiler is closed."""

from collections.abc import Callable, Iterable

from torch.fx import Node

from ettap.backends.generic import ACTIVATIONS, GENERIC_FUSION, RESHAPES
from ettap.passes.graph.fusion import Fusion
from ettap.passes.graph.nodes import first_input, op_name
from ettap.passes.graph.stretches import only_copies

PAIRS = (
    *GENERIC_FUSION.pairs,
    # Its passes put a view behind a linear layer, and the HTP fuses an activation across it.
    Fusion({"linear"}, {"view_copy"}),
    Fusion({"view_copy"}, ACTIVATIONS),
)
_WEIGHTED = {"convolution", "linear"}


def is_inner(node: Node) -> bool:
    return _is_on_a_detour(node) if _grid(node) else _is_before_the_activations_end(node)


def _is_on_a_detour(node: Node) -> bool:
    """Whether data that is only moved is given another scale here, and then another again.

    The HTP leaves that out. It would round and clip for a tap alone, and not for the readers.
    """
    if not only_copies(node) or not all(map(only_copies, node.users)):
        return False
    before = _meets_another_grid(node, lambda n: n.all_input_nodes if only_copies(n) else [])
    return before and _meets_another_grid(node, lambda n: filter(only_copies, n.users))


def _meets_another_grid(node: Node, neighbours: Callable[[Node], Iterable[Node]]) -> bool:
    quantized = filter(_grid, neighbours(node))
    return any(_grid(n) != _grid(node) or _meets_another_grid(n, neighbours) for n in quantized)


def _grid(node: Node) -> str:
    attributes = node.meta.get("quant_attrs")
    return f"{attributes.get('scale')} {attributes.get('zero_point')}" if attributes else ""


def _is_before_the_activations_end(node: Node) -> bool:
    """Whether it lies between a layer and its activation, or inside `x * sigmoid(x)`.

    The exporters turn a linear layer into a convolution between reshapes, and those stop no fusion.
    """
    if op_name(node) == "sigmoid":
        return _is_gated(first_input(node))
    first = last = node
    while op_name(first) in RESHAPES and len(first_input(first).users) == 1:
        first = first_input(first)
    while (reader := _only_reader(last)) and op_name(reader) in RESHAPES:
        last = reader
    is_activated = op_name(reader) in ACTIVATIONS if reader else _is_gated(last)
    return op_name(first) in _WEIGHTED and is_activated


def _only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_gated(value: Node) -> bool:
    """Whether it is multiplied by its own sigmoid, which is SiLU spelt out."""
    products = (_only_reader(user) for user in value.users if op_name(user) == "sigmoid")
    return any(each and op_name(each) == "mul" and each in value.users for each in products)
