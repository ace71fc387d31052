"""The arithmetic in which each node of a program is computed."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.backends.base import PORTABLE, Arithmetic
from ettap.eager.interpreter import evaluate
from ettap.noise.constants import FORMATS, FP16_TINY, Format
from ettap.noise.flushing import evaluate_flushing
from ettap.passes.graph.nodes import (
    arguments_of,
    first_input,
    is_dequantize,
    is_dynamic_quantization,
    is_quantize,
    op_name,
)
from ettap.passes.graph.stretches import CONVOLUTIONS, is_product


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=unit_of, default=torch.float32)


def unit_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def format_of(dtype: torch.dtype) -> Format:
    return FORMATS.get(str(dtype).removeprefix("torch."), FORMATS["bfloat16"])


@dataclass(frozen=True)
class Rounding:
    """The arithmetic of each node of a program."""

    arithmetic: Mapping[Node, Arithmetic]
    """A node that is missing is computed as PyTorch computes it."""
    constants: Set[Node]
    is_whole_model: bool = False

    def of(self, node: Node) -> Arithmetic:
        return self.arithmetic.get(node, PORTABLE)

    @property
    def compresses_weights(self) -> bool:
        return any(item.weight_bits for item in self.arithmetic.values())

    def against_the_graph(self, *, is_whole_model: bool) -> "Rounding":
        """For a comparison with the graph as it stands, to which a backend's scales are noise."""
        own = {item: replace(item, dynamic_scales="own") for item in set(self.arithmetic.values())}
        each = {node: own[item] for node, item in self.arithmetic.items()}
        return Rounding(each, self.constants, is_whole_model)

    def float_type(self, node: Node, dtype: torch.dtype) -> torch.dtype:
        """The type in which `node` handles a tensor of `dtype`."""
        name = self.of(node).dtype
        return coarsest([getattr(torch, name) if name else dtype, dtype])

    def sums_narrowly(self, node: Node, dtype: torch.dtype) -> bool:
        arithmetic = self.of(node)
        if is_product(node):
            may_be_narrow = arithmetic.varies_by_processor and dtype == torch.float16
            return may_be_narrow or not arithmetic.wide_products
        return arithmetic.narrow_sums is None or op_name(node) in arithmetic.narrow_sums

    def flushes(self, node: Node) -> bool:
        return self.of(node).flushes and self.is_fp16(node)

    def is_fp16(self, node: Node) -> bool:
        value = node.meta.get("val")
        value = value[0] if isinstance(value, list | tuple) and value else value
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return is_float and self.float_type(node, value.dtype) == torch.float16  # type: ignore[union-attr]

    def evaluate_flushing(
        self, node: Node, values: Mapping[Node, Any], tiny: float = FP16_TINY
    ) -> Any:
        """As `evaluate`, on a target that flushes all that it may."""
        if not self.flushes(node) or is_dequantize(node):
            return self.evaluate(node, values)
        is_narrow = self.sums_narrowly(node, torch.float16)
        return evaluate_flushing(node, values, sums_narrowly=is_narrow, tiny=tiny)

    def evaluate(self, node: Node, values: Mapping[Node, Any]) -> Any:
        """As PyTorch does, but with the scales that the backend uses in place of the graph's."""
        if not is_dequantize(node):
            return evaluate(node, values)
        arithmetic, held = self.of(node), first_input(node)
        by_row = arithmetic.dynamic_scales == "row" and is_dynamic_quantization(node)
        if by_row and is_quantize(held) and (value := values.get(first_input(held))) is not None:
            step, zero = row_steps(node, value)
            steps = ((value.float() / step).round() + zero).clamp(-128, 127) - zero
            return (steps * step).to(node.meta["val"].dtype)
        if scales := self.rounded_scales(node, values):
            stored = _as_stored(values[scales], len(values[held]), arithmetic.group_scale_dtype)
            return evaluate(node, {**values, scales: stored})
        return evaluate(node, values)

    def rounded_scales(self, node: Node, values: Mapping[Node, Any]) -> Node | None:
        """The scales with which `node` dequantizes a weight, if the backend rounds those."""
        if not (is_dequantize(node) and node in self.constants and self.of(node).group_scale_dtype):
            return None
        scales = arguments_of(node).get("scale", arguments_of(node).get("scales"))
        if not isinstance(scales, Node):
            return None
        return scales if _is_in_groups(node, values[scales], values[first_input(node)]) else None


def _as_stored(scales: Tensor, rows: int, dtype: Any) -> Tensor:
    if dtype != "uint4":
        return scales.to(getattr(torch, dtype)).to(scales.dtype)
    by_row = scales.reshape(rows, -1)
    step = by_row.amax(1, keepdim=True) / 16
    return ((by_row / step).round().clamp(1, 16) * step).reshape(scales.shape)


def _is_in_groups(dequantize: Node, scales: Tensor, weight: Tensor) -> bool:
    """A row that is one whole group counts as a channel, unless it has 4 bits."""
    given = arguments_of(dequantize)
    is_int4 = (given.get("quant_min"), given.get("quant_max")) == (-8, 7)
    if given.keys().isdisjoint(("block_size", "group_size")):
        return False
    is_one_group = weight.dim() == 2 and len(weight) == scales.numel()
    return scales.numel() > len(weight) or (is_one_group and is_int4)


def row_steps(dequantize: Node, value: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point with which 8 bits span each row.

    A convolution's row is a whole image; or a pixel, where it is only a matrix product.
    """
    axes: tuple[int, ...] = (-1,)
    for user in (user for user in dequantize.users if op_name(user) in CONVOLUTIONS):
        axes = (1,) if _is_pointwise(user) else tuple(range(1, value.dim()))
    low = value.float().amin(axes, keepdim=True).clamp(max=0)
    high = value.float().amax(axes, keepdim=True).clamp(min=0)
    step = torch.where(high > low, (high - low) / 255, 1)
    return step, (-128 - low / step).round()


def _is_pointwise(convolution: Node) -> bool:
    given = arguments_of(convolution)
    sizes = *given["weight"].meta["val"].shape[2:], *given.get("stride", ()), given.get("groups", 1)
    return set(sizes) == {1} and not any(given.get("padding", ())) and not given.get("transposed")
