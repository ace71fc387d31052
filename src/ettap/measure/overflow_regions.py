"""The parts of a graph that do not fit fp16, worked out from its values in PyTorch.

A run shows only the first overflow, since all that follows reads garbage. The float values show
them all. A *region* is a connected set of operators that write or read a value past fp16's range.
It is harmful if the values that leave it change once those inside it overflow: a norm's do, and
those of a softmax behind a mask do not.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap._upstream import pytree
from ettap.eager.interpreter import Interpreter, Values, evaluate, interpret
from ettap.eager.metrics import compare
from ettap.etrecord.inputs import Call
from ettap.measure.half_range import halvings, peak, reach
from ettap.measure.run import MeasuredRun
from ettap.noise.constants import FORMATS, FP16_MAX, FP16_TINY, LOSSY_DB, NEAR_OVERFLOW
from ettap.passes.graph.nodes import module_of, op_name
from ettap.passes.graph.stretches import is_product
from ettap.report.blocks import pattern_of
from ettap.report.fix import Scaling

_DEGREES = (0, 1, -1, 2)
"""How a region's result may grow with its input: that of a norm, a sum, an rsqrt and a square."""


@dataclass(frozen=True)
class Region:
    """Operators that must leave fp16 together."""

    nodes: tuple[Node, ...]
    scaling: Scaling | None
    """If a power of two would keep them in fp16."""


def overflow_regions(measured: MeasuredRun, culprits: Collection[Node]) -> list[Region]:
    """The harmful ones, and those of the `culprits`. A module without weights is taken whole.

    Where one block's module overflows, another block's is taken too if it comes near.
    """
    graph, calls = measured.graph, measured.expected.calls
    survey = _Survey(set(filter(measured.meters[0].rounding.is_fp16, graph.operators)), culprits)
    for _ in graph.run(calls, survey.visit):
        survey.overflowed.clear()
    found = [part for part in _connected(survey.links) if not survey.harmful.isdisjoint(part)]
    patterns = {pattern_of(module_of(node)) for part in found for node in part} - {""}
    found += [{node} for node in survey.near if pattern_of(module_of(node)) in patterns]

    by_module: dict[str, list[Node]] = {}
    for node in graph.operators:
        by_module.setdefault(module_of(node), []).append(node)

    def with_its_module(node: Node) -> list[Node]:
        name = module_of(node)
        inside = [
            n for key, own in by_module.items() if f"{key}.".startswith(f"{name}.") for n in own
        ]
        return inside if name and not any(map(is_product, inside)) else [node]

    whole = _connected([each for node in part for each in with_its_module(node)] for part in found)
    ordered = [
        [node for node in graph.operators if node in part]
        for part in whole
        if not survey.harmful.isdisjoint(part) or len(part) > 1
    ]
    scalings = _scalings(graph, calls, ordered)
    return [Region(tuple(nodes), each) for nodes, each in zip(ordered, scalings, strict=True)]


class _Survey:
    """Follows a run in PyTorch, beside one in which the values past fp16's range become Inf."""

    def __init__(self, in_fp16: Set[Node], culprits: Collection[Node]) -> None:
        self._in_fp16, self._culprits = in_fp16, culprits
        # Only a bound is known of an inner sum, so it counts where this backend was seen to fail.
        self._summing = set(map(op_name, culprits))
        self.overflowed: Values = {}
        self.links: list[list[Node]] = []
        """Each operator that does not fit, with those whose unfit values it reads."""
        self.harmful, self.near = set[Node](), set[Node]()

    def visit(self, call: int, node: Node, values: Mapping[Node, Any]) -> Any:
        result, sources = evaluate(node, values), node.all_input_nodes
        if node not in self._in_fp16:
            return result
        scalars = (abs(x) for x in node.args if isinstance(x, float) and math.isfinite(x))
        need = max(_peak(result), *(_peak(values[each]) for each in sources), *scalars, 0.0)
        unfit = [each for each in sources if each in self.overflowed]
        if need <= FP16_MAX and not unfit:
            if op_name(node) in self._summing:
                given = {each: values[each] for each in sources}
                need = max(need, reach([node], given, with_sums=True))
            if need > FP16_MAX:
                self.links.append([node])
                self.harmful.add(node)
            elif need > FP16_MAX / NEAR_OVERFLOW:
                self.near.add(node)
            return result

        self.links.append([node, *unfit])
        given = {each: self.overflowed.get(each, _overflown(values[each])) for each in sources}
        narrow, size = _overflown(evaluate(node, given)), _peak(result)
        if size > FP16_MAX or 0 < size < FP16_TINY:
            self.overflowed[node] = narrow
        is_an_end = node not in self.overflowed or any(n.op == "output" for n in node.users)
        if node in self._culprits or (is_an_end and _differ(result, narrow)):
            self.harmful.add(node)
        return result


