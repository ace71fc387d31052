"""MIL's layers: products, convolutions, pooling, norms, resampling and recurrence."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f

from ettap.backends.coreml.weights import along

Ints = list[int]
Pads = list[tuple[int, int]]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "scaled_tanh": torch.tanh,
    "linear": lambda x: x,
    "hard_sigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
}
_ACTIVATIONS["sigmoid_hard"] = _ACTIVATIONS["hard_sigmoid"]


def _matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x, y = (t.mT if flag and t.dim() > 1 else t for t, flag in ((x, transpose_x), (y, transpose_y)))
    return x @ y.to(x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return f.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _einsum(values: list[Tensor], equation: str) -> Tensor:
    return torch.einsum(equation, *values)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    """Spelled out, since PyTorch's own gives zeros where a whole row is masked."""
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_bool else scores + attn_mask
    return scores.softmax(-1) @ value


def _pads(x: Tensor, windows: Ints, strides: Ints, pad_type: str, pad: Ints | None) -> Pads:
    if pad_type.lower() == "custom" and pad:
        return list(zip(pad[::2], pad[1::2], strict=True))
    if not pad_type.lower().startswith("same"):
        return [(0, 0)] * len(windows)
    pads = []
    for size, window, stride in zip(x.shape[2:], windows, strides, strict=True):
        total = max(0, (math.ceil(size / stride) - 1) * stride + window - size)
        before = total - total // 2 if pad_type.lower() == "same_lower" else total // 2
        pads.append((before, total - before))
    return pads


def _padded(x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
    return f.pad(x, [amount for pair in pads[::-1] for amount in pair], value=value)


def _windows(weight: Tensor, dilations: Ints) -> Ints:
    return [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]


def _conv(
    x: Tensor,
    weight: Tensor,
    strides: Ints,
    dilations: Ints,
    bias: Tensor | None = None,
    pad_type: str = "valid",
    pad: Ints | None = None,
    groups: int = 1,
) -> Tensor:
    pads = _pads(x, _windows(weight, dilations), strides, pad_type, pad)
    even = [min(pair) for pair in pads]
    if any(before != after for before, after in pads):
        x, even = _padded(x, pads), [0] * len(pads)
    return torch.convolution(
        x, weight, bias, strides, even, dilations, False, [0] * len(pads), groups
    )


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: Ints,
    dilations: Ints,
    bias: Tensor | None = None,
    pad_type: str = "valid",
    pad: Ints | None = None,
    output_shape: Ints | None = None,
    groups: int = 1,
) -> Tensor:
    zeros = [0] * len(strides)
    full = torch.convolution(x, weight, None, strides, zeros, dilations, True, zeros, groups)
    cuts = _pads(x, zeros, strides, "custom" if pad_type == "custom" else "valid", pad)
    for axis, (before, after) in enumerate(cuts):
        size = full.shape[2 + axis]
        wanted = x.shape[2 + axis] * strides[axis] if pad_type == "same" else size - before - after
        wanted = output_shape[2 + axis] if output_shape else wanted
        before = max(0, size - wanted) // 2 if pad_type == "same" else before
        cuts[axis] = -before, wanted + before - size
    result = _padded(full, cuts)
    return result if bias is None else result + along(bias, 1, result)


def _pool(
    kind: str,
    x: Tensor,
    kernel_sizes: Ints,
    strides: Ints,
    pad_type: str,
    pad: Ints | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Tensor:
    pads, beyond = _pads(x, kernel_sizes, strides, pad_type, pad), []
    for size, window, stride, ends in zip(x.shape[2:], kernel_sizes, strides, pads, strict=True):
        room = size + sum(ends) - window
        last = math.ceil(room / stride) * stride if ceil_mode else room
        # As in PyTorch, no window starts in the padding.
        last -= stride if ceil_mode and last >= size + ends[0] and any(ends) else 0
        beyond.append((0, max(0, last - room)))

    def pooled(how: str, values: Tensor, fill: float, outside: float) -> Tensor:
        values = _padded(_padded(values, pads, fill), beyond, outside)
        result: Tensor = getattr(f, f"{how}_pool{len(pads)}d")(values, kernel_sizes, strides)
        return result

    if kind == "max":
        return pooled("max", x, -math.inf, -math.inf)
    if kind == "l2":
        return (pooled("avg", x.square(), 0, 0) * math.prod(kernel_sizes)).sqrt()
    counted = pooled("avg", torch.ones_like(x[:1, :1]), float(not exclude_padding_from_average), 0)
    return pooled("avg", x, 0, 0) / counted


def _normalized(x: Tensor, axes: Ints, epsilon: float) -> Tensor:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) * (variance + epsilon).rsqrt()


def _scaled(x: Tensor, gamma: Tensor | None, beta: Tensor | None, axes: Ints) -> Tensor:
    own = [axis % x.dim() for axis in axes]
    shape = [size if axis in own else 1 for axis, size in enumerate(x.shape)]
    x = x if gamma is None else x * gamma.reshape(shape)
    return x if beta is None else x + beta.reshape(shape)


