"""Stretches: the part of a graph between an observed value and the observed values that feed it."""

from collections.abc import Container, Sequence, Set
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
from torch.fx import Node

from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import (
    is_call,
    is_dynamic_quantization,
    is_getitem,
    is_quantization,
    is_quantize,
    module_of,
    op_name,
)

CONVOLUTIONS = frozenset(
    {"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"}
)
PRODUCTS = CONVOLUTIONS | {"linear", "addmm", "mm", "bmm", "matmul"}
_CLAMPS = {"relu", "relu6", "hardtanh"}
_PICKS = {"select", "slice", "split", "split_with_sizes", "unbind", "chunk"}
_CASTS = {"_to_copy", "_to_dim_order_copy", "_clone_dim_order", "clone", "lift_fresh_copy"}
_MOVES = {"view", "permute", "squeeze", "unsqueeze", "expand", "alias", "t", "transpose", "reshape"}


def stretch_of(end: Node, observed: Container[Node]) -> list[Node]:
    """The operators that compute `end` from observed values and weights, in an order that runs."""
    order: list[Node] = []
    seen = {end}
    stack = [(end, iter(end.all_input_nodes))]
    while stack:
        inputs = stack[-1][1]
        fresh = next(
            (n for n in inputs if is_call(n) and n not in seen and n not in observed), None
        )
        if fresh is None:
            order.append(stack.pop()[0])
        else:
            seen.add(fresh)
            stack.append((fresh, iter(fresh.all_input_nodes)))
    return order


def is_product(node: Node) -> bool:
    """Whether `node` is a convolution or a matrix product."""
    return op_name(node) in PRODUCTS


def is_move(node: Node) -> bool:
    """Whether `node` only gives its input another shape."""
    return op_name(node).rstrip("_").removesuffix("_copy") in _MOVES


def only_copies(node: Node) -> bool:
    """Whether each element of its result is an element of an input."""
    return is_move(node) or op_name(node).removesuffix("_copy") in ("select", "slice", "cat")


def is_epilogue(node: Node) -> bool:
    """Whether `node` is commonly folded into the operator before it."""
    return _is_clamp(node) or "batch_norm" in op_name(node)


def ends_the_layer_of(node: Node, before: Node) -> bool:
    """A layer has one activation. To fold a second into it takes a merge of their bounds."""
    return is_epilogue(node) and not (_is_clamp(node) and _is_clamp(before))


def _is_clamp(node: Node) -> bool:
    return op_name(node).rstrip("_") in _CLAMPS


class Role(IntEnum):
    """How good a name for a stretch an operator is."""

    PLUMBING = 0
    MOVE = 1
    EPILOGUE = 2
    OPERATOR = 3
    PRODUCT = 4


def role_of(node: Node) -> Role:
    if is_getitem(node) or is_quantization(node) or is_no_op(node) or op_name(node) == "dropout":
        return Role.PLUMBING
    if is_move(node):
        return Role.MOVE
    if is_epilogue(node):
        return Role.EPILOGUE
    return Role.PRODUCT if is_product(node) else Role.OPERATOR


def is_layer(node: Node) -> bool:
    """Whether a user would know `node` from their model."""
    return role_of(node) > Role.PLUMBING


def computes(node: Node) -> bool:
    return role_of(node) > Role.MOVE


def calculates(node: Node) -> bool:
    """Whether it computes from tensors, unlike `full`. A cast counts from an integer to a float."""
    if not (computes(node) and node.all_input_nodes):
        return False
    if op_name(node) not in _CASTS:
        return True
    before, after = (n.meta["val"].dtype for n in (node.all_input_nodes[0], node))
    return before in (torch.int32, torch.int64) and bool(after.is_floating_point)


def is_pick(node: Node) -> bool:
    """Whether `node` only takes pieces of its input."""
    return op_name(node).removesuffix("_copy") in _PICKS


def main_operator(stretch: Sequence[Node]) -> Node:
    """The operator that names a stretch: the convolution, not its activation."""
    best = max(stretch, key=lambda node: (role_of(node), not is_pick(node)))
    return best if is_layer(best) else stretch[-1]


@dataclass(frozen=True)
class Stretch:
    """The nodes between an observed value and the observed values that feed it."""

    end: Node
    nodes: tuple[Node, ...]
    """In an order that runs, the weights' path included. Empty if `end` itself is known."""
    layers: tuple[Node, ...]
    """The operators that a user would know, without plumbing."""
    main: Node

    @staticmethod
    def of(
        nodes: Sequence[Node], ignored: Set[Node] = frozenset(), tables: Set[Node] = frozenset()
    ) -> "Stretch":
        """`tables` are layers although they are `ignored`. They are the last choice of a name."""
        counted = [node for node in nodes if node not in ignored or node in tables] or nodes
        main = main_operator([node for node in counted if node not in ignored] or counted)
        return Stretch(nodes[-1], tuple(nodes), tuple(filter(is_layer, counted)) or (main,), main)

    @cached_property
    def inputs(self) -> list[Node]:
        inside = set(self.nodes)
        sources = (n for node in self.nodes for n in node.all_input_nodes if n not in inside)
        return list(dict.fromkeys(sources)) if inside else [self.end]

    @property
    def has_qdq_between_products(self) -> bool:
        """Whether it has several, and goes on computing after it has quantized one's result."""
        computed, rounded = set[Node](), set[Node]()
        for node in self.nodes:
            if is_product(node) or computed.intersection(node.all_input_nodes):
                computed.add(node)
                is_static = is_quantize(node) and not is_dynamic_quantization(node)
                if is_static or rounded.intersection(node.all_input_nodes):
                    rounded.add(node)
        several = sum(map(is_product, self.layers)) > 1
        return several and any(role_of(node) > Role.EPILOGUE for node in rounded)

    def has_several_layers(self, *, count_moves: bool = False) -> bool:
        """Whether it holds more than one layer and the batch norm or activation that follows it."""
        main = self.layers.index(self.main) if self.main in self.layers else 0
        return any(
            module_of(node) != module_of(self.main)
            and not (index > main and ends_the_layer_of(node, self.layers[index - 1]))
            for index, node in enumerate(self.layers)
            if count_moves or not is_move(node)
        )
