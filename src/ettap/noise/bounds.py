"""Whether an error is within what the perturbed runs show that rounding can do."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ettap.eager.metrics import as_real, is_finite, norm, ratio_in_db
from ettap.noise.constants import (
    CHANCE_SIGMAS,
    CHANNEL_MARGIN,
    ELEMENT_MARGIN,
    LEAST_IN_A_CHANNEL,
)
from ettap.noise.rounding import format_of, unit_of


@dataclass(frozen=True)
class Explanation:
    """How much of an error rounding explains."""

    excess: float
    """The error, as a multiple of the most that rounding explains."""
    noise_floor: float
    unexplained: Tensor | None = None
    """The elements that make the excess more than 1."""


def explain(
    pairs: Callable[[], Iterator[list[Tensor]]],
    *,
    reference: Tensor,
    actual: Tensor,
    float_type: torch.dtype,
    jumps: bool = False,
) -> Explanation:
    """Hold the error against the perturbed results: by element, by channel and as a whole.

    Pairs are drawn only until the error is explained, so a healthy stretch costs a run or two.
    Elements whose reference is not finite are the caller's to judge. Where noise comes in rare
    `jumps`, an element that no run moved may yet move as far as a typical one.
    """
    expected, got = as_real(reference), as_real(actual)
    judged = None if is_finite(expected) else expected.isfinite()

    def distance(tensor: Tensor) -> Tensor:
        gap = (tensor - expected).abs_().nan_to_num_(math.inf, math.inf)
        return gap if judged is None else gap.where(judged, 0)

    finite = expected if judged is None else expected.where(judged, 0)
    signal, error = norm(finite), distance(got)
    bound, allowed, floor = torch.zeros_like(error), 0.0, math.inf
    if reference.is_floating_point() or reference.is_complex():
        # Kernels flush tiny values to zero, and cut a function's tail off where it no longer
        # shows beside the rest of the tensor. A mask's huge values must not raise that level.
        limits = torch.finfo(float_type)
        typical = min(1.0, float(finite.abs().mean()))
        error.sub_(max(limits.tiny, typical * limits.eps / 2)).clamp_(min=0)
        # Where one term makes an element, its perturbation and the result's can always cancel.
        bound = finite.abs().mul_(format_of(float_type).result_units * unit_of(float_type))
    for pair in pairs():
        if any(result.shape != reference.shape for result in pair):
            return Explanation(0.0, -math.inf)  # The very shape hangs on a rounding.
        moved = functools.reduce(torch.maximum, (distance(as_real(result)) for result in pair))
        bound = bound.maximum(moved)
        size = norm(error if is_finite(bound) else error.where(bound.isfinite(), 0))
        allowed = max(allowed, _allowance(moved.nan_to_num_(0, 0)))
        floor, each = ratio_in_db(signal, allowed), _excess(error, bound, jumps)
        excess = max(float(each.max()), size / allowed if allowed else math.inf if size else 0.0)
        if excess <= 1:
            return Explanation(excess, floor)
    beyond = each > 1
    if not beyond.any():
        beyond = error > error.new_tensor(allowed / math.sqrt(error.numel()))
    return Explanation(excess, floor, beyond.any(-1) if reference.is_complex() else beyond)


def _excess(error: Tensor, bound: Tensor, jumps: bool) -> Tensor:
    """One element may be far past its bound by chance; a whole channel cannot be by much."""

    def ratio(size: Tensor, limit: Tensor) -> Tensor:
        return (size / limit).nan_to_num_(0, math.inf)

    doubt = ratio(error, CHANNEL_MARGIN * bound)
    if doubt.max() <= 1:
        return doubt
    least = _typical_jump(bound) if jumps else 0.0
    excess = ratio(error, ELEMENT_MARGIN * bound.clamp(min=least))
    for axis in {1, error.dim() - 1} if error.dim() > 1 else ():
        others = [dim for dim in range(error.dim()) if dim != axis]
        if error.numel() // error.shape[axis] >= LEAST_IN_A_CHANNEL:
            size, limit = (x.square().sum(others, keepdim=True) for x in (error, bound))
            channel = ratio(size, CHANNEL_MARGIN**2 * limit + (ELEMENT_MARGIN * least) ** 2).sqrt()
            excess = excess.maximum(doubt.minimum(channel))
    return excess


def _typical_jump(bound: Tensor) -> float:
    """Weighted by size, so that the many elements which hardly move do not count."""
    finite = bound.nan_to_num(0, 0)
    return float((finite.square().sum() / finite.sum()).nan_to_num(0, 0))


def _allowance(moved: Tensor) -> float:
    """The size of a perturbed run's error, plus what chance adds if few elements carry it."""
    size = norm(moved)
    if size == 0:
        return 0.0
    carriers = norm((moved / size).square_()) ** -2
    return size * (1 + CHANCE_SIGMAS / math.sqrt(carriers))
