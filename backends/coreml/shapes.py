"""MIL's operators that make, move, select and sort elements."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f

from ettap.errors import NotSimulatedError

Ints = list[int]
Mask = list[bool] | None

_REDUCTIONS = {
    "max": "amax",
    "min": "amin",
    "mul": "prod",
    "div": "prod",
    "add": "sum",
    "sub": "sum",
}


def _reshape(x: Tensor, shape: Ints) -> Tensor:
    """A 0 copies a size. With another rank, sizes are counted from the right."""
    shift = x.dim() - len(shape)
    return x.reshape(
        [size or (x.shape[i + shift] if i + shift >= 0 else 1) for i, size in enumerate(shape)]
    )


def _expand_dims(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


def _transpose(x: Tensor, perm: Ints) -> Tensor:
    return x.permute(perm)


def _reverse(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.flip(list(range(x.dim())) if axes is None else axes)


def _tile(x: Tensor, reps: Ints) -> Tensor:
    return x.repeat(reps)


def _concat(values: list[Tensor], axis: int, interleave: bool = False) -> Tensor:
    values = list(map(torch.atleast_1d, values))
    axis %= values[0].dim()
    if interleave:
        return torch.stack(values, axis + 1).flatten(axis, axis + 1)
    return torch.cat(values, axis)


def _stack(values: list[Tensor], axis: int) -> Tensor:
    return torch.stack(values, axis)


def _split(x: Tensor, axis: int, num_splits: int = 0, split_sizes: Ints | None = None) -> Any:
    return x.split(split_sizes or x.shape[axis] // num_splits, axis)


def _ranges(
    x: Tensor, begin: Ints, end: Ints, stride: Ints | None, masks: tuple[Mask, Mask, Mask]
) -> list[range]:
    from_start, to_end, squeezed = (mask or [False] * x.dim() for mask in masks)
    ranges = []
    for i, size in enumerate(x.shape):
        first, step = None if from_start[i] else begin[i], stride[i] if stride else 1
        if squeezed[i]:
            ranges.append(range(index := range(size)[first or 0], index + 1))
        else:
            ranges.append(range(size)[first : None if to_end[i] else end[i] : step])
    return ranges


def _slice_by_index(
    x: Tensor,
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Tensor:
    for axis, each in enumerate(
        _ranges(x, begin, end, stride, (begin_mask, end_mask, squeeze_mask))
    ):
        if each != range(x.shape[axis]):
            x = x.index_select(axis, torch.tensor(each, dtype=torch.int64))
    return x.squeeze([axis for axis, gone in enumerate(squeeze_mask or ()) if gone])


def _slice_update(
    x: Tensor,
    update: Tensor,
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Tensor:
    ranges = _ranges(x, begin, end, stride, (begin_mask, end_mask, squeeze_mask))
    grid = torch.meshgrid([torch.tensor(each, dtype=torch.int64) for each in ranges], indexing="ij")
    return x.index_put(grid, update.reshape(grid[0].shape).to(x.dtype))


def _slice_by_size(x: Tensor, begin: Ints, size: Ints) -> Tensor:
    for axis, (first, count) in enumerate(zip(begin, size, strict=True)):
        x = x[(slice(None),) * axis + (slice(first, None),)]
        x = x if count == -1 else x[(slice(None),) * axis + (slice(count),)]
    return x


def _crop(x: Tensor, crop_height: Ints, crop_width: Ints) -> Tensor:
    return f.pad(x, [-amount for amount in (*crop_width, *crop_height)])


def _pad(x: Tensor, pad: Ints, mode: str = "constant", constant_val: float = 0.0) -> Tensor:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    if mode == "constant":
        return f.pad(x, [amount for pair in pairs[::-1] for amount in pair], value=constant_val)
    for axis, (before, after) in enumerate(pairs, x.dim() - len(pairs)):
        last, index = x.shape[axis] - 1, torch.arange(-before, x.shape[axis] + after)
        index = last - (last - index.abs()).abs() if mode == "reflect" else index.clamp(0, last)
        x = x.index_select(axis, index)
    return x


def _positions(indices: Tensor, sizes: Any, validate_indices: bool | None) -> Tensor:
    """From iOS 17 on, whose operators have `validate_indices`, none may be negative."""
    indices = indices.long()
    if validate_indices is not None and (indices < 0).any():
        raise NotSimulatedError("a negative index, whose result Core ML leaves undefined")
    if ((indices := indices.where(indices >= 0, indices + sizes)) >= sizes).any():
        raise NotSimulatedError("an index past the end, whose result Core ML leaves undefined")
    return indices


def _gather(
    x: Tensor,
    indices: Tensor,
    axis: int = 0,
    batch_dims: int = 0,
    validate_indices: bool | None = None,
) -> Tensor:
    axis %= x.dim()
    if batch_dims:
        pairs = zip(x, indices, strict=True)
        return torch.stack([_gather(*p, axis - 1, batch_dims - 1, validate_indices) for p in pairs])
    rows = x.index_select(axis, _positions(indices, x.shape[axis], validate_indices).flatten())
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gather_along_axis(
    x: Tensor, indices: Tensor, axis: int = 0, validate_indices: bool | None = None
) -> Tensor:
    return x.gather(axis, _positions(indices, x.shape[axis], validate_indices))


def _flat(x: Tensor, indices: Tensor, validate_indices: bool | None) -> tuple[Tensor, Tensor]:
    """The tensor with its indexed axes joined, and the index of each row."""
    sizes = x.shape[: indices.shape[-1]]
    strides = torch.tensor([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
    rows = (_positions(indices, torch.tensor(sizes), validate_indices) * strides).sum(-1)
    return x.reshape(-1, *x.shape[len(sizes) :]), rows


def _gather_nd(
    x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool | None = None
) -> Tensor:
    if batch_dims:
        pairs = zip(x, indices, strict=True)
        return torch.stack([_gather_nd(*p, batch_dims - 1, validate_indices) for p in pairs])
    return _gather(*_flat(x, indices, validate_indices))


def _scatter_along_axis(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool | None = None,
) -> Tensor:
    index = _positions(indices, data.shape[axis], validate_indices)
    if mode == "update":
        return data.scatter(axis, index, updates.to(data.dtype))
    updates = -updates if mode == "sub" else 1 / updates if mode == "div" else updates
    return data.to(updates.dtype).scatter_reduce(axis, index, updates, _REDUCTIONS[mode])


def _scatter(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool | None = None,
) -> Tensor:
    axis %= data.dim()
    updates = updates.reshape(*data.shape[:axis], indices.numel(), *data.shape[axis + 1 :])
    index = indices.reshape(-1, *[1] * (data.dim() - 1 - axis)).expand_as(updates)
    return _scatter_along_axis(data, index, updates, axis, mode, validate_indices)


def _scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    mode: str = "add",
    validate_indices: bool | None = None,
) -> Tensor:
    return _scatter(*_flat(data, indices, validate_indices), updates, 0, mode).view(data.shape)


def _argsort(x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


def _topk(
    x: Tensor,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "",
) -> tuple[Tensor, Tensor]:
    indices = _argsort(x, axis, ascending).narrow(axis, 0, k)
    return x.gather(axis, indices), indices


def _band_part(x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)


def _one_hot(
    indices: Tensor, one_hot_vector_size: int, on_value: Tensor, off_value: Tensor, axis: int = -1
) -> Tensor:
    is_on = indices[..., None] == torch.arange(one_hot_vector_size)
    return torch.where(is_on, on_value, off_value).movedim(-1, axis)


def _fill(shape: Ints, value: Tensor) -> Tensor:
    return value.expand(shape)


def _range_1d(end: float, start: float, step: float) -> Tensor:
    count = max(0, math.ceil((end - start) / step))
    return start + step * torch.arange(count, dtype=torch.float64)


def _pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    return f.pixel_shuffle(x, upscale_factor)


def _pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    return f.pixel_unshuffle(x, downscale_factor)


MOVING: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "reverse": _reverse,
    "tile": _tile,
    "concat": _concat,
    "stack": _stack,
    "split": _split,
    "slice_by_index": _slice_by_index,
    "slice_by_size": _slice_by_size,
    "slice_update": _slice_update,
    "crop": _crop,
    "pad": _pad,
    "gather": _gather,
    "gather_along_axis": _gather_along_axis,
    "gather_nd": _gather_nd,
    "band_part": _band_part,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **MOVING,
    "scatter": _scatter,
    "scatter_along_axis": _scatter_along_axis,
    "scatter_nd": _scatter_nd,
    "argsort": _argsort,
    "topk": _topk,
    "one_hot": _one_hot,
    "fill": _fill,
    "fill_like": lambda ref_tensor, value: value.expand_as(ref_tensor),
    "range_1d": _range_1d,
    "shape": lambda x: torch.tensor(x.shape),
    "non_zero": lambda x: x.nonzero(),
}
