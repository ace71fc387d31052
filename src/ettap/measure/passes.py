"""The check of the edge graph against the exported one, for a pass that changes the result.

The edge graph is held against the exported one as a program is against the edge graph: its values
stand for taps.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from ettap.eager.forced import forced_calls
from ettap.eager.interpreter import Interpreter, functional
from ettap.etrecord.inputs import Call
from ettap.measure.evidence import CallEvidence, Check, Comparison, Measurement, Run
from ettap.measure.layers import EARLY_PASS, InstructionMap, culprit_of, renamed
from ettap.measure.outputs import ExpectedOutputs, Results, worst_sqnr
from ettap.measure.run import MeasuredRun, measure_calls
from ettap.noise.constants import SURELY_RIGHT_DB
from ettap.noise.rounding import Rounding
from ettap.passes.graph.matching import in_the_shape_of, match
from ettap.passes.graph.nodes import is_getitem, is_quantize, module_of, op_name
from ettap.passes.graph.stretches import Stretch, computes, main_operator, stretch_of
from ettap.report.types import Culprit, Unmatched


def measure_passes(
    exported: ExpectedOutputs,
    edge: Interpreter,
    actual: Results,
    check: Check = "passes",
    who: str = EARLY_PASS,
) -> tuple[Run, tuple[Unmatched, ...]]:
    """`actual` are the edge graph's outputs. Also returns what could not be compared.

    It serves for any other pair of graphs too; `check` and `who` then say what lies between them.
    """
    unseen = (CallEvidence((), (), ()),) * len(actual)
    if len(actual[0]) != len(exported.values[0]):
        problem = "are not as many as the exported graph's, after the graph passes"
        return Run(unseen, Comparison(check, float("-inf"), (problem,)), SURELY_RIGHT_DB), ()
    sqnr = worst_sqnr(reference=exported.values, actual=actual)
    if (sqnr := min(sqnr, _sqnr_of_writes(exported, edge))) >= SURELY_RIGHT_DB:
        return Run(unseen, Comparison(check, sqnr), SURELY_RIGHT_DB), ()

    graph = Interpreter(functional(exported.graph.program))
    pairs = match(graph.operators, edge.operators, is_one_export=check == "passes")
    # A quantized layer's value is that of the quantize node behind it.
    for ours, theirs in list(pairs.items()):
        behind = [list(filter(is_quantize, node.users)) for node in (ours, theirs)]
        if all(len(nodes) == 1 and nodes[0].args[1:] == behind[0][0].args[1:] for nodes in behind):
            pairs[behind[0][0]] = behind[1][0]
    pairs = {a: b for a, b in pairs.items() if a.meta["val"].dtype == b.meta["val"].dtype}
    measured = held_against(
        graph, edge, pairs, exported.calls, actual, Rounding({}, graph.constants), who
    )
    in_edge = {theirs.name: ours for ours, theirs in pairs.items()}

    def with_what_was_changed(item: Measurement) -> Measurement:
        """Name the operator that a pass put in or took out, and not the heaviest one."""
        if not (item.row and item.is_doubtful):
            return item
        in_its_place, suspect = stretch_of(in_edge[item.name], pairs), item.suspect
        if len(suspect.ops) == 1:  # What was put in belongs to the layer that it follows.
            added = _added(in_its_place[:-1], edge)
            if added and added[0].module != suspect.module:
                return replace(item, suspect=replace(added[0], local_sqnr=suspect.local_sqnr))
            return item
        kept = {(module_of(node), op_name(node)) for node in in_its_place}
        layers = filter(computes, measured.stretch(item).layers)
        if not (gone := [node for node in layers if (module_of(node), op_name(node)) not in kept]):
            return item
        is_unclear = len(set(map(module_of, gone))) > 1
        return replace(item, suspect=renamed(suspect, main_operator(gone)), is_unclear=is_unclear)

    run = measured.with_each(with_what_was_changed).run
    tails = (
        n
        for out in edge.outputs
        if out in edge.operators and out not in pairs
        for n in stretch_of(out, pairs)
    )
    outputs = replace(run.outputs, check=check, sqnr=sqnr, suspects=_added(list(tails), edge)[:1])
    return replace(run, outputs=outputs), _unmatched(graph, measured.meters[0].call.observed)


def held_against(
    graph: Interpreter,
    edge: Interpreter,
    pairs: Mapping[Node, Node],
    inputs: Sequence[Call],
    actual: Results,
    rounding: Rounding,
    who: str,
) -> MeasuredRun:
    """`pairs` gives the nodes of `edge` that have one their counterpart in `graph`."""
    observed, written = [], []
    for values in edge.run(inputs, keep=pairs):
        observed.append({b: in_the_shape_of(b, values[a]) for a, b in pairs.items()})
        written.append(
            {n: values[update] for n, update in edge.writes.items() if n in graph.writes}
        )
    buffers = {name: node for name, (node, _) in graph.mutable.items()}
    state = [{buffers[n]: call[n] for n in call if n in buffers} for call in [{}, *written]]
    calls = forced_calls(graph, inputs, observed, state)
    return measure_calls(InstructionMap(graph, rewriter=who), rounding, calls, actual, written)


def _sqnr_of_writes(exported: ExpectedOutputs, edge: Interpreter) -> float:
    """Of what each call leaves in the buffers and inputs that the two graphs share."""
    graph = exported.graph
    known = {*graph.program.state_dict, *graph.program.constants, *edge.written_inputs}
    if not (names := [name for name in edge.writes if name in known]):
        return math.inf
    return min(
        worst_sqnr(reference=[graph.held_in(before, names)], actual=[edge.held_in(after, names)])
        for before, after in zip(graph.run(exported.calls), edge.run(exported.calls), strict=True)
    )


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
