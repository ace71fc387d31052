"""Where each kind of operator rounds."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ettap.noise.constants import HALF_LOG_ERROR, LARGEST_HALF_DIVISOR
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


def spirv_error(node: Node, values: Mapping[Node, Any], result: Tensor) -> Tensor | None:
    """What Vulkan's specification allows its result in fp16, where that is more than rounding."""
    if (name := op_name(node)) not in ("log", "exp", "pow", "div", "_softmax"):
        return None
    given = [torch.as_tensor(x).float() for x in map_arg(node.args, values.__getitem__)[:2]]
    x, size = given[0], result.float().abs()

    def of_exp(exponent: Tensor) -> Tensor:
        return ((1 + 2 * exponent.abs()) * torch.finfo(torch.float16).eps * size).nan_to_num(0, 0)

    of_log = ((x.abs() >= 0.5) & (x.abs() <= 2)) * HALF_LOG_ERROR
    if name == "pow":
        return of_exp(given[1] * x.abs().log2()) + size * given[1].abs() * of_log * math.log(2)
    if name == "div":
        return size * (given[1].abs() > LARGEST_HALF_DIVISOR)
    if name == "_softmax":
        return of_exp(x - x.amax(int(given[1]), keepdim=True)) if x.numel() else None
    return of_log if name == "log" else of_exp(x)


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
