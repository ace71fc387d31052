"""Where each kind of operator rounds."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.passes.graph.fusion import is_no_op
from ettap.passes.graph.nodes import arguments_of, is_getitem, op_name
from ettap.passes.graph.stretches import is_move, is_product

# They only select, move or compare. An index is not exact: a tie has no one answer.
_EXACT = {
    *("cat", "stack", "slice_copy", "select_copy", "split_copy", "split_with_sizes_copy", "flip"),
    *("embedding", "index", "index_select", "gather", "repeat", "constant_pad_nd", "where"),
    *("relu", "abs", "neg", "max_pool2d", "amax", "amin", "maximum", "minimum", "pixel_shuffle"),
}
# Their error is a share of 1 or of the input, not of a result that may be nearly 0.
_APPROXIMATED = {"gelu", "sigmoid", "silu", "tanh", "elu", "erf", "sin", "cos", "hardswish"}
_PLAIN_SUMS = ("sum", "mean", "avg_pool")


def is_exact(node: Node) -> bool:
    return is_move(node) or is_no_op(node) or op_name(node) in _EXACT


def is_periodic(node: Node) -> bool:
    """An approximation of these errs by as much near 0 as anywhere."""
    return op_name(node) in ("sin", "cos")


def is_approximated(node: Node) -> bool:
    return op_name(node) in _APPROXIMATED


def is_plain_sum(node: Node) -> bool:
    """Whether its result is its sum, and not something that a sum only scales."""
    return is_product(node) or any(part in op_name(node) for part in _PLAIN_SUMS)


def softmax_axis(node: Node) -> int | None:
    return arguments_of(node).get("dim") if "softmax" in op_name(node) else None


def terms_of(node: Node, values: Mapping[Node, Any]) -> int:
    """How many terms the longest sum inside an operator has: the length of its reduced axes."""
    tensors = [values[n] for n in node.all_input_nodes if isinstance(values[n], Tensor)]
    if not tensors or not tensors[0].numel() or not tensors[0].dim() or is_getitem(node):
        return 1
    name, given, first = op_name(node), arguments_of(node), tensors[0]
    if name.startswith("conv") and len(tensors) > 1:
        # A transposed convolution's weight does not start with its output channels.
        channels = [size for size in node.meta["val"].shape[1:2] if isinstance(size, int)]
        return int(tensors[1].numel() // min([tensors[1].shape[0], *channels]))
    if is_product(node):
        return int(values[given["mat1"]].shape[-1] if name == "addmm" else first.shape[-1])
    if "softmax" in name or name == "cumsum":
        return int(first.shape[given["dim"]])
    if "attention" in name or "sdpa" in name:
        return int(max(max(tensor.shape[1:], default=1) for tensor in tensors[:2]))
    if "normalized_shape" in given:
        return int(math.prod(first.shape[-len(given["normalized_shape"]) :]))
    if "group_norm" in name:
        return int(first[0].numel() // given.get("group", given.get("num_groups")))
    if name.startswith("avg_pool"):
        return int(math.prod((list(given["kernel_size"]) * 3)[: int(name[-2])]))
    result = node.meta.get("val")
    if isinstance(result, Tensor) and any(p in name for p in (*_PLAIN_SUMS, "var", "std", "norm")):
        if isinstance(axes := given.get("dim"), list | tuple) and axes:
            return int(math.prod(first.shape[axis] for axis in axes))
        sizes = [size for size in result.shape if isinstance(size, int)]
        return int(max(1, first.numel() // max(1, math.prod(sizes))))
    return 1
