"""Keeping the observed values within a memory budget."""

import math
from collections.abc import Iterable, Sequence, Set

from executorch.exir.sym_util import eval_upper_bound
from torch.fx import Graph, Node

from ettap.errors import EttapError
from ettap.passes.graph.nodes import is_call, is_tensor

DEFAULT_BUDGET = 512 * 2**20


def checked_budget(budget: int) -> int:
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise EttapError(f"tap_budget is a number of bytes, more than 0; got {budget!r}.")
    return int(budget)


def bytes_of(nodes: Iterable[Node]) -> int:
    """What the runtime sets aside for these tensors: dynamic sizes count at their upper bound."""

    def bound(size: object) -> int:
        try:
            return int(eval_upper_bound(size))
        except RuntimeError:  # It depends on the data; memory planning will say so.
            return 1

    tensors = (node.meta["val"] for node in nodes)
    return sum(math.prod(map(bound, tensor.shape)) * tensor.itemsize for tensor in tensors)


def thinned(values: Sequence[Node], budget: int, constants: Set[Node]) -> list[Node]:
    """As many of `values` as fit, evenly spaced. They are given, and kept, in the graph's order.

    Of each run of neighbours the one is kept where the graph is narrowest, such as a residual sum.
    One inside a branch would leave the shortcut unobserved, and stretches would overlap.
    """
    size = {node: bytes_of([node]) for node in values}
    kept, window = list(values), 1
    width = _widths(values[0].graph, constants) if values and sum(size.values()) > budget else {}
    while kept and sum(size[node] for node in kept) > budget:
        if window >= len(values):
            return []
        window = math.ceil(window * 1.2)
        runs = (values[start : start + window] for start in range(0, len(values), window))
        kept = [min(run, key=lambda node: (width[node], size[node])) for run in runs]
    return kept


def _widths(graph: Graph, constants: Set[Node]) -> dict[Node, int]:
    """How many computed tensors are still needed behind each node."""
    widths, needed = {}, set[Node]()
    for node in reversed(graph.nodes):
        widths[node] = len(needed)
        needed.discard(node)
        needed.update(
            n for n in node.all_input_nodes if is_call(n) and is_tensor(n) and n not in constants
        )
    return widths
