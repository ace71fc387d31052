"""Did a decomposition or a graph pass change the result before partitioning?

The edge graph is held against the exported one as a program is against the edge graph: its values
stand for taps.
"""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from ettap.devtools.eager.forced import forced_calls
from ettap.devtools.eager.interpreter import Interpreter, functional
from ettap.devtools.measure.evidence import Comparison, Measurement, Run
from ettap.devtools.measure.layers import Authors, culprit_of
from ettap.devtools.measure.outputs import Expected, Results, worst_sqnr
from ettap.devtools.measure.run import measure_calls
from ettap.devtools.noise.constants import SURELY_RIGHT_DB
from ettap.devtools.noise.rounding import Rounding
from ettap.devtools.report.types import Culprit, Unmatched
from ettap.passes.graph.matching import match
from ettap.passes.graph.nodes import is_getitem, is_quantize, module_of, op_name
from ettap.passes.graph.stretches import Stretch, computes, stretch_of


def measure_passes(
    exported: Expected, edge: Interpreter, actual: Results
) -> tuple[Run, tuple[Unmatched, ...]]:
    """`actual` are the edge graph's outputs. Also returns what could not be compared."""
    if len(actual[0]) != len(exported.values[0]):
        problem = "are not as many as the exported graph's, after the graph passes"
        return Run((), Comparison("passes", float("-inf"), (problem,)), SURELY_RIGHT_DB), ()
    if (sqnr := worst_sqnr(reference=exported.values, actual=actual)) >= SURELY_RIGHT_DB:
        return Run((), Comparison("passes", sqnr), SURELY_RIGHT_DB), ()

    graph = Interpreter(functional(exported.graph.program))
    pairs = match(graph.operators, edge.operators)
    # A quantized layer's value is that of the quantize node behind it.
    for ours, theirs in list(pairs.items()):
        behind = [list(filter(is_quantize, node.users)) for node in (ours, theirs)]
        if all(len(nodes) == 1 and nodes[0].args[1:] == behind[0][0].args[1:] for nodes in behind):
            pairs[behind[0][0]] = behind[1][0]
    pairs = {a: b for a, b in pairs.items() if a.meta["val"].dtype == b.meta["val"].dtype}
    observed, written = [], []
    for values in edge.run(exported.calls, keep=pairs):
        observed.append({theirs: values[ours] for ours, theirs in pairs.items()})
        written.append({n: values[edge.mutable[n][1]] for n in edge.mutable if n in graph.mutable})
    state = [{graph.mutable[n][0]: call[n] for n in call} for call in [{}, *written]]
    calls = forced_calls(graph, exported.calls, observed, state)
    measured = measure_calls(Authors(graph), Rounding({}, graph.constants), calls, actual, written)
    in_edge = {theirs.name: ours for ours, theirs in pairs.items()}

    def with_what_was_added(item: Measurement) -> Measurement:
        """An operator that a pass put in belongs to the layer that it follows."""
        if item.row and len(item.suspect.ops) == 1:
            added = _added(stretch_of(in_edge[item.name], pairs)[:-1], edge)
            if added and added[0].module != item.suspect.module:
                return replace(item, suspect=replace(added[0], local_sqnr=item.suspect.local_sqnr))
        return item

    run = measured.with_each(with_what_was_added).run
    tails = (
        n
        for out in edge.outputs
        if out in edge.operators and out not in pairs
        for n in stretch_of(out, pairs)
    )
    outputs = replace(run.outputs, check="passes", suspects=_added(list(tails), edge)[:1])
    return replace(run, outputs=outputs), _unmatched(graph, observed[0])


def _added(nodes: list[Node], edge: Interpreter) -> tuple[Culprit, ...]:
    problem = "is followed by {}, which a graph pass put in, and which changes it"
    added = (node for node in nodes if computes(node) and node not in edge.constants)
    return tuple(culprit_of(Stretch.of([n]), "pass", problem.format(op_name(n))) for n in added)


def _unmatched(graph: Interpreter, observed: Mapping[Node, object]) -> tuple[Unmatched, ...]:
    return tuple(
        Unmatched(node.name, module_of(node), "the edge graph has no node with this value")
        for node in graph.operators
        if computes(node) and node not in observed
        if not any(user in observed for user in node.users if is_getitem(user))
    )
