"""What rounding can explain.

A stretch is run again with every operator's inputs and results perturbed by a few units in the last
place. How far that moves each element of the result is how far rounding may move it, so
cancellation, ties and steep functions widen the bound just where they occur. Runs come in pairs
with opposite signs, so that a value near a tie always crosses it.
"""

import functools
import math
import random
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap._upstream import pytree
from ettap.eager.interpreter import HALF_DTYPES, evaluate
from ettap.eager.metrics import as_real, is_finite
from ettap.noise import constants
from ettap.noise.operators import (
    is_approximated,
    is_exact,
    is_periodic,
    is_plain_sum,
    softmax_axis,
    spirv_error,
    terms_of,
)
from ettap.noise.rounding import Rounding, format_of, row_steps, unit_of
from ettap.noise.tables import interpolation_error
from ettap.passes.graph.nodes import (
    arguments_of,
    chooses_qparams,
    first_input,
    is_dequantize,
    is_dynamic_quantization,
    is_getitem,
    is_quantize,
    is_tensor,
    op_name,
)
from ettap.passes.graph.qparams import is_static, step_of
from ettap.passes.graph.stretches import CONVOLUTIONS, is_product

_STEPPED = (torch.int8, torch.int16)
_POOL_PERIOD = 1_000_003  # A prime, so that it falls in step with no shape.
_ZERO_POINT = 128


