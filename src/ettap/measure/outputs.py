"""Whole outputs, held against those of a graph in PyTorch."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ettap.eager.interpreter import Interpreter
from ettap.eager.metrics import (
    as_real,
    compare,
    exceeded,
    is_finite,
    norm,
    ratio_in_db,
    same_bits,
    tensor_pairs,
    unequal,
)
from ettap.etrecord.inputs import Call
from ettap.measure.evidence import Check, Comparison
from ettap.measure.scoring import Score, score_by
from ettap.model.criteria import Criteria
from ettap.noise import constants
from ettap.noise.bounds import explain
from ettap.noise.perturb import Perturbation
from ettap.noise.rounding import Rounding, coarsest, format_of
from ettap.passes.graph.nodes import is_quantize, is_tensor

Results = Sequence[Sequence[Any]]
"""The outputs of each call."""

_ENOUGH_DB = constants.FORMATS["float32"].half_the_digits_db


class ExpectedOutputs:
    """A graph's outputs, and how far rounding may move them."""

    def __init__(
        self,
        graph: Interpreter,
        calls: Sequence[Call],
        rounding: Rounding | None = None,
        values: Results | None = None,
        *,
        is_whole_model: bool = True,
    ) -> None:
        """The default `rounding` is PyTorch's own. A few layers can be held to it more strictly."""
        rounding = rounding or Rounding({}, graph.constants)
        rounding = rounding.against_the_graph(is_whole_model=is_whole_model)
        self.graph, self.calls = graph, calls
        self.values = graph.results(calls) if values is None else values
        self.is_quantized = rounding.compresses_weights or any(
            is_quantize(node) for node in graph.operators if node not in graph.constants
        )
        self._enough = _ENOUGH_DB if is_whole_model else math.inf
        self._float_type = coarsest(
            rounding.float_type(node, node.meta["val"].dtype)
            for node in graph.operators
            if is_tensor(node) and node.meta["val"].is_floating_point()
        )
        self.format = format_of(self._float_type)

        @cache
        def perturbed(seed: int, sign: int) -> Results:
            step = Perturbation(rounding, seed, sign).evaluate
            return graph.results(calls, lambda _, node, values: step(node, values))

        self._perturbed = perturbed

    def compare(self, check: Check, actual: Results) -> Comparison:
        """Where the outputs are all that is known: rounding excuses only so much."""
        sqnr, problem = worst_sqnr(reference=self.values, actual=actual), self.problem(actual)
        most = constants.MOST_QUANTIZED_LOSS if self.is_quantized else constants.MOST_FLOAT_LOSS
        return Comparison(check, sqnr, (problem,) if problem else (), 10 ** (-sqnr / 20) <= most)

    def compare_measured(self, actual: Results, *, has_fault: bool) -> Comparison:
        """Where every stretch was measured, so that only an error which has grown is news.

        A quantized model's distance says little, since one flipped rounding flips more in every
        later layer. With a known fault, rounding gets one try at explaining the outputs.
        """
        enough = -math.inf if self.is_quantized else self.format.half_the_digits_db
        problem = self.problem(actual, enough, 1 if has_fault else constants.MOST_MODEL_PAIRS)
        sqnr = worst_sqnr(reference=self.values, actual=actual)
        return Comparison("run", sqnr, (problem,) if problem else ())

    def distance(self, actual: Results) -> float:
        """The SQNR of the worst float output. Integers can differ by much after a mere tie."""
        pairs = [pair for pair in _pairs(self.values, actual) if pair[2].is_floating_point()]
        sizes = [norm(as_real(expected).nan_to_num(0, 0, 0)) for _, _, expected, _ in pairs]
        largest: dict[int, float] = {}
        for (_, index, _, _), size in zip(pairs, sizes, strict=True):
            largest[index] = max(largest.get(index, 0.0), size)
        worst = math.inf
        for (_, index, expected, got), size in zip(pairs, sizes, strict=True):
            sqnr = compare(reference=expected, actual=got).sqnr
            if size and expected.numel() < constants.FEW_ELEMENTS:
                sqnr += ratio_in_db(largest[index], size)
            worst = min(worst, sqnr)
        return worst

    def problem(
        self, actual: Results, enough: float | None = None, tries: int = constants.MOST_MODEL_PAIRS
    ) -> str | None:
        """Why the outputs are wrong, if they are. Floats within `enough` dB are not."""
        pairs = list(_pairs(self.values, actual))
        for _, _, expected, got in pairs:
            if expected.shape != got.shape:
                return f"have shape {list(got.shape)} in place of {list(expected.shape)}"
            if not is_finite(got) and (expected.isfinite() & ~got.isfinite()).any():
                return "hold NaN or Inf where PyTorch's are finite"
            if not is_finite(expected) and (expected.isinf() & unequal(expected, got)).any():
                return "lack an infinity that PyTorch's have"
            if not is_finite(expected) and (expected.isnan() & got.isfinite()).any():
                return "hold numbers where PyTorch's are NaN"
        enough = self._enough if enough is None else enough
        if enough == -math.inf or all(self._is_explained(*pair, enough, tries) for pair in pairs):
            return None
        return "are further from PyTorch's than their precision explains"

    def noise(self, call: int, index: int) -> float:
        """How far rounding may move an element of this output."""
        expected = as_real(torch.as_tensor(self.values[call][index]))
        runs = (as_real(torch.as_tensor(self._perturbed(0, sign)[call][index])) for sign in (1, -1))
        return max(float((run - expected).nan_to_num(0, 0, 0).abs().max()) for run in runs)

    def _is_explained(
        self, call: int, index: int, expected: Tensor, got: Tensor, enough: float, tries: int
    ) -> bool:
        sqnr = compare(reference=expected, actual=got).sqnr
        if sqnr >= (enough if expected.is_floating_point() else math.inf):
            return True

        def pairs() -> Iterator[list[Tensor]]:
            for seed in range(tries):
                runs = (self._perturbed(seed, sign) for sign in (1, -1))
                yield [torch.as_tensor(run[call][index]) for run in runs]

        found = explain(pairs, reference=expected, actual=got, float_type=self._float_type)
        return found.unexplained is None


def score_of(
    criteria: Criteria, graph: Interpreter, *, reference: Results, actual: Results
) -> Score | None:
    if criteria.metric is None:
        return None
    pairs = zip(reference, actual, strict=True)
    return score_by(criteria, graph.program.call_spec.out_spec, pairs)


def unmet(
    criteria: Criteria, score: Score | None, *, reference: Results, actual: Results
) -> Iterator[str]:
    if score and criteria.fails(value := score.value):
        yield f"score {value:.6g} on the metric, below the {criteria.min_score:.6g} that passes"
    if (tolerance := criteria.tolerance) and any(
        expected.shape != got.shape or exceeded(tolerance, reference=expected, actual=got).any()
        for _, _, expected, got in _pairs(reference, actual)
    ):
        yield f"are outside atol={tolerance.atol:g}, rtol={tolerance.rtol:g}"


def all_problems(expected: ExpectedOutputs, criteria: Criteria, actual: Results) -> Comparison:
    """For a program without taps: by rounding, and by the user's criteria."""
    found, sides = (
        expected.compare("shipped", actual),
        {"reference": expected.values, "actual": actual},
    )
    problems = unmet(criteria, score_of(criteria, expected.graph, **sides), **sides)
    return Comparison(found.check, found.sqnr, (*found.problems, *problems), found.is_close)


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
