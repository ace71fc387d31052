"""The layer at which rounding ruins the outputs, although every layer is computed rightly.

E[x²] - E[x]² is the textbook case: two values that agree to many digits leave only their errors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.eager.interpreter import evaluate
from ettap.eager.metrics import compare, is_finite
from ettap.errors import EttapError
from ettap.measure.evidence import Measurement
from ettap.measure.influence import Influence
from ettap.measure.outputs import Results, worst_sqnr
from ettap.noise import constants
from ettap.passes.graph.nodes import is_tensor
from ettap.passes.graph.stretches import Stretch


def find_cancellation(
    influence: Influence, found: Sequence[Measurement], actual: Results
) -> Measurement | None:
    """The float value that is furthest behind its inputs, if that alone spoils the outputs.

    PyTorch's own run is as badly off in such a model, so the reference is a run in fp64.
    """
    graph, calls = influence.graph, influence.calls
    inputs, sqnr = [call.inputs for call in calls], dict[tuple[int, str], float]()
    nodes = {node.name: node for node in graph.operators}

    def comparing(index: int, node: Node, values: Mapping[Node, Any]) -> Any:
        result = _in_fp64(node, values)
        if node in calls[index].observed and is_tensor(node) and result.is_floating_point():
            error = compare(reference=result, actual=calls[index].observed[node].double())
            sqnr[index, node.name] = error.sqnr
        for buffer in calls[index].state.keys() & node.all_input_nodes:
            held = compare(
                reference=values[buffer].double(), actual=calls[index].state[buffer].double()
            )
            sqnr[index, buffer.name] = held.sqnr
        return result

    def digits_lost(item: Measurement) -> float:
        """In dB. From exact inputs a value loses only its own rounding, which is judged apart."""
        call = calls[item.suspect.call]
        inputs = Stretch.of(call.stretch(nodes[item.name])).inputs if item.name in nodes else []
        reads = *item.reads, *(node.name for node in inputs if node in call.state)
        before = [sqnr.get((item.suspect.call, name), -math.inf) for name in reads]
        own = sqnr.get((item.suspect.call, item.name), math.inf)
        lost = min(before, default=math.inf) - own
        return lost if math.isfinite(lost) and not item.is_doubtful else -math.inf

    try:
        exact = graph.results(inputs, comparing)
        layers = [item for item in found if item.row and not item.skips]
        item = max(layers, key=digits_lost, default=None)
        if item is None or not digits_lost(item) >= constants.BLOWN_UP_DB:
            return None

        def with_its_value(index: int, node: Node, values: Mapping[Node, Any]) -> Any:
            is_it = node.name == item.name
            return calls[index].value(node) if is_it else _in_fp64(node, values)

        alone = worst_sqnr(reference=exact, actual=graph.results(inputs, with_its_value))
    except EttapError:  # An operator has no kernel for fp64.
        return None
    is_sound = all(is_finite(output) for call in exact for output in call)
    together = worst_sqnr(reference=exact, actual=actual)
    return item if is_sound and alone <= together + constants.MAIN_SOURCE_DB else None


def _in_fp64(node: Node, values: Mapping[Node, Any]) -> Any:
    def wide(value: Any) -> Any:
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    return evaluate(node, {source: wide(values[source]) for source in node.all_input_nodes})
