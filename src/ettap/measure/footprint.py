"""Whether an error that was seen in one value has left its mark in a later one."""

import math
from dataclasses import dataclass

from torch import Tensor

from ettap.eager.metrics import as_real, norm
from ettap.noise import constants


@dataclass(frozen=True)
class Footprint:
    """The mark of an error in a later value. If neither field is true, that value cannot tell."""

    is_present: bool = False
    is_absent: bool = False

    @staticmethod
    def of(*, actual: Tensor, with_error: Tensor | None, without: Tensor | None) -> "Footprint":
        """Hold the runtime's value against two of PyTorch's: with that error, and without."""
        if with_error is None or without is None:
            return Footprint()
        if not actual.shape == with_error.shape == without.shape:
            is_alike = actual.shape == with_error.shape, actual.shape == without.shape
            return Footprint(is_alike == (True, False), is_alike == (False, True))
        got, spoiled, clean = (as_real(x).double() for x in (actual, with_error, without))
        if (marked := spoiled.isfinite() != clean.isfinite()).any():
            is_marked = (got.isfinite() == spoiled.isfinite())[marked]
            return Footprint(bool(is_marked.all()), not is_marked.any())
        effect, error = ((x - clean).where(clean.isfinite(), 0) for x in (spoiled, got))
        if not (size := norm(effect)) or not error.isfinite().all():
            return Footprint()
        share = float((effect / size * error).sum()) / size
        rest = norm(error - share * effect) / size
        chance = constants.CHANCE_SIGMAS * rest / math.sqrt(effect.numel())
        is_whole = constants.MOST_FOLLOWED < share < 1 / constants.MOST_FOLLOWED
        has_leverage = size >= constants.LEAST_LEVERAGE * norm(error - effect)
        return Footprint(
            is_whole and share - chance > constants.LEAST_FOLLOWED,
            has_leverage and share + chance < constants.MOST_FOLLOWED,
        )
