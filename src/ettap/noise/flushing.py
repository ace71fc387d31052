"""fp16 as Arm's processors compute it: subnormals become zero, and products are summed in fp16."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn import functional as F

from ettap._upstream import pytree
from ettap.eager.interpreter import evaluate
from ettap.noise.constants import FP16_MAX, FP16_TINY, MOST_FLOAT_LOSS, NARROW_SUM_DRIFT
from ettap.noise.operators import is_exact
from ettap.passes.graph.nodes import (
    arguments_of,
    chooses_qparams,
    is_getitem,
    is_quantization,
    op_name,
)
from ettap.passes.graph.stretches import CONVOLUTIONS, is_product

_UNIT = torch.finfo(torch.float16).eps / 2


def evaluate_flushing(
    node: Node, values: Mapping[Node, Any], *, sums_narrowly: bool, tiny: float = FP16_TINY
) -> Any:
    """Operands, results and partial sums below `tiny` become zero."""

    def flushed(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return _flushed(value, tiny)
        return 0.0 if isinstance(value, float) and abs(value) < tiny else value

    if is_exact(node) or is_getitem(node) or is_quantization(node) or chooses_qparams(node):
        return evaluate(node, values)
    # Neither kernel sees these operands: it has integers, or a scale that was worked out before.
    if "batch_norm" in op_name(node) or any(map(is_quantization, node.all_input_nodes)):
        return pytree.tree_map(flushed, evaluate(node, values))
    if not is_product(node):
        operator: Any = node.target
        given = map_arg((node.args, dict(node.kwargs)), values.__getitem__)
        args, kwargs = pytree.tree_map(flushed, given)
        return pytree.tree_map(flushed, operator(*args, **kwargs))
    if sums_narrowly and (result := _narrow_product(node, values, tiny)) is not None:
        return result.to(node.meta["val"].dtype)
    return flushed(evaluate(node, {n: flushed(values[n]) for n in node.all_input_nodes}))


def _flushed(value: Tensor, tiny: float) -> Tensor:
    return value.masked_fill(value.abs() < tiny, 0)


def _narrow_product(node: Node, values: Mapping[Node, Any], tiny: float) -> Tensor | None:
    """None for a kind of product whose order of summing is not known."""
    given: Any = map_arg(arguments_of(node), values.__getitem__)
    given = pytree.tree_map_only(Tensor, Tensor.float, dict(given))
    first, second, *others = given.values()
    if not (first.numel() and second.numel()):
        return None
    if op_name(node) in CONVOLUTIONS:
        return _convolution(given, _folded_norm(node, values), tiny)
    if op_name(node) == "linear":
        summed = _summed(first.reshape(-1, first.shape[-1]), second.T, given.get("bias"), tiny)
        return summed.reshape(*first.shape[:-1], -1)
    if op_name(node) == "addmm":
        return None if others[1:] else _summed(second, others[0], first, tiny)
    return _summed(first, second, None, tiny) if min(first.dim(), second.dim()) > 1 else None


def _folded_norm(convolution: Node, values: Mapping[Node, Any]) -> tuple[Any, Any]:
    """The factor and the shift of a batch norm that is folded into its weights."""
    norm, *others = convolution.users
    given = arguments_of(norm) if "batch_norm" in op_name(norm) and not others else {}
    held = [given.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    if len(known := [values[each].float() for each in held if each in values]) < len(held):  # type: ignore[index]
        return torch.ones(1), torch.zeros(1)
    gain, shift, mean, variance = known
    factor = gain * (variance + given["eps"]).rsqrt()
    return factor, shift - mean * factor


def _convolution(given: dict[str, Any], norm: tuple[Any, Any], tiny: float) -> Tensor | None:
    """It sums over its window's positions, and at each over the channels."""
    image, weight, groups = given["input"], given["weight"], given.get("groups", 1)
    rank = weight.dim() - 2
    if given.get("transposed", True) or rank > 2 or image.dim() != weight.dim():
        return None

    def widened(sizes: Sequence[int], of_one_row: int) -> tuple[int, ...]:
        return (of_one_row, *list(sizes) * rank)[-2:]

    window, (factor, shift) = widened(weight.shape[2:], 1), norm
    stride, dilation = widened(given["stride"], 1), widened(given["dilation"], 1)
    padding, size = widened(given["padding"], 0), widened(image.shape[2:], 1)
    patches = F.unfold(image.reshape(*image.shape[:2], *size), window, dilation, padding, stride)
    patches = patches.unflatten(1, (groups, weight.shape[1], -1)).permute(0, 1, 4, 3, 2).flatten(3)
    weight = (weight.flatten(2) * factor[:, None, None]).half().float()
    columns = weight.unflatten(0, (groups, -1)).permute(0, 3, 2, 1).flatten(1, 2)
    bias = torch.zeros(len(weight)) if given["bias"] is None else given["bias"]
    summed = _summed(patches, columns, (bias * factor + shift).view(groups, 1, -1), tiny)
    summed = (summed.mT.flatten(1, 2) - shift[:, None]) / factor.where(factor != 0, 1)[:, None]
    rows = (size[0] + 2 * padding[0] - dilation[0] * (window[0] - 1) - 1) // stride[0] + 1
    return summed.unflatten(2, (rows, -1)) if rank == 2 else summed  # type: ignore[no-any-return]


def _summed(left: Tensor, right: Tensor, bias: Tensor | None, tiny: float) -> Tensor:
    """`left @ right + bias`. Only sums that may overflow, vanish or stall are made term by term."""
    left, right, terms = _flushed(left, tiny), _flushed(right, tiny), left.shape[-1]
    exact, size = left @ right, left.abs() @ right.abs()
    start = torch.zeros(()) if bias is None else _flushed(bias, tiny)
    drift = (exact / size).square_() * (terms * NARROW_SUM_DRIFT * _UNIT)
    is_at_risk = (size + start.abs() > FP16_MAX) | (drift > MOST_FLOAT_LOSS)
    is_at_risk |= (size > 0) & (size < terms * FP16_TINY) & (start.abs() < size + FP16_TINY)
    result = exact + start
    if is_at_risk.any():
        grid = is_at_risk.reshape(-1, *is_at_risk.shape[-2:]).any(0)
        rows, columns = grid.any(1).nonzero(), grid.any(0).nonzero()[:, 0]
        left, right = left[..., rows[:, 0], :].mT.contiguous(), right[..., columns]
        total = start.expand(result.shape)[..., rows, columns]
        for k in range(terms):
            total = total.addcmul(left[..., k, :, None], right[..., k, None, :])
            total = _flushed(total, tiny).half().float()
        result[..., rows, columns] = total
    return _flushed(result, tiny)
