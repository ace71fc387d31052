"""What the user asks of the outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ettap.errors import EttapError


@dataclass(frozen=True)
class Tolerance:
    """The user's own `atol` and `rtol`, as `torch.isclose` reads them."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class Criteria:
    tolerance: Tolerance | None = None
    metric: Callable[[Any, Any], Any] | None = None
    min_score: float | None = None

    @staticmethod
    def of(
        atol: float | None, rtol: float | None, metric: Any, min_score: float | None
    ) -> "Criteria":
        if any(not isinstance(x, int | float) or not x >= 0 for x in (atol or 0, rtol or 0)):
            raise EttapError(f"atol and rtol are numbers, 0 or more; got {atol!r} and {rtol!r}.")
        if (min_score is not None or metric is not None) and not callable(metric):
            raise EttapError(
                "min_score= needs a metric=: a function f(reference, actual) -> float."
            )
        given = atol is not None or rtol is not None
        return Criteria(Tolerance(atol or 0.0, rtol or 0.0) if given else None, metric, min_score)

    def fails(self, score: float | None) -> bool:
        return score is not None and self.min_score is not None and not score >= self.min_score
