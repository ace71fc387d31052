"""What the user asks of the outputs."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ettap.errors import EttapError

_OPTIONS = ("atol", "rtol", "metric", "min_score", "max_drop", "evaluate", "samples")


@dataclass(frozen=True)
class Tolerance:
    """The user's own `atol` and `rtol`, as `torch.isclose` reads them."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class Criteria:
    """The user's tolerance, metric and target."""

    tolerance: Tolerance | None = None
    metric: Callable[[Any, Any], Any] | None = None
    min_score: float | None = None
    max_drop: float | None = None
    """Gives `min_score`, once the float model has been scored."""
    evaluate: tuple[Callable[[Any], Any], ...] = ()
    """The user's own loop, and perhaps a second one over held-out data."""
    samples: Any = None
    """What the metric is taken over, in place of the inputs. It can be gone through again."""
    float_score: float | None = None
    max_kl: float | None = None
    """For a language model."""

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Criteria":
        atol, rtol, metric, min_score, max_drop, evaluate, samples = map(options.get, _OPTIONS)
        if any(not isinstance(x, int | float) or not x >= 0 for x in (atol or 0, rtol or 0)):
            raise EttapError(f"atol and rtol are numbers, 0 or more; got {atol!r} and {rtol!r}.")
        loops: Any = tuple(evaluate) if isinstance(evaluate, tuple | list) else (evaluate,)
        if evaluate is None:
            loops = ()
        elif not all(map(callable, loops)) or len(loops) not in (1, 2):
            raise EttapError(
                "evaluate= is a function f(run) -> float; or a pair of them, the second over "
                f"held-out data. Got {evaluate!r}."
            )
        if metric is not None and not callable(metric):
            raise EttapError(
                "metric= is a function f(reference, actual) -> float, such as ettap.metrics.top1; "
                f"got {metric!r}."
            )
        if max_drop is not None and not max_drop >= 0:
            raise EttapError(f"max_drop= is a number, 0 or more; got {max_drop!r}.")
        if isinstance(samples, Iterator | str | os.PathLike):
            raise EttapError(
                "samples= is gone through several times. Give a list, a DataLoader, or a function "
                "that returns an iterator."
            )
        tolerance = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
        if (max_kl := options.get("max_kl")) is not None and not max_kl >= 0:
            raise EttapError(f"max_kl= is a number of nats, 0 or more; got {max_kl!r}.")
        return Criteria(tolerance, metric, min_score, max_drop, loops, samples, max_kl=max_kl)

    @property
    def name(self) -> str:
        """Of what gives the score. The user's own loop is marked, since it may know labels."""
        scorer = self.evaluate[0] if self.evaluate else self.metric
        name = getattr(scorer, "__name__", type(scorer).__name__)
        is_ready_made = getattr(scorer, "__module__", "") == "ettap.eager.scores"
        return name if is_ready_made else f"{'evaluate' if self.evaluate else 'metric'}={name}"

    @property
    def has_a_score(self) -> bool:
        return bool(self.metric or self.evaluate)

    @property
    def has_own_data(self) -> bool:
        return bool(self.evaluate) or self.samples is not None

    @property
    def has_a_target(self) -> bool:
        return self.min_score is not None or self.max_kl is not None

    def fails(self, score: float | None) -> bool:
        return score is not None and self.min_score is not None and not score >= self.min_score
