"""Judging a program's outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ettap._upstream import pytree
from ettap.devtools.diagnose.explanation import explain
from ettap.devtools.diagnose.metrics import (
    Tolerance,
    as_real,
    compare,
    is_finite,
    same_bits,
    tensor_pairs,
    unequal,
)
from ettap.devtools.diagnose.replay import HALF_DTYPES, Replay
from ettap.devtools.diagnose.rounding import MODEL_UNITS, Rounding, Shaker, coarsest
from ettap.devtools.record.inputs import Call
from ettap.errors import EttapError
from ettap.passes.nodes import is_quantize, is_tensor

Results = Sequence[Sequence[Any]]
"""The outputs of each call."""

SURELY_RIGHT_DB = 100.0
"""Outputs this close are above the noise floor of a single fp32 layer."""
_MOST_PAIRS = 8


@dataclass(frozen=True)
class Criteria:
    """What the user asks of the outputs."""

    tolerance: Tolerance | None
    metric: Callable[[Any, Any], Any] | None
    min_score: float | None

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

    def score(self, structure: Any, *, reference: Results, actual: Results) -> float | None:
        """The metric's worst score. It is shown the outputs in the model's own structure."""
        if self.metric is None:
            return None
        try:
            scores = [
                float(self.metric(*(pytree.tree_unflatten(side, structure) for side in pair)))
                for pair in zip(reference, actual, strict=True)
            ]
        except Exception as error:
            raise EttapError(
                f"The metric failed: {error!r}. It is called as metric(reference, actual) with "
                "the model's outputs, and returns one number."
            ) from error
        return math.nan if any(map(math.isnan, scores)) else min(scores)

    def fails(self, score: float | None) -> bool:
        return score is not None and self.min_score is not None and not score >= self.min_score

    def problems(
        self, score: float | None, *, reference: Results, actual: Results
    ) -> Iterator[str]:
        if self.fails(score):
            yield f"score {score:.6g} on the metric, below the {self.min_score:.6g} that passes"
        if (tolerance := self.tolerance) and any(
            expected.shape != got.shape or tolerance.exceeded(reference=expected, actual=got).any()
            for _, _, expected, got in _pairs(reference, actual)
        ):
            yield f"are outside atol={tolerance.atol:g}, rtol={tolerance.rtol:g}"


class OutputJudge:
    """Says whether some outputs are those of a graph, as far as rounding allows."""

    def __init__(
        self,
        replay: Replay,
        rounding: Rounding,
        calls: Sequence[Call],
        expected: Results,
        *,
        as_a_stretch: bool = False,
    ) -> None:
        """A graph of a few layers can be judged `as_a_stretch`, which is more strictly."""
        self._as_a_stretch = as_a_stretch
        self.expected = expected
        self.is_quantized = any(
            is_quantize(n) for n in replay.operators if n not in replay.constants
        )
        rounding = rounding if as_a_stretch else replace(rounding, units=MODEL_UNITS)
        self._float_type = coarsest(
            rounding.float_type(node, node.meta["val"].dtype)
            for node in replay.operators
            if is_tensor(node) and node.meta["val"].is_floating_point()
        )
        self.is_coarse = self.is_quantized or self._float_type in HALF_DTYPES
        self.half_the_digits = -10 * math.log10(torch.finfo(self._float_type).eps / 2)

        @cache
        def shaken(seed: int, sign: int) -> Results:
            shaker = Shaker(rounding, seed, sign)
            return replay.results(calls, lambda _, node, values: shaker.evaluate(node, values))

        self._shaken = shaken

    def problem(
        self, actual: Results, *, even_if_quantized: bool = False, is_expected: bool = False
    ) -> str | None:
        """Why the outputs are wrong, if they are.

        A quantized model's distance says little, since one flipped rounding flips more in every
        later layer; by default only its non-finite outputs count. If a problem `is_expected`, since
        a layer is known to be wrong, rounding gets only one try at explaining it.
        """
        pairs = list(_pairs(self.expected, actual))
        for _, _, expected, got in pairs:
            if expected.shape != got.shape:
                return f"have shape {list(got.shape)} in place of {list(expected.shape)}"
            if not is_finite(got) and (expected.isfinite() & ~got.isfinite()).any():
                return "hold NaN or Inf where PyTorch's are finite"
            if not is_finite(expected) and (expected.isinf() & unequal(expected, got)).any():
                return "lack an infinity that PyTorch's have"
        if self.is_quantized and not even_if_quantized:
            return None
        if all(
            self._is_explained(*pair, tries=1 if is_expected else _MOST_PAIRS) for pair in pairs
        ):
            return None
        return "are further from PyTorch's than their precision explains"

    def noise(self, call: int, index: int) -> float:
        """How far rounding may move an element of this output."""
        expected = as_real(torch.as_tensor(self.expected[call][index]))
        runs = (as_real(torch.as_tensor(self._shaken(0, sign)[call][index])) for sign in (1, -1))
        return max(float((run - expected).nan_to_num(0, 0, 0).abs().max()) for run in runs)

    def _is_explained(
        self, call: int, index: int, expected: Tensor, got: Tensor, tries: int
    ) -> bool:
        enough = (
            self.half_the_digits
            if expected.is_floating_point() and not self._as_a_stretch
            else math.inf
        )
        if compare(reference=expected, actual=got).sqnr >= enough:
            return True

        def pairs() -> Iterator[list[Tensor]]:
            for seed in range(tries):
                yield [torch.as_tensor(self._shaken(seed, sign)[call][index]) for sign in (1, -1)]

        found = explain(pairs, reference=expected, actual=got, float_type=self._float_type)
        return found.unexplained is None


def worst_sqnr(*, reference: Results, actual: Results) -> float:
    errors = (
        compare(reference=one, actual=other) for _, _, one, other in _pairs(reference, actual)
    )
    return min((error.sqnr for error in errors), default=math.inf)


def same_results(left: Results, right: Results) -> bool:
    return all(map(same_bits, left, right))


def _pairs(reference: Results, actual: Results) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    for call, (expected, got) in enumerate(zip(reference, actual, strict=True)):
        yield from ((call, *pair) for pair in tensor_pairs(expected, got))
