"""MIL's operators on single elements, and its reductions.

Here and in the other tables, arguments have MIL's names. One that is not a tensor is annotated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f

from ettap.backends.coreml.weights import along

Operator = Callable[..., Any]


def _unary(function: Operator) -> Operator:
    return lambda x: function(x)


def _binary(function: Operator) -> Operator:
    return lambda x, y: function(x, y)


def _reduction(function: Operator) -> Operator:
    def reduce(x: Tensor, axes: list[int] | None = None, keep_dims: bool = False) -> Any:
        return function(x, list(range(x.dim())) if axes is None else axes, keep_dims)

    return reduce


def _index_of(function: Operator) -> Operator:
    def reduce(x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "") -> Any:
        return function(x, axis, keep_dims)

    return reduce


def _product(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keep_dims)
    return x


def _gelu(x: Tensor, mode: str = "EXACT") -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return x * (1.702 * x).sigmoid()
    return f.gelu(x, approximate="none" if mode == "EXACT" else "tanh")


def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.softmax(axis)


def _cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis)
    if exclusive:
        sums = sums.roll(1, axis).index_fill(axis, torch.tensor([0]), 0)
    return sums.flip(axis) if reverse else sums


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else x.double() / y


_AS_IN_TORCH = "abs acos asin atan atanh ceil cos cosh erf exp exp2 floor logical_not relu round "
_AS_IN_TORCH += "sigmoid sign sin sinh sqrt square tan tanh"
_PAIRS_AS_IN_TORCH = "add greater greater_equal less less_equal logical_and logical_or "
_PAIRS_AS_IN_TORCH += "logical_xor maximum minimum mul not_equal pow sub"

OPERATORS: dict[str, Operator] = {
    **{name: _unary(getattr(torch, name)) for name in _AS_IN_TORCH.split()},
    **{name: _binary(getattr(torch, name)) for name in _PAIRS_AS_IN_TORCH.split()},
    **{name: _unary(getattr(f, name)) for name in ("relu6", "silu", "softplus", "softsign")},
    "identity": lambda x: x,
    "cast": lambda x, dtype: x,
    "equal": _binary(torch.eq),
    "mod": _binary(torch.remainder),
    "real_div": _divide,
    "floor_div": lambda x, y: _divide(x, y).floor(),
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "log": lambda x, epsilon: (x + epsilon).log(),
    "rsqrt": lambda x, epsilon: (x + epsilon).rsqrt(),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "threshold": lambda x, alpha: x.maximum(alpha),
    "select": lambda cond, a, b: torch.where(cond.bool(), a, b),
    "elu": lambda x, alpha: x.where(x > 0, alpha * x.expm1()),
    "leaky_relu": lambda x, alpha: x.where(x >= 0, alpha * x),
    "clamped_relu": lambda x, alpha, beta: x.where(x >= 0, alpha * x).minimum(beta),
    "prelu": lambda x, alpha: x.where(x >= 0, along(alpha, 1, x) * x),
    "thresholded_relu": lambda x, alpha: x.where(x >= alpha, 0),
    "linear_activation": lambda x, alpha, beta: alpha * x + beta,
    "scaled_tanh": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "sigmoid_hard": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "softplus_parametric": lambda x, alpha, beta: (
        along(alpha, 1, x) * f.softplus(along(beta, 1, x) * x)
    ),
    "gelu": _gelu,
    "softmax": _softmax,
    "cumsum": _cumsum,
    "reduce_argmax": _index_of(torch.argmax),
    "reduce_argmin": _index_of(torch.argmin),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "reduce_sum": _reduction(torch.sum),
    "reduce_prod": _reduction(_product),
    "reduce_log_sum_exp": _reduction(torch.logsumexp),
    "reduce_mean": _reduction(lambda x, *how: x.float().mean(*how)),
    "reduce_l1_norm": _reduction(lambda x, *how: x.abs().sum(*how)),
    "reduce_l2_norm": _reduction(lambda x, *how: x.square().sum(*how).sqrt()),
    "reduce_log_sum": _reduction(lambda x, *how: x.sum(*how).log()),
    "reduce_sum_square": _reduction(lambda x, *how: x.square().sum(*how)),
}
