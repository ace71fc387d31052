"""Distances between a reference tensor and an actual one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ettap.model.criteria import Tolerance
from ettap.report.types import Error, Mismatch

_MOST_MISMATCHES = 5


def as_real(tensor: Tensor) -> Tensor:
    """In a float type that holds the values exactly, and their differences too."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (
        tensor.double()
        if tensor.dtype.itemsize > 2 and tensor.dtype != torch.float32
        else tensor.float()
    )


def norm(tensor: Tensor) -> float:
    """Squares overflow or vanish in fp32 long before the values do; only then is fp64 paid for."""
    result = float(tensor.square().sum().sqrt())
    return result if 1e-12 < result < 1e18 else float(torch.linalg.vector_norm(tensor.double()))


def is_finite(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return True
    return math.isfinite(value.sum(dtype=torch.float32)) or bool(value.isfinite().all())


def unequal(reference: Tensor, actual: Tensor) -> Tensor:
    """Where the two differ. NaN equals NaN here."""
    return (reference != actual) & ~(reference.isnan() & actual.isnan())


def ratio_in_db(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 20 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def compare(*, reference: Tensor, actual: Tensor) -> Error:
    """Non-finite elements that agree are left out. One that does not makes the error infinite."""
    if reference.shape != actual.shape:
        return Error(-math.inf, math.inf, math.inf, 0.0, 1.0)
    if torch.equal(reference, actual):
        return Error(math.inf, 0.0, 0.0, 1.0, 0.0)
    finite = is_finite(reference) and is_finite(actual)
    differs = reference != actual if finite else unequal(reference, actual)
    share = int(differs.count_nonzero()) / differs.numel()
    expected, got = as_real(reference), as_real(actual)
    if not finite:
        both = reference.isfinite() & actual.isfinite()
        if (differs & ~both).any():
            return Error(-math.inf, math.inf, math.inf, 0.0, share)
        expected, got = expected.where(both, 0), got.where(both, 0)
    gap = (got - expected).abs_()
    signal, size, noise, largest = norm(expected), norm(got), norm(gap), float(gap.max())
    # The law of cosines, which keeps its digits when the two are close.
    bend = (noise**2 - (signal - size) ** 2) / (2 * signal * size) if signal and size else 1.0
    return Error(
        sqnr=ratio_in_db(signal, noise),
        max_abs=largest,
        max_rel=float(gap.div_(expected.abs()).nan_to_num_(0, 0).max()),
        cosine=min(1.0, max(-1.0, 1 - bend)) if noise else 1.0,
        differing=share,
    )


def in_steps(error: Error, step: float | None) -> Error:
    """With its largest error in quantization steps of this size."""
    if step is None or not math.isfinite(error.max_abs):
        return error
    return replace(error, steps=round(error.max_abs / step, 2))


def tensor_pairs(
    reference: Sequence[Any], actual: Sequence[Any]
) -> list[tuple[int, Tensor, Tensor]]:
    """Two lists of outputs side by side, with numbers as tensors and without the Nones."""
    return [
        (index, torch.as_tensor(one), torch.as_tensor(other))
        for index, (one, other) in enumerate(zip(reference, actual, strict=True))
        if isinstance(one, Tensor | int | float) and isinstance(other, Tensor | int | float)
    ]


def same_bits(left: Sequence[Any], right: Sequence[Any]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(-1).view(torch.uint8)

    return all(
        one.shape == other.shape and torch.equal(bits(one), bits(other))
        for _, one, other in tensor_pairs(left, right)
    )


def exceeded(tolerance: Tolerance, *, reference: Tensor, actual: Tensor) -> Tensor:
    """Integers and booleans are compared exactly."""
    if not reference.is_floating_point():
        return reference != actual
    expected, got = reference.double(), actual.double()
    return ~torch.isclose(got, expected, tolerance.rtol, tolerance.atol, equal_nan=True)


def first_mismatches(where: Tensor, *, reference: Tensor, actual: Tensor) -> tuple[Mismatch, ...]:
    indices = [tuple(index) for index in where.nonzero()[:_MOST_MISMATCHES].tolist()]
    return mismatches_at(indices, reference=reference, actual=actual)


def mismatches_at(
    indices: Sequence[tuple[int, ...]], *, reference: Tensor, actual: Tensor
) -> tuple[Mismatch, ...]:
    def number(value: Tensor) -> int | float:
        return float(value.abs() if value.is_complex() else value) if is_float else int(value)

    is_float = reference.is_floating_point() or reference.is_complex()
    return tuple(Mismatch(i, number(reference[i]), number(actual[i])) for i in indices)
