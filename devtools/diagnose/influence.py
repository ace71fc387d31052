"""Which of many small local errors does the harm at the outputs?"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ettap.devtools.diagnose.outputs import Results, worst_sqnr
from ettap.devtools.diagnose.replay import Replay, Values, evaluate
from ettap.devtools.diagnose.trace import Trace
from ettap.devtools.record.inputs import Call


def most_harmful(
    replay: Replay, calls: Sequence[Call], traces: Sequence[Trace], candidates: Sequence[Node]
) -> tuple[Node, float] | None:
    """The node whose local error, added alone to an eager run, moves the outputs most.

    Returns it with the outputs' SQNR in that run. The search halves the candidates, so it takes
    two eager runs for each doubling of their number.
    """
    expected = replay.results(calls)
    errors = {
        node: [(run.observed[node] - run.local(node)).nan_to_num(0, 0, 0) for run in traces]
        for node in candidates
        if node.meta["val"].is_floating_point()
    }

    def sqnr_with(nodes: Sequence[Node]) -> float:
        actual = _run_with(replay, calls, {node: errors[node] for node in nodes})
        return worst_sqnr(reference=expected, actual=actual)

    left = [node for node in errors if any(error.any() for error in errors[node])]
    while len(left) > 1:
        left = min(left[: len(left) // 2], left[len(left) // 2 :], key=sqnr_with)
    return (left[0], sqnr_with(left)) if left else None


def _run_with(
    replay: Replay, calls: Sequence[Call], errors: Mapping[Node, list[Tensor]]
) -> Results:
    def visit(call: int, node: Node, values: Values) -> Any:
        result = evaluate(node, values.__getitem__)
        return result + errors[node][call] if node in errors else result

    return replay.results(calls, visit)