def _layer_norm(
    x: Tensor,
    epsilon: float,
    axes: Ints | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    axes = list(range(x.dim())) if axes is None else axes
    return _scaled(_normalized(x, axes, epsilon), gamma, beta, axes)


def _instance_norm(
    x: Tensor, epsilon: float, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Tensor:
    return _scaled(_normalized(x, list(range(2, x.dim())), epsilon), gamma, beta, [1])


def _batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    centred = (x - along(mean, 1, x)) * along(variance + epsilon, 1, x).rsqrt()
    return _scaled(centred, gamma, beta, [1])


def _l2_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().sum([-3, -2, -1], keepdim=True) + epsilon).rsqrt()


def _upsample(
    mode: str,
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    """The output's size is the product, rounded down; the grid follows from the two sizes."""
    for axis, factor in ((-2, scale_factor_height), (-1, scale_factor_width)):
        size, count = x.shape[axis], math.floor(x.shape[axis] * factor)
        steps = torch.arange(count, dtype=torch.float64)
        if mode == "nearest":
            x = x.index_select(axis, (steps * size / count).long())
            continue
        if align_corners:
            places = steps * (size - 1) / max(1, count - 1)
        else:
            shift = 0.0 if half_pixel_centers is False else 0.5
            places = ((steps + shift) * size / count - shift).clamp(0, size - 1)
        low, high = (x.index_select(axis, ends.long()) for ends in (places, places.ceil()))
        x = low.lerp(high, along(places.frac().float(), axis, x))
    return x


def _resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    grid, sizes = coordinates.float(), torch.tensor(x.shape[:-3:-1])
    if coordinates_mode == "unnormalized":
        grid, align_corners = grid / (sizes - 1).clamp(min=1), True
    grid = grid if coordinates_mode == "normalized_minus_one_to_one" else 2 * grid - 1
    places = (grid + 1) / 2 * (sizes - 1) if align_corners else ((grid + 1) * sizes - 1) / 2
    if padding_mode == "reflection":  # PyTorch's is symmetric, unless it aligns the corners.
        period = (2 * sizes - 2).clamp(min=1)
        places = (places % period).minimum(period - places % period)
    padding = {"constant": "zeros", "symmetric": "reflection"}.get(padding_mode, "border")
    grid = (2 * places + 1) / sizes - 1
    return f.grid_sample(x - padding_value, grid, sampling_mode, padding, False) + padding_value


def _unrolled(
    cell: Callable[..., list[Tensor]], x: Tensor, state: list[Tensor], direction: str, whole: bool
) -> list[Tensor]:
    """The outputs as they were made, and then the last state, whose first part is the output."""
    outputs = []
    for step in x.flip(0) if direction == "reverse" else x:
        outputs.append((state := cell(step, *state))[0])
    return [torch.stack(outputs) if whole else state[0][None], *state]


def _rnn(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    direction: str,
    output_sequence: bool,
    activation: str,
    bias: Tensor | None = None,
) -> list[Tensor]:
    def cell(step: Tensor, h: Tensor) -> list[Tensor]:
        return [_ACTIVATIONS[activation](f.linear(step, weight_ih, bias) + f.linear(h, weight_hh))]

    return _unrolled(cell, x, [initial_h], direction, output_sequence)


def _lstm(
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    direction: str,
    output_sequence: bool,
    recurrent_activation: str,
    cell_activation: str,
    activation: str,
    bias: Tensor | None = None,
    peephole: Tensor | None = None,
    weight_ih_back: Tensor | None = None,
    weight_hh_back: Tensor | None = None,
    bias_back: Tensor | None = None,
    peephole_back: Tensor | None = None,
    clip: float = math.inf,
) -> list[Tensor]:
    names = recurrent_activation, cell_activation, activation
    gate, squash, out = map(_ACTIVATIONS.__getitem__, names)

    def cell(own: Any, step: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, forget, o, z = (f.linear(step, own[0], own[2]) + f.linear(h, own[1])).chunk(4, -1)
        peeps = (0, 0, 0) if own[3] is None else own[3].chunk(3)
        c = (gate(forget + peeps[1] * c) * c + gate(i + peeps[0] * c) * squash(z)).clamp(
            -clip, clip
        )
        return [gate(o + peeps[2] * c) * out(c), c]

    forward = partial(cell, (weight_ih, weight_hh, bias, peephole))
    if direction != "bidirectional":
        return _unrolled(forward, x, [initial_h, initial_c], direction, output_sequence)
    back = partial(cell, (weight_ih_back, weight_hh_back, bias_back, peephole_back))
    states = zip(initial_h.chunk(2, -1), initial_c.chunk(2, -1), strict=True)
    halves = [
        _unrolled(each, x, list(state), way, output_sequence)
        for each, state, way in zip((forward, back), states, ("forward", "reverse"), strict=True)
    ]
    halves[1][0] = halves[1][0].flip(0)
    return [torch.cat(pair, -1) for pair in zip(*halves, strict=True)]


OPERATORS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "linear": _linear,
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    **{f"{kind}_pool": partial(_pool, kind) for kind in ("avg", "max", "l2")},
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "l2_norm": _l2_norm,
    "upsample_bilinear": partial(_upsample, "bilinear"),
    "upsample_nearest_neighbor": partial(_upsample, "nearest"),
    "resample": _resample,
    "rnn": _rnn,
    "lstm": _lstm,
}
