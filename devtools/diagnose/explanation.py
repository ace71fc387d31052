"""Whether an error is within what the shaken runs show that rounding can do."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ettap.devtools.diagnose.metrics import as_real, is_finite, norm, ratio_in_db
from ettap.devtools.diagnose.rounding import LAYER_UNITS

_ELEMENT_MARGIN = 4
_CHANNEL_MARGIN, _LEAST_IN_A_CHANNEL = 1.5, 16


@dataclass(frozen=True)
class Explanation:
    unexplained: Tensor | None
    """The elements that rounding does not explain; None if it explains the whole tensor."""
    noise_floor: float


def explain(
    pairs: Callable[[], Iterator[list[Tensor]]],
    *,
    reference: Tensor,
    actual: Tensor,
    float_type: torch.dtype,
    jumps: bool = False,
) -> Explanation:
    """Hold the error against the shaken results: by element, by channel and as a whole.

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
        # Where one term makes an element, its shake and the result's can cancel in every run.
        bound = finite.abs().mul_(LAYER_UNITS.get(float_type, 1) * limits.eps / 2)
    for pair in pairs():
        if any(result.shape != reference.shape for result in pair):
            return Explanation(None, -math.inf)  # The very shape hangs on a rounding.
        moved = functools.reduce(torch.maximum, (distance(as_real(result)) for result in pair))
        bound = bound.maximum(moved)
        stable = error if is_finite(bound) else error.where(bound.isfinite(), 0)
        allowed = max(allowed, _allowance(moved.nan_to_num_(0, 0)))
        floor = ratio_in_db(signal, allowed)
        beyond = _beyond(error, bound, jumps)
        if norm(stable) <= allowed and not beyond.any():
            return Explanation(None, floor)
    beyond = (
        beyond if beyond.any() else error > error.new_tensor(allowed / math.sqrt(error.numel()))
    )
    return Explanation(beyond.any(-1) if reference.is_complex() else beyond, floor)


def _beyond(error: Tensor, bound: Tensor, jumps: bool) -> Tensor:
    """One element may be far past its bound by chance; a whole channel cannot be by much."""
    doubtful = error > _CHANNEL_MARGIN * bound
    if not doubtful.any():
        return doubtful
    least = _typical_jump(bound) if jumps else 0.0
    beyond = error > _ELEMENT_MARGIN * bound.clamp(min=least)
    for axis in {1, error.dim() - 1} if error.dim() > 1 else ():
        others = [dim for dim in range(error.dim()) if dim != axis]
        if error.numel() // error.shape[axis] >= _LEAST_IN_A_CHANNEL:
            size, limit = (x.square().sum(others, keepdim=True) for x in (error, bound))
            beyond |= doubtful & (
                size > _CHANNEL_MARGIN**2 * limit + (_ELEMENT_MARGIN * least) ** 2
            )
    return beyond


def _typical_jump(bound: Tensor) -> float:
    """Weighted by size, so that the many elements which hardly move do not count."""
    finite = bound.nan_to_num(0, 0)
    return float((finite.square().sum() / finite.sum()).nan_to_num(0, 0))


def _allowance(moved: Tensor) -> float:
    """The size of a shaken run's error, plus what chance adds if few elements carry it."""
    size = norm(moved)
    if size == 0:
        return 0.0
    carriers = norm((moved / size).square_()) ** -2
    return size * (1 + 3 / math.sqrt(carriers))
