"""MIL's compressed weights, and its quantization of activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def along(values: Tensor, axis: int | None, like: Tensor) -> Tensor:
    """One value for each position on an axis, shaped to broadcast."""
    if axis is None or values.dim() != 1:
        return values
    return values.view(-1, *[1] * (like.dim() - 1 - axis % like.dim()))


def _dequantize(
    input: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int | None = None
) -> Tensor:
    steps = input.float() if zero_point is None else input.float() - along(zero_point, axis, input)
    return steps * along(scale, axis, input)


def _quantize(
    input: Tensor,
    scale: Tensor,
    output_dtype: str,
    zero_point: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    limits = torch.iinfo(getattr(torch, output_dtype))
    steps = (input / along(scale, axis, input)).round()
    steps = steps if zero_point is None else steps + along(zero_point, axis, input)
    return steps.clamp(limits.min, limits.max)


def _affine(quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: int) -> Tensor:
    return _dequantize(quantized_data, scale, zero_point, axis)


def _spread(blocks: Tensor, like: Tensor) -> Tensor:
    """Each block's value at all of its elements."""
    for axis, count in enumerate(blocks.shape):
        if count not in (1, like.shape[axis]):
            blocks = blocks.repeat_interleave(like.shape[axis] // count, axis)
    return blocks


def _blockwise(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    steps = data.float() if offset is None else data.float() - _spread(offset, data)
    return steps * _spread(scale, data)


def _unpacked(packed: Tensor, bits: int, shape: list[int]) -> Tensor:
    """The lowest bit comes first."""
    stream = (packed.flatten()[:, None] >> torch.arange(8, dtype=packed.dtype)) & 1
    digits = stream.flatten()[: math.prod(shape) * bits].view(-1, bits)
    return (digits.long() << torch.arange(bits)).sum(1).view(shape)


def _palette(
    indices: Tensor, lut: Tensor, vector_axis: int | None = None, shape: list[int] | None = None
) -> Tensor:
    """Before iOS 18 there is one table, and the indices are packed."""
    if shape is not None:
        return lut[_unpacked(indices, len(lut).bit_length() - 1, shape)]
    *grid, entries, width = lut.shape
    tables = _spread(torch.arange(math.prod(grid)).view(grid), indices)
    vectors = lut.reshape(-1, width)[tables * entries + indices.long()]
    axis = (vector_axis or 0) % indices.dim()
    return vectors.movedim(-1, axis + 1).flatten(axis, axis + 1)


def _dense(nonzero_data: Tensor, mask: Tensor, shape: list[int] | None = None) -> Tensor:
    mask = mask if shape is None else _unpacked(mask, 1, shape)
    return nonzero_data.new_zeros(mask.shape).masked_scatter(mask.bool(), nonzero_data)


def _sparse_blockwise(
    data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return data_mask, _blockwise(_dense(nonzero_data, data_mask), scale, offset)[data_mask.bool()]


def _sparse_palette(
    indices_mask: Tensor, indices_nonzero_data: Tensor, lut: Tensor, vector_axis: int | None = None
) -> tuple[Tensor, Tensor]:
    values = _palette(_dense(indices_nonzero_data, indices_mask), lut, vector_axis)
    mask = indices_mask.repeat_interleave(lut.shape[-1], vector_axis or 0)
    return mask, values[mask.bool()]


OPERATORS: dict[str, Callable[..., Any]] = {
    "quantize": _quantize,
    "dequantize": _dequantize,
    "constexpr_cast": lambda source_val, output_dtype: source_val,
    "constexpr_affine_dequantize": _affine,
    "constexpr_blockwise_shift_scale": _blockwise,
    "constexpr_lut_to_dense": _palette,
    "constexpr_sparse_to_dense": _dense,
    "constexpr_sparse_blockwise_shift_scale": _sparse_blockwise,
    "constexpr_lut_to_sparse": _sparse_palette,
}