def _peak(value: Any) -> float:
    return max(map(peak, pytree.tree_leaves(value)), default=0.0)


def _floats_mapped(change: Any, value: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: change(x) if x.is_floating_point() else x, value)


def _overflown(value: Any) -> Any:
    return _floats_mapped(lambda x: x.where(x.abs() <= FP16_MAX, x * math.inf), value)


def _differ(reference: Any, actual: Any, least_db: float = FORMATS["float16"].harmless_db) -> bool:
    pairs = zip(*map(pytree.tree_leaves, (reference, actual)), strict=True)
    return any(
        compare(reference=one, actual=other).sqnr < least_db
        for one, other in pairs
        if isinstance(one, Tensor)
    )


def _connected(groups: Iterable[Sequence[Node]]) -> list[set[Node]]:
    """Groups that share a node become one."""
    part_of: dict[Node, set[Node]] = {}
    for group in groups:
        joined = set(group).union(*(part_of.get(node, ()) for node in group))
        part_of.update(dict.fromkeys(joined, joined))
    return list({id(part): part for part in part_of.values()}.values())


def _scalings(
    graph: Interpreter, calls: Sequence[Call], regions: list[list[Node]]
) -> list[Scaling | None]:
    sources = [{n for node in nodes for n in node.all_input_nodes} - {*nodes} for nodes in regions]
    kept = set[Node]().union(*sources)
    runs = [{node: values[node] for node in kept} for values in graph.run(calls, keep=kept)]
    return [
        _scaling(nodes, [{n: run[n] for n in own} for run in runs], own - graph.constants)
        for nodes, own in zip(regions, sources, strict=True)
    ]


def _scaling(nodes: list[Node], calls: list[Values], inputs: Set[Node]) -> Scaling | None:
    """The least power of two that leaves room to spare, if the results in fp16 are then right."""
    ends = [node for node in nodes if not node.users.keys() <= set(nodes)]
    if len(inputs) != 1 or any(_peak(call[n]) > FP16_MAX for call in calls for n in inputs):
        return None

    def scaled(call: Values, factor: int) -> Values:
        return call | {n: _floats_mapped(lambda x: x / factor, call[n]) for n in inputs}

    def need(factor: int) -> float:
        return max(reach(nodes, scaled(call, factor), with_sums=True) for call in calls)

    factors = (2**count for count in range(1, halvings(need(1) * NEAR_OVERFLOW) + 1))
    if (factor := next((f for f in factors if need(f) * NEAR_OVERFLOW <= FP16_MAX), 0)) == 0:
        return None

    def in_fp16(node: Node, values: Mapping[Node, Any]) -> Any:
        result = evaluate(node, values)
        return _floats_mapped(lambda x: (x * (x.abs() >= FP16_TINY)).half().to(x.dtype), result)

    pairs = []
    for call in calls:
        interpret(nodes, right := dict(call))
        interpret(nodes, narrow := scaled(call, factor), in_fp16)
        pairs += [(right[end], narrow[end]) for end in ends]
    for degree in _DEGREES:
        back = torch.tensor(float(factor) ** degree).mul
        if not any(_differ(one, _floats_mapped(back, other), LOSSY_DB) for one, other in pairs):
            return Scaling(module_of(nodes[0]), op_name(nodes[0]), factor, degree)
    return None