class Perturbation:
    """One perturbed run. The same seed with the other sign moves every element the other way."""

    def __init__(self, rounding: Rounding, seed: int, sign: int) -> None:
        self._rounding = rounding
        self._random = random.Random(seed)
        self._sign = sign
        self._seed = seed

    def evaluate(self, node: Node, values: Mapping[Node, Any]) -> Any:
        rounding, arithmetic = self._rounding, self._rounding.of(node)
        if is_getitem(node) or chooses_qparams(node):
            return evaluate(node, values)
        if arithmetic.weight_bits:
            weights = (n for n in node.all_input_nodes if n in rounding.constants)
            moved = {n: self._compressed(values[n], arithmetic.weight_bits) for n in weights}
            values = ChainMap(moved, values)  # type: ignore[arg-type]
        if is_exact(node):  # But it is cast, if the backend has another type than the graph.
            result = evaluate(node, values)
            return self._rounded(node, result, units=1) if arithmetic.dtype else result
        if is_dynamic_quantization(node):
            return self._dynamic(node, values)
        if is_quantize(node) and node in rounding.constants:
            return self._quantized_weight(node, values)

        if arithmetic.integer_slack and is_tensor(node) and node.meta["val"].dtype in _STEPPED:
            return self._a_step_off(evaluate(node, values), arithmetic.integer_slack)

        terms = terms_of(node, values)
        inputs = {s: self._operand(node, s, values, terms) for s in node.all_input_nodes}
        result = rounding.evaluate(node, inputs | _rounded_bias(node, values))
        if self._seed % 2 and rounding.flushes(node):
            result = self._with_flushing(node, ChainMap(inputs, values), result, terms)  # type: ignore[arg-type]
        if arithmetic.has_spirv_functions and rounding.is_fp16(node):
            gap = spirv_error(node, values, result)
            result = result if gap is None else self._moved(result, gap)
        if op_name(node) in arithmetic.interpolated:
            gap = interpolation_error(node, values, result)
            result = result if gap is None else self._moved(result, gap)
        if op_name(node) in arithmetic.integer_gates and is_dequantize(gated := first_input(node)):
            result = self._moved(result, values[gated].abs() * step_of(gated, values) / 6)
        least = None
        if is_approximated(node) and result.is_floating_point():
            least = as_real(values[first_input(node)]).abs().clamp(max=1)
            if error := arithmetic.approximation:
                is_half = rounding.float_type(node, result.dtype) in HALF_DTYPES
                periodic = max(error, constants.HALF_SINE_ERROR * is_half)
                result = self._moved(result, periodic if is_periodic(node) else least * error)
        elif is_product(node) and result.is_floating_point():
            result = self._drifted(node, values, result, terms)
            if arithmetic.int16_sum_unit and (unit := _unit_of_sum(node, values)) is not None:
                result = self._moved(result, unit * arithmetic.int16_sum_unit)
        elif (axis := softmax_axis(node)) is not None and result.numel():
            result = self._moved(result, self._flushed(node, result, axis))
        elif is_dequantize(node):  # The zero point may be subtracted after the scaling.
            least = torch.as_tensor(step_of(node, values) * _ZERO_POINT)
        return self._rounded(node, result, terms=terms, least=least)

    def _a_step_off(self, integers: Tensor, steps: int) -> Tensor:
        limits = torch.iinfo(integers.dtype)
        return self._moved(integers.float(), steps).clamp(limits.min, limits.max).to(integers.dtype)

    def _operand(self, node: Node, source: Node, values: Mapping[Node, Any], terms: int) -> Any:
        value = values[source]
        if is_product(node) and source in self._rounding.constants and value.dim() > 1:
            return value  # Perturbing one factor is as good as perturbing both.
        if (axis := softmax_axis(node)) is not None and value.numel():
            value = value - value.amax(axis, keepdim=True)  # As every kernel does first.
        # Each addition rounds a partial sum. If the sum is the result, its terms stand for those.
        value = self._rounded(node, value, terms=terms if is_plain_sum(node) else 1, operand=True)
        if is_quantize(node) and source is first_input(node):
            slack = self._rounding.of(node).requantize_slack
            value = self._across_ties(value, values[source], step_of(node, values), slack)
        return value

    def _with_flushing(self, node: Node, inputs: Any, result: Any, terms: int) -> Any:
        """It makes no Inf, which would explain any value. Those are judged by their cause."""
        flushed = self._rounding.evaluate_flushing(node, inputs)
        flushed = pytree.tree_map(lambda new, old: new.where(new.isfinite(), old), flushed, result)
        if is_approximated(node):
            return self._moved(flushed, constants.FP16_TINY * constants.INNER_FLUSH)
        if terms == 1 or not isinstance(flushed, Tensor):
            return flushed
        # A sum's random walk comes near zero about √n times, and is flushed there.
        return self._moved(flushed, constants.FP16_TINY * terms**0.25)

    def _drifted(self, node: Node, values: Mapping[Node, Any], result: Tensor, terms: int) -> Any:
        """A narrow sum drifts as far as its terms do not cancel.

        That share counts twice: for the size of the sum beside a term, and for the errors' signs.
        """
        dtype = self._rounding.float_type(node, result.dtype)
        is_short = terms * constants.NARROW_SUM_DRIFT <= math.sqrt(terms)
        if is_short or dtype not in HALF_DTYPES or not self._rounding.sums_narrowly(node, dtype):
            return result
        given = {source: values[source] for source in node.all_input_nodes}
        sizes = {n: as_real(x).abs() if isinstance(x, Tensor) else x for n, x in given.items()}
        share = (as_real(result) / evaluate(node, sizes)).abs_().nan_to_num_(0, 0).clamp_(max=1)
        drift = share.square_() * (terms * constants.NARROW_SUM_DRIFT * unit_of(dtype))
        return self._moved(result, as_real(result) * drift.clamp_(max=1))

    def _compressed(self, weight: Any, bits: int) -> Any:
        """The scales are the converter's own. At most, one spans the whole tensor."""
        if not (isinstance(weight, Tensor) and weight.is_floating_point() and weight.dim() > 1):
            return weight
        step = 2 * float(weight.abs().max()) / (2**bits - 1) if weight.numel() else 0.0
        return self._moved(weight, step * constants.OWN_SCALE_STEPS)

    def _flushed(self, node: Node, result: Tensor, axis: int) -> Tensor:
        """How far a softmax moves if its sum lacks the terms that underflow: many, in fp16."""
        is_log = "log" in op_name(node)
        shares = as_real(result).exp() if is_log else as_real(result)
        tiny = torch.finfo(self._rounding.float_type(node, result.dtype)).tiny
        lost = shares.where(shares < shares.amax(axis, keepdim=True) * tiny, 0).sum(axis, True)
        return lost if is_log else shares * lost

    def _dynamic(self, node: Node, values: Mapping[Node, Any]) -> Any:
        if not is_dequantize(node):
            return evaluate(node, values)
        quantize = first_input(node)
        source = first_input(quantize) if is_quantize(quantize) else None
        scales = self._rounding.of(node).dynamic_scales
        if scales == "own" or source is None or source not in values:
            steps = step_of(node, values) * constants.OWN_SCALE_STEPS
            return self._moved(evaluate(node, values), steps)
        given = values[source]
        step = row_steps(node, given)[0] if scales == "row" else step_of(node, values)
        moved = self._rounded(node, given, operand=True)
        own = ChainMap({source: self._across_ties(moved, given, step, constants.DYNAMIC_SLACK)})
        own.maps.append(values)  # type: ignore[arg-type]
        own[quantize] = evaluate(quantize, own)
        return self._rounded(node, self._rounding.evaluate(node, own))

    def _across_ties(self, value: Tensor, exact: Tensor, step: Any, slack: float) -> Tensor:
        """Equal values are rounded alike, so a photograph's flat regions err all in one way."""
        bins = (as_real(exact) / step).mul(constants.BINS_IN_A_STEP).nan_to_num_(0, 0, 0)
        pool = _sign_pool()[self._random.randrange(_POOL_PERIOD) :]
        signs = pool.take(bins.remainder_(_POOL_PERIOD).long())
        return self._moved(value, step * slack, signs=signs)

    def _quantized_weight(self, node: Node, values: Mapping[Node, Any]) -> Any:
        """The first pair rounds every tie the other way, and the later ones a random half.

        Both runs of a pair round alike, so that a tie meets both signs.
        """
        own, source = evaluate(node, values), first_input(node)
        if not self._rounding.of(node).quantizes_weights:
            return own
        weight = as_real(values[source])
        nudge = weight.abs().max() * constants.WEIGHT_TIE_UNITS * unit_of(torch.float32)
        down, up = (evaluate(node, {**values, source: weight + by}) for by in (-nudge, nudge))
        other = down.where(own == up, up)
        if not self._seed:
            return other
        return other.where(_signs(random.Random(f"{self._seed} {node.name}"), own) > 0, own)

    def _rounded(self, node: Node, value: Any, *, least: Tensor | None = None, **how: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._rounded(node, item, **how) for item in value]
        if isinstance(value, Tensor) and value.is_complex():
            parts = self._rounded(node, torch.view_as_real(value.resolve_conj()), **how)
            return torch.view_as_complex(parts.contiguous())
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        size = as_real(value)  # Its sign is as good as any.
        size = size if least is None else size.abs().maximum(least)
        return self._moved(value, size, self._share(node, value.dtype, **how))

    def _share(
        self, node: Node, dtype: torch.dtype, terms: int = 1, operand: bool = False, units: int = 0
    ) -> float:
        dtype = self._rounding.float_type(node, dtype)
        limits, unit = format_of(dtype), unit_of(dtype)
        units = units or (limits.operand_units if operand else limits.result_units)
        if self._rounding.is_whole_model:
            units = min(units, limits.model_units)
        # A sum of n terms is rounded n times, and the errors add up like a random walk.
        roundings = math.sqrt(terms)
        if not self._rounding.sums_narrowly(node, dtype):
            roundings *= min(1, unit_of(torch.float32) / unit)
        elif dtype in HALF_DTYPES and not operand and not is_product(node):
            roundings = max(roundings, terms * constants.NARROW_SUM_DRIFT)
        return min(1.0, max(units, roundings) * unit)

    def _moved(
        self, value: Tensor, distance: Tensor | float, share: float = 1, signs: Tensor | None = None
    ) -> Tensor:
        signs, real = _signs(self._random, value) if signs is None else signs, as_real(value)
        distance = torch.as_tensor(distance, dtype=real.dtype)
        moved = torch.addcmul(real, signs, distance, value=share * self._sign).to(value.dtype)
        if is_finite(moved):
            return moved
        largest = torch.finfo(value.dtype).max  # It must not make or unmake an infinity.
        return moved.clamp_(-largest, largest).where(value.isfinite(), value)


