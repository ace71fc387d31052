"""Stretches: the part of a graph between an observed value and the observed values that feed it."""

from collections.abc import Container, Sequence

from torch.fx import Node

from ettap.passes.fusion import is_no_op
from ettap.passes.nodes import is_call, is_getitem, is_quantization, op_name

_HEAVY = {"convolution", "linear", "addmm", "mm", "bmm", "matmul", "embedding"} | {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
}
_EPILOGUES = {"relu", "relu6", "hardtanh"}
_MOVES = {"view", "permute", "squeeze", "unsqueeze", "expand", "alias", "t", "transpose", "reshape"}


def stretch_of(end: Node, observed: Container[Node]) -> list[Node]:
    """The operators that compute `end` from observed values and weights, in an order that runs."""
    order: list[Node] = []
    seen = {end}
    stack = [(end, iter(end.all_input_nodes))]
    while stack:
        node, inputs = stack[-1]
        fresh = next(
            (n for n in inputs if is_call(n) and n not in seen and n not in observed), None
        )
        if fresh is None:
            order.append(stack.pop()[0])
        else:
            seen.add(fresh)
            stack.append((fresh, iter(fresh.all_input_nodes)))
    return order


def weight_of(node: Node) -> int:
    """How good a name for a stretch `node` is: 0 for plumbing, up to 4 for a matrix product."""
    name = op_name(node).rstrip("_")
    if is_getitem(node) or is_quantization(node) or is_no_op(node):
        return 0
    if name.removesuffix("_copy") in _MOVES:
        return 1
    if name in _EPILOGUES or "batch_norm" in name:
        return 2
    return 4 if name in _HEAVY else 3


def main_operator(stretch: Sequence[Node]) -> Node:
    """The operator that names a stretch: the convolution, not its activation."""
    best = max(stretch, key=weight_of)
    return best if weight_of(best) else stretch[-1]
