"""What a half-precision program would do on Arm, worked out in PyTorch from a run elsewhere."""

from collections.abc import Mapping, Set
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import evaluate
from ettap.eager.metrics import compare, is_finite
from ettap.errors import EttapError
from ettap.measure.evidence import Forecast
from ettap.measure.half_range import doublings, halvings, reach
from ettap.measure.layers import culprit_of
from ettap.measure.outputs import worst_sqnr
from ettap.measure.run import MeasuredRun
from ettap.noise.constants import FP16_TINY, LEAST_FLUSH_DB, MAIN_SOURCE_DB
from ettap.noise.flushing import evaluate_flushing
from ettap.passes.graph.stretches import Stretch


def forecast(measured: MeasuredRun) -> Forecast | None:
    """None if Arm's arithmetic would not harm the outputs, or if the run has shown what it does."""
    if not measured.unlike_on_arm:
        return None
    # A model that magnifies every rounding is as far off here, which is no news.
    run, sqnr = measured.run, _outputs_with(measured, measured.unlike_on_arm)
    if not sqnr < (bar := min(run.lossy_db, run.outputs.sqnr - MAIN_SOURCE_DB)):
        return None
    local = _local_errors(measured)
    nodes = [node for node in local if local[node] < LEAST_FLUSH_DB]
    if not (nodes and _outputs_with(measured, set(nodes)) < bar):
        if sqnr >= run.near_db or not local:
            return None
        nodes = sorted(local, key=local.__getitem__)
    while len(nodes) > 1:  # The first that does harm may be the cause of the others.
        first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        harm = _outputs_with(measured, set(first))
        nodes = first if harm < bar or harm <= _outputs_with(measured, set(second)) else second
    return _of_a_layer(measured, nodes[0], sqnr)


def _on_arm(node: Node, values: Mapping[Node, Any], tiny: float = FP16_TINY) -> Any:
    return evaluate_flushing(node, values, sums_narrowly=True, tiny=tiny)


def _outputs_with(measured: MeasuredRun, nodes: Set[Node], step: Any = _on_arm) -> float:
    """The SQNR of the outputs, with these nodes computed by `step`."""

    def visit(call: int, node: Node, values: Mapping[Node, Any]) -> Any:
        return (step if node in nodes else evaluate)(node, values)

    expected = measured.expected
    try:
        actual = expected.graph.results(expected.calls, visit)
    except EttapError:  # The error has made a bad index.
        return float("-inf")
    return worst_sqnr(reference=expected.values, actual=actual)


def _local_errors(measured: MeasuredRun) -> dict[Node, float]:
    """Each node's own SQNR in Arm's arithmetic, in its worst call."""
    local = dict[Node, float]()

    def watched(node: Node, values: Mapping[Node, Any]) -> Any:
        result = _on_arm(node, values)
        if isinstance(result, Tensor):
            sqnr = compare(reference=evaluate(node, values), actual=result).sqnr
            local[node] = min(local.get(node, sqnr), sqnr)
        return result

    _outputs_with(measured, measured.unlike_on_arm, watched)
    return local


def _of_a_layer(measured: MeasuredRun, layer: Node, sqnr: float) -> Forecast:
    found: list[tuple[float, int]] = []

    def watched(node: Node, values: Mapping[Node, Any]) -> Any:
        result, on_arm = evaluate(node, values), _on_arm(node, values)
        local = compare(reference=result, actual=on_arm).sqnr
        overflows = is_finite(result) and not is_finite(on_arm)
        scale = -halvings(reach([node], dict(values), with_sums=True)) if overflows else 0
        found.append((local, scale or doublings(lambda tiny: _on_arm(node, values, tiny), local)))
        return result

    _outputs_with(measured, {layer}, watched)
    return Forecast(culprit_of(Stretch.of([layer]), "precision"), min(found)[1], sqnr)
