"""A stretch on a backend that rounds a value only where an integer kernel writes or reads it.

It drops every other Q/DQ pair. So a tap on a dequantize node may show the value from before its
rounding, which one reader takes as it is and another rounds. The values tell which it was.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.backends.base import ANY_OPERATOR
from ettap.eager.interpreter import Values, evaluate
from ettap.eager.metrics import as_real
from ettap.noise.constants import ON_A_STEP
from ettap.noise.fused_qdq import FusedStretch
from ettap.noise.rounding import Rounding
from ettap.passes.graph.nodes import arguments_of, first_input, is_dequantize, is_quantize


def as_it_was_read(
    rounding: Rounding, stretch: Sequence[Node], values: Values, actual: Tensor
) -> FusedStretch:
    drops = ANY_OPERATOR in rounding.of(stretch[-1]).fuses_qdq_before
    fits = actual.numel() and actual.shape == values[stretch[-1]].shape
    return (_WithDropped if drops and fits else FusedStretch)(rounding, stretch, values, actual)


class _WithDropped(FusedStretch):
    """A stretch that is evaluated without some of its Q/DQ pairs."""

    def __init__(
        self, rounding: Rounding, stretch: Sequence[Node], values: Values, actual: Tensor
    ) -> None:
        super().__init__(rounding, stretch, values, actual)
        end, real = stretch[-1], as_real(actual)
        if _is_pair(end) and first_input(end) in stretch and _is_unrounded(end, actual):
            self._skip(end, real)
        for source in [node for node in values if node not in stretch and _is_pair(node)]:
            if _is_unrounded(source, values[source]):
                rounded = self.values_with(source, _rounded(source, values[source]))
                self.values = min(
                    self.values, rounded, key=lambda each: float(self._error(each, real).norm())
                )


def _is_pair(node: Node) -> bool:
    """With one scale, which is a number."""
    is_plain = is_dequantize(node) and len(node.all_input_nodes) == 1
    return is_plain and is_quantize(first_input(node))


def _rounded(pair: Node, value: Tensor) -> Any:
    quantize = first_input(pair)
    return evaluate(pair, {quantize: evaluate(quantize, {first_input(quantize): value})})


def _is_unrounded(pair: Node, value: Tensor) -> bool:
    near = ON_A_STEP * arguments_of(pair)["scale"]
    return not torch.allclose(_rounded(pair, value), value, torch.finfo(torch.half).eps, near)
