"""Stretches: the part of a graph between an observed value and the observed values that feed it."""

from collections.abc import Container, Sequence

from torch.fx import Node

from ettap.passes.fusion import is_no_op
from ettap.passes.nodes import is_call, is_getitem, is_quantization, op_name

CONVOLUTIONS = frozenset(
    {"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"}
)
PRODUCTS = CONVOLUTIONS | {"linear", "addmm", "mm", "bmm", "matmul"}
_EPILOGUES = {"relu", "relu6", "hardtanh"}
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


def is_epilogue(node: Node) -> bool:
    """Whether `node` is commonly folded into the operator before it."""
    return op_name(node).rstrip("_") in _EPILOGUES or "batch_norm" in op_name(node)


def weight_of(node: Node) -> int:
    """How good a name for a stretch `node` is: 0 for plumbing, up to 4 for a matrix product."""
    if is_getitem(node) or is_quantization(node) or is_no_op(node):
        return 0
    if is_move(node):
        return 1
    if is_epilogue(node):
        return 2
    return 4 if is_product(node) else 3


def main_operator(stretch: Sequence[Node]) -> Node:
    """The operator that names a stretch: the convolution, not its activation."""
    best = max(stretch, key=weight_of)
    return best if weight_of(best) else stretch[-1]