def _rounded_bias(node: Node, values: Mapping[Node, Any]) -> dict[Node, Tensor]:
    """An integer kernel rounds a float bias to the unit of its sum, which may be coarse."""
    given = node.all_input_nodes
    if not (is_product(node) and len(given) == 3) or is_dequantize(bias := given[2]):
        return {}
    if not all(is_static(n) and all(x in values for x in n.all_input_nodes) for n in given[:2]):
        return {}
    of_the_input, of_the_weight = (torch.as_tensor(step_of(n, values)) for n in given[:2])
    unit = (of_the_input.max() * of_the_weight).flatten()
    if arguments_of(node).get("bias") is not bias or len(unit) not in (1, len(values[bias])):
        return {}
    return {bias: ((values[bias] / unit).round() * unit).to(values[bias].dtype)}


def _unit_of_sum(product: Node, values: Mapping[Node, Any]) -> Tensor | float | None:
    """The input's step times the weight's, if the first has 16 bits and both are quantized."""
    given, weight = product.args[:2]
    if not (isinstance(given, Node) and isinstance(weight, Node)):
        return None
    if not (is_dequantize(given) and is_dequantize(weight)):
        return None
    grid, is_known = arguments_of(given), all(n in values for n in weight.all_input_nodes)
    if not (is_known and grid.get("quant_max") == 2**16 - 1 and isinstance(grid["scale"], float)):
        return None
    unit = grid["scale"] * step_of(weight, values)
    if not isinstance(unit, Tensor):
        return unit
    shape = product.meta["val"].shape
    after = len(shape) - 2 if op_name(product) in CONVOLUTIONS else 0
    return unit.reshape(-1, *[1] * after) if unit.numel() == shape[-1 - after] else unit.max()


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
