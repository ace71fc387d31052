"""What rounding can explain.

A stretch is run again with every operator's inputs and results shaken by a few units in the last
place of its precision. How far that moves each element of the result is how far rounding may move
it. Cancellation, ties and steep functions widen the bound just where they occur, so no threshold
has to be tuned. Runs come in pairs with opposite signs, so that a value near a tie always crosses.
"""

import functools
import math
import random
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.backends import Arithmetic
from ettap.devtools.diagnose.metrics import as_real, is_finite
from ettap.devtools.diagnose.quantized import step_of
from ettap.devtools.diagnose.replay import evaluate
from ettap.passes.fusion import is_no_op
from ettap.passes.nodes import (
    chooses_qparams,
    first_input,
    is_dequantize,
    is_dynamic_quantization,
    is_getitem,
    is_quantize,
    op_name,
)
from ettap.passes.stretches import is_move, is_product

# How hard to shake, in units of rounding. fp32 can afford room for fast approximations of exp, erf
# and the like; in half precision those are computed in fp32, and are no worse than one rounding.
LAYER_UNITS = {torch.float64: 4096, torch.float32: 256, torch.float16: 4, torch.bfloat16: 3}
# Over a whole model no kernel is at its worst all the time.
MODEL_UNITS = {**LAYER_UNITS, torch.float32: 16}

_POOL_PERIOD = 1_000_003  # A prime, so that it falls in step with no shape.
# Rounding to a step errs by 0.29 steps (RMS); a backend that picks its own scale does so afresh.
_DYNAMIC_STEPS = 0.6
_BINS_IN_A_STEP = 64
_WEIGHT_TIE = 4 * torch.finfo(torch.float32).eps

_EXACT = {"cat", "slice_copy", "select_copy", "split_with_sizes_copy", "embedding", "relu"}
# Their error is a share of 1 or of the input, not of a result that may be nearly 0.
_APPROXIMATED = {"gelu", "sigmoid", "silu", "tanh", "elu", "erf", "sin", "cos", "hardswish"}
_ALONG_A_ROW = ("softmax", "layer_norm", "group_norm", "cumsum", "attention")


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


@dataclass(frozen=True)
class Rounding:
    """The rounding of one program."""

    arithmetic: Mapping[Node, Arithmetic]
    constants: Set[Node]
    units: Mapping[torch.dtype, int]

    def of(self, node: Node) -> Arithmetic:
        return self.arithmetic.get(node, Arithmetic(requantize_slack=0.125))

    def float_type(self, node: Node, dtype: torch.dtype) -> torch.dtype:
        """The type in which `node` handles a tensor of `dtype`."""
        name = self.of(node).dtype
        chosen: torch.dtype = getattr(torch, name) if name else dtype
        return coarsest([chosen, dtype])


