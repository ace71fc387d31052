"""By what power of two a stretch's values miss the range of fp16, at its top or at its bottom."""

import bisect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import HALF_DTYPES, Values, evaluate, interpret
from ettap.eager.metrics import as_real, compare
from ettap.noise.constants import FP16_MAX, FP16_TINY, LEAST_FLUSH_DB, MAIN_SOURCE_DB
from ettap.noise.operators import is_plain_sum, terms_of
from ettap.passes.graph.stretches import is_product

_MOST_DOUBLINGS = 34
"""The least product of two fp16 numbers is that far below the least normal one."""


def peak(value: Any) -> float:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
    return float(as_real(value).nan_to_num(0, 0, 0).abs().max()) if is_float else 0.0


def reach(nodes: list[Node], values: Values, *, with_sums: bool) -> float:
    """The largest magnitude that these nodes need. That of a partial sum is only a bound."""

    def widely(node: Node, known: Mapping[Node, Any]) -> Any:
        given = {source: known[source] for source in node.all_input_nodes}
        halves = (n for n in given if getattr(given[n], "dtype", None) in HALF_DTYPES)
        return evaluate(node, given | {source: given[source].float() for source in halves})

    def of_the_sums(node: Node) -> float:
        if is_product(node):  # The terms of one sign, if they all come first.
            sizes = widely(node, {source: wide[source].abs() for source in node.all_input_nodes})
            return peak((sizes + wide[node].abs()) / 2)
        if (terms := terms_of(node, wide)) == 1:
            return 0.0
        term = peak(wide[node.all_input_nodes[0]])
        return terms * (term if is_plain_sum(node) else term * term)

    interpret(nodes, wide := dict(values), widely)
    sums = map(of_the_sums, nodes if with_sums else ())
    return max([*(peak(wide[node]) for node in nodes), *sums], default=0.0)


def halvings(largest: float) -> int:
    """How often it must be halved to fit."""
    return max(0, math.ceil(math.log2(largest / FP16_MAX))) if largest else 0


def doublings(flushing_below: Callable[[float], Tensor], sqnr: float) -> int:
    """How often values must be doubled for no harm from flushing; 0 if that is not the error.

    `flushing_below` computes the value with a given threshold, and `sqnr` is of its whole error.
    """
    whole = flushing_below(0.0)

    def sqnr_after(count: int) -> float:
        return compare(reference=whole, actual=flushing_below(FP16_TINY / 2**count)).sqnr

    if not sqnr_after(0) <= sqnr + MAIN_SOURCE_DB:
        return 0
    return bisect.bisect(range(_MOST_DOUBLINGS), LEAST_FLUSH_DB, 1, key=sqnr_after)
