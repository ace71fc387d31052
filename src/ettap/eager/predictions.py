"""A classifier's output, read as class ids, probabilities or logits."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

Reading = Literal["one-hot", "ids", "probabilities", "logits"]
READINGS: tuple[Reading, ...] = get_args(Reading)
"""Values that fit several are taken for the first: logits seldom look like the others."""
CLASSES_ONLY = ("one-hot", "ids")
"""These say which class it is, and not how likely."""

_SUM_SLACK = 0.01
"""How far from 1 probabilities may sum, once they are rounded to bf16."""
_LEAST_PROBABILITY = 1e-6
"""Quantization rounds small ones to 0, where the divergence would be infinite."""


def classes_last(output: Tensor) -> Tensor:
    """The classes are last already, but in a map of four dimensions they are the channels."""
    return output.movedim(1, -1) if output.dim() == 4 else torch.atleast_1d(output)


def readings_of(reference: Tensor, actual: Tensor) -> list[Reading]:
    """What these values may be. Any floats may be logits."""
    is_single = reference.shape[-1] == 1
    sums_to_one = bool(((reference.float().sum(-1) - 1).abs() <= _SUM_SLACK).all())
    are_shares = bool(((reference >= 0) & (reference <= 1)).all())
    if not reference.is_floating_point():
        is_one_hot = are_shares and sums_to_one and not is_single and reference.dim() > 1
        return ["one-hot", "ids"] if is_one_hot else ["ids"]
    are_counts = all(bool(((x >= 0) & (x == x.floor())).all()) for x in (reference, actual))
    fits = (False, is_single and are_counts, are_shares and (is_single or sums_to_one), True)
    return [reading for reading, does in zip(READINGS, fits, strict=True) if does]


def agreement(reading: Reading, reference: Tensor, actual: Tensor) -> float:
    """The share of predictions that name the same class."""
    if reading == "ids":
        return float((reference == actual).double().mean())
    if reference.shape[-1] > 1:
        agree = reference.float().argmax(-1) == actual.float().argmax(-1)
    else:
        agree = ((reference >= 0) == (actual >= 0)).squeeze(-1)
        if reading == "probabilities":
            agree &= ((reference >= 0.5) == (actual >= 0.5)).squeeze(-1)
    return float((agree & ~actual.isnan().any(-1)).double().mean())


def closeness(reading: Reading, reference: Tensor, actual: Tensor) -> float:
    """Minus the mean KL divergence. Class ids have none."""
    if reading in CLASSES_ONLY:
        return math.nan
    one, other = (_logits(reading, x.float()).log_softmax(-1) for x in (reference, actual))
    return -float(torch.where(one > -torch.inf, one.exp() * (one - other), 0).sum(-1).mean())


def _logits(reading: Reading, output: Tensor) -> Tensor:
    """A binary classifier's single value gets that of the other class beside it."""
    if output.shape[-1] == 1:
        other = 1 - output if reading == "probabilities" else torch.zeros_like(output)
        output = torch.cat([other, output], -1)
    return output.clamp(min=_LEAST_PROBABILITY).log() if reading == "probabilities" else output