class Shaker:
    """One shaken run. The same seed with the other sign moves every element the other way."""

    def __init__(self, rounding: Rounding, seed: int, sign: int) -> None:
        self._rounding = rounding
        self._random = random.Random(seed)
        self._sign = sign
        self._seed = seed

    def evaluate(self, node: Node, values: Mapping[Node, Any]) -> Any:
        arithmetic = self._rounding.of(node)
        exact = is_move(node) or is_no_op(node) or op_name(node) in _EXACT
        if is_getitem(node) or chooses_qparams(node) or (exact and not arithmetic.dtype):
            return evaluate(node, values.__getitem__)
        if is_dynamic_quantization(node):
            result = evaluate(node, values.__getitem__)
            if is_dequantize(node):
                return self._moved(result, step_of(node, values) * _DYNAMIC_STEPS)
            return result
        if is_quantize(node) and node in self._rounding.constants:
            return self._quantized_weight(node, values)

        terms = _terms(node, values)
        inputs = {}
        for source in node.all_input_nodes:
            value = values[source]
            # In a product, shaking one factor is as good as shaking both.
            is_weight = source in self._rounding.constants and getattr(value, "ndim", 0) > 1
            if is_quantize(node) and source is first_input(node):
                step = step_of(node, values)
                signs = self._signs_by_value(as_real(value) / step)
                value = self._rounded(node, value, terms)
                value = self._moved(value, step * arithmetic.requantize_slack, signs=signs)
            elif not (is_weight and is_product(node)):
                value = self._rounded(node, value, terms)
            inputs[source] = value
        result = evaluate(node, inputs.__getitem__)
        if op_name(node) in _APPROXIMATED and result.is_floating_point():
            least = as_real(values[first_input(node)]).abs().clamp(max=1)
            if arithmetic.approximation:
                result = self._moved(result, least * arithmetic.approximation)
            return self._rounded(node, result, terms, least)
        if is_dequantize(node):  # The zero point may be subtracted after the scaling.
            least = torch.as_tensor(step_of(node, values) * 128)
            return self._rounded(node, result, terms, least)
        if isinstance(result, list | tuple):
            return [self._rounded(node, item, terms) for item in result]
        return self._rounded(node, result, terms)

    def _quantized_weight(self, node: Node, values: Mapping[Node, Any]) -> Any:
        """The first pair rounds every tie the other way, and the later ones a random half.

        Both runs of a pair round alike, so that a tie meets both signs.
        """
        source = first_input(node)
        weight = as_real(values[source])
        nudge = weight.abs().max() * _WEIGHT_TIE

        def rounded(tensor: Tensor) -> Any:
            return evaluate(node, lambda n: tensor if n is source else values[n])

        own, down, up = map(rounded, (values[source], weight - nudge, weight + nudge))
        other = down.where(own == up, up)
        if not self._seed:
            return other
        return other.where(_signs(random.Random(f"{self._seed} {node.name}"), own) > 0, own)

    def _rounded(self, node: Node, value: Any, terms: int, least: Tensor | None = None) -> Any:
        if isinstance(value, Tensor) and value.is_complex():
            parts = self._rounded(node, torch.view_as_real(value.resolve_conj()), terms)
            return torch.view_as_complex(parts.contiguous())
        if not isinstance(value, Tensor) or value.dtype not in self._rounding.units:
            return value
        dtype = self._rounding.float_type(node, value.dtype)
        unit = torch.finfo(dtype).eps / 2
        wide = self._rounding.of(node).wide_products and is_product(node)
        # A sum of n terms is rounded n times, and the errors add up like a random walk.
        sum_unit = min(unit, torch.finfo(torch.float32).eps / 2) if wide else unit
        share = max(self._rounding.units[dtype] * unit, sum_unit * math.sqrt(terms))
        size = as_real(value)  # Its sign is as good as any.
        return self._moved(value, size if least is None else size.abs().maximum(least), share)

    def _signs_by_value(self, steps: Tensor) -> Tensor:
        """Equal values are rounded alike, so a photograph's flat regions err all in one way."""
        bins = steps.mul(_BINS_IN_A_STEP).nan_to_num_(0, 0, 0).remainder_(_POOL_PERIOD).long()
        return _sign_pool()[self._random.randrange(_POOL_PERIOD) :].take(bins)

    def _moved(
        self, value: Tensor, distance: Tensor | float, share: float = 1, signs: Tensor | None = None
    ) -> Tensor:
        signs, real = _signs(self._random, value) if signs is None else signs, as_real(value)
        distance = torch.as_tensor(distance, dtype=real.dtype)
        moved = torch.addcmul(real, signs, distance, value=share * self._sign).to(value.dtype)
        if is_finite(moved):
            return moved
        largest = torch.finfo(value.dtype).max  # Shaking must not make or unmake an infinity.
        return moved.clamp_(-largest, largest).where(value.isfinite(), value)


def _signs(source: random.Random, like: Tensor) -> Tensor:
    start, pool = source.randrange(_POOL_PERIOD), _sign_pool()
    if like.numel() > _POOL_PERIOD:
        pool = pool[:_POOL_PERIOD].repeat(like.numel() // _POOL_PERIOD + 2)
    return pool[start : start + like.numel()].view(like.shape)


@functools.cache
def _sign_pool() -> Tensor:
    """Random signs, twice over. Drawing new ones for each tensor would take most of the time."""
    signs = torch.randint(2, [_POOL_PERIOD], generator=torch.Generator().manual_seed(0))
    return (2.0 * signs - 1).float().repeat(2)


def _terms(node: Node, values: Mapping[Node, Any]) -> int:
    """How many terms the longest sum inside an operator has."""
    tensors = [values[n] for n in node.all_input_nodes if isinstance(values[n], Tensor)]
    if not tensors or not tensors[0].numel() or not tensors[0].dim():
        return 1
    name = op_name(node)
    if name.startswith("conv") and len(tensors) > 1:
        return int(tensors[1].numel() // min(tensors[1].shape[0], *_channels(node)))
    if is_product(node):
        return int(tensors[-2 if name == "addmm" else 0].shape[-1])
    if any(part in name for part in _ALONG_A_ROW):
        return int(max(tensors[0].shape))
    if name == "avg_pool2d":
        kernel: Any = node.args[1]
        return int(kernel[0] * kernel[-1])
    result = node.meta.get("val")
    is_reduction = any(part in name for part in ("sum", "mean", "var", "std", "avg_pool", "norm"))
    if is_reduction and isinstance(result, Tensor):
        sizes = [size for size in result.shape if isinstance(size, int)]
        return int(max(1, tensors[0].numel() // max(1, math.prod(sizes))))
    return 1


def _channels(node: Node) -> list[int]:
    """A convolution's output channels: a transposed one's weight does not start with them."""
    return [size for size in node.meta["val"].shape[1:2] if isinstance(size, int)] or [2**62]
