"""The stretches that a backend computes in 8-bit integers alone, to within its `int8_slack`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import Values
from ettap.noise.constants import ON_A_STEP
from ettap.noise.rounding import Rounding
from ettap.passes.graph.nodes import (
    first_input,
    is_dequantize,
    is_quantization,
    is_quantize,
    op_name,
)
from ettap.passes.graph.qparams import is_static
from ettap.passes.graph.stretches import computes, is_product

_IN_INTEGERS: dict[str, Any] = {"dtype": None, "approximation": 0.0}
_NEAR_OVERFLOW = torch.iinfo(torch.int32).max // 2


def with_int8_kernels(
    rounding: Rounding, stretch: Sequence[Node], values: Values, actual: Tensor
) -> Rounding:
    """The rounding of one stretch. If it is such a one, it meets floats only where they enter."""
    own = [node for node in stretch if node not in rounding.constants]
    slacks = {rounding.of(node).int8_slack for node in own}
    if len(slacks) != 1 or (slack := slacks.pop()) is None:
        return rounding
    kernels = [node for node in own if computes(node)]
    fed = {source for node in own for source in node.all_input_nodes}.difference(stretch)
    if not (
        kernels
        and all(_is_int8_kernel(node, rounding) for node in kernels)
        and all(map(_is_int8, filter(is_quantization, own)))
        # A backend may bring a value out without the quantization that its readers get.
        and all(_is_in_whole_steps(node, values[node]) for node in filter(is_dequantize, fed))
        and (not is_dequantize(stretch[-1]) or _is_in_whole_steps(stretch[-1], actual))
        and not any(_may_overflow(node, values) for node in filter(is_dequantize, stretch))
    ):
        return rounding
    arithmetic = dict.fromkeys(
        stretch, replace(rounding.of(own[-1]), **_IN_INTEGERS, requantize_slack=slack)
    )
    for node in filter(is_quantize, own):
        if first_input(node) in fed and not is_dequantize(first_input(node)):
            arithmetic[node] = replace(rounding.of(node), requantize_slack=slack)
    return replace(rounding, arithmetic=arithmetic)


def _is_int8_kernel(node: Node, rounding: Rounding) -> bool:
    """A product of two activations is not one: its correction for zero points is coarser."""
    weights = [source for source in node.all_input_nodes if source in rounding.constants]
    return (
        (is_product(node) or op_name(node) in rounding.of(node).int8_operators)
        and bool(weights or not (is_product(node) or op_name(node) == "mul"))
        and all(map(is_dequantize, node.all_input_nodes))
        and all(_is_int8(source) for source in node.all_input_nodes if source not in weights)
        and all(map(is_quantize, node.users))
    )


def _is_int8(node: Node) -> bool:
    held = node if is_quantize(node) else first_input(node)
    return is_static(node) and bool(held.meta["val"].itemsize == 1)


def _is_in_whole_steps(node: Node, value: Tensor) -> bool:
    if not isinstance(scale := node.args[1], float):
        return False
    steps = value.float() / scale
    return bool(((steps - steps.round()).abs() < ON_A_STEP).all())


def _may_overflow(node: Node, values: Values) -> bool:
    """A dead channel's scale is so small that its bias fills the 32 bits that hold the sum."""
    integers = values[first_input(node)]
    return integers.dtype == torch.int32 and bool((integers.long().abs() > _NEAR_OVERFLOW).any())
