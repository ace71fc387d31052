"""How far one language model's predictions are from another's, token by token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_WORST_KL = 100.0
"""Of a row that is not finite, or has another size."""


@dataclass(frozen=True)
class Divergence:
    """Of each position: the KL divergence in nats, and whether the likeliest token is the same."""

    kl: Tensor
    agrees: Tensor
    certainty: Tensor
    """The reference's own divergence from guessing evenly."""

    @staticmethod
    def of(*, reference: Tensor, actual: Tensor) -> "Divergence":
        """Both hold a row of logits for each position."""
        one = reference.float().log_softmax(-1)
        other = actual.float().log_softmax(-1) if actual.shape == one.shape else one * math.nan

        def from_the_reference(logs: Tensor | float) -> Tensor:
            each = torch.where(one > -math.inf, one.exp() * (one - logs), 0).sum(-1)
            return each.nan_to_num(_WORST_KL).clamp(0, _WORST_KL)

        agrees = (one.argmax(-1) == other.argmax(-1)) & ~other.isnan().any(-1)
        evenly = -math.log(one.shape[-1])
        return Divergence(from_the_reference(other), agrees, from_the_reference(evenly))

    @staticmethod
    def joined(parts: Sequence["Divergence"]) -> "Divergence":
        return Divergence(*map(torch.cat, zip(*(vars(p).values() for p in parts), strict=True)))

    @property
    def mean(self) -> float:
        return float(self.kl.mean())

    @property
    def error(self) -> float:
        """The standard error of `mean`. A single position tells nothing of the others."""
        return float(self.kl.std()) / math.sqrt(len(self.kl)) if len(self.kl) > 1 else self.mean
