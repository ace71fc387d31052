"""Losses in the order of their harm: each is added alone to a run of the float model."""

import heapq
import math
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.eager.forced import ForcedCall
from ettap.eager.interpreter import evaluate
from ettap.errors import EttapError
from ettap.measure.causes import of_activations, of_weights
from ettap.measure.float_model import Losses
from ettap.measure.outputs import Results, worst_sqnr
from ettap.noise import constants
from ettap.passes.graph.matching import in_the_shape_of
from ettap.passes.graph.nodes import first_input, is_dequantize, is_quantize
from ettap.report.types import Culprit, Harm, by_harm

Errors = Callable[[int, Node], Tensor | None]
"""Of a node of the float model, in a call."""


def ranked(losses: Losses) -> tuple[Culprit, ...]:
    """Groups of layers are tried first, and the most harmful are halved while the tries last."""
    meter, most = HarmMeter(losses, constants.MOST_CALLS_RANKED), constants.MOST_LOSSES_TRIED
    lossy = [n for n, loss in losses.by_node.items() if loss.local_sqnr < constants.SURELY_RIGHT_DB]
    size = 1 if len(lossy) <= most else math.ceil(3 * len(lossy) / most)
    pending = [lossy[start : start + size] for start in range(0, len(lossy), size)]
    heap, harms, tries = list[tuple[float, int, list[Node]]](), dict[Node, Harm](), 0
    while pending:
        for group in pending:
            sqnr, tries = meter.sqnr(group, meter.whole), tries + 1
            if len(group) == 1:
                harms[group[0]] = Harm(sqnr)
            else:
                heapq.heappush(heap, (sqnr, tries, group))
        group = heapq.heappop(heap)[2] if heap and tries < most else []
        pending = [group[: len(group) // 2], group[len(group) // 2 :]] if group else []
    for node in sorted(harms, key=lambda n: harms[n].sqnr)[: constants.MOST_LOSSES_EXPLAINED]:
        harms[node] = meter.explained(node, harms[node])

    def described(node: Node, loss: Culprit) -> Culprit:
        harm = harms.get(node)
        why = f" ({harm.why})" if harm and harm.why else ""
        return replace(loss, harm=harm, problem=loss.problem + why)

    return tuple(sorted((described(*item) for item in losses.by_node.items()), key=by_harm))


class HarmMeter:
    """Measures what one loss alone does to the float model's outputs."""

    def __init__(self, losses: Losses, most_calls: int) -> None:
        self._losses, self._calls = losses, losses.influence.calls
        order = list(range(len(self._calls)))
        wanted, got = losses.influence.expected, losses.measured.outputs
        if not losses.influence.graph.mutable:  # With state, calls cannot be skipped.
            order.sort(key=lambda i: worst_sqnr(reference=[wanted[i]], actual=[got[i]]))
        self.chosen = order[:most_calls]
        self.expected = [wanted[index] for index in self.chosen]
        self.whole: Errors = cache(self._whole)

    def _whole(self, call: int, node: Node) -> Tensor | None:
        error = _minus(self._calls[call].value(node), self._calls[call].local(node))
        return None if error is None else error.bfloat16()

    def sqnr(self, nodes: Collection[Node], errors: Errors) -> float:
        actual = self.results(nodes, errors)
        return worst_sqnr(reference=self.expected, actual=actual) if actual else -math.inf

    def results(self, nodes: Collection[Node], errors: Errors) -> Results:
        """Of the chosen calls. There are none if an error has made a bad index."""
        influence, chosen = self._losses.influence, set(nodes)

        def visit(index: int, node: Node, values: Mapping[Node, Any]) -> Any:
            result = evaluate(node, values)
            error = errors(self.chosen[index], node) if node in chosen else None
            if error is None or error.shape != result.shape:
                return result
            moved = result + error.to(result.dtype)
            if (is_huge := ~(result.abs() <= constants.FP16_MAX)).any():  # As a mask's -inf is.
                return moved.where(~is_huge, self._calls[self.chosen[index]].value(node))
            return moved

        try:
            return influence.graph.results([self._calls[i].inputs for i in self.chosen], visit)
        except EttapError:
            return []

    def explained(self, node: Node, harm: Harm) -> Harm:
        losses, link, loss = self._losses, self._losses.links[node], self._losses.by_node[node]
        own, fixed = [m.call for m in losses.measured.meters], losses.measured.graph.constants
        stretch = own[0].stretch(link.observed)
        weights = [n for n in stretch if is_dequantize(n) and n in fixed]
        if not weights and not any(map(is_quantize, stretch)):
            return harm

        @cache
        def of_the_weights(call: int, node: Node) -> Tensor | None:
            value = _with_float_activations(own[call], stretch, fixed)
            value = None if value is None else in_the_shape_of(node, value)
            return _minus(value, self._calls[call].local(node))

        def of_the_rest(call: int, node: Node) -> Tensor | None:
            whole = _minus(self._calls[call].value(node), self._calls[call].local(node))
            return _minus(whole, of_the_weights(call, node))

        if not weights:
            harm = replace(harm, activations=harm.sqnr)
        elif all(of_the_weights(call, node) is not None for call in self.chosen):
            apart = [self.sqnr([node], errors) for errors in (of_the_weights, of_the_rest)]
            harm = Harm(harm.sqnr, apart[0], apart[1])
            if apart[0] < apart[1]:
                largest = max(weights, key=lambda n: n.meta["val"].dim())
                cause, why = of_weights(largest, own[loss.call])
                return replace(harm, cause=cause, why=why)
        cause, why = of_activations(self._calls[loss.call].local(node), loss.range, link.as_float)
        return replace(harm, cause=cause, why=why)


def _minus(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    if one is None or other is None or one.shape != other.shape:
        return None
    return (one.float() - other.float()).nan_to_num(0)


def _with_float_activations(
    call: ForcedCall, stretch: list[Node], fixed: Set[Node]
) -> Tensor | None:
    """The end of a stretch, if it quantized nothing but its weights."""
    skipped = {node for node in stretch if is_quantize(node) and node not in fixed}

    def step(node: Node, values: Mapping[Node, Any]) -> Any:
        is_skipped = node in skipped or (is_dequantize(node) and first_input(node) in skipped)
        return values[first_input(node)] if is_skipped else evaluate(node, values)

    value = (call.run(stretch, step) or {}).get(stretch[-1])
    return value if isinstance(value, Tensor) and value.is_floating_point() else None
