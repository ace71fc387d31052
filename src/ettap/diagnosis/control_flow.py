"""A fault inside `torch.cond` or `torch.map`: the branch is examined as a model of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from ettap import _upstream
from ettap.backends.base import standard_lowering
from ettap.diagnosis.debugger import MeasuredBuild, MethodDebugger
from ettap.diagnosis.refine import refined
from ettap.eager.interpreter import interpret
from ettap.errors import EttapError, first_line
from ettap.jobs.builder import Builder
from ettap.judge.status import prove
from ettap.judge.verdict import faults
from ettap.measure.evidence import Measurement
from ettap.passes.extract import extract
from ettap.passes.graph.nodes import all_operators, is_call, op_name, producer
from ettap.passes.snapshot import BRANCH_TAG
from ettap.report.types import Culprit

Specs = Mapping[str, DelegationSpec]


def with_branches(
    debugger: MethodDebugger, probe: MeasuredBuild, notes: list[str], specs: Specs | None = None
) -> MeasuredBuild:
    """Each wrong `cond` or `map` gets the culprits inside it, if the fault shows there."""
    found: dict[str, tuple[Culprit, ...]] = {}
    for item in probe.at_fault:
        node, whole = producer(probe.measured.stretch(item).end), item.suspect
        if op_name(node) not in ("cond", "map_impl"):
            continue
        debugger.job.progress("Examining the faulty branch")
        given = map_arg(node.args, probe.measured.meters[whole.call].call.value)
        try:
            inside = _look_inside(
                debugger, node, given, specs or probe.build.tapped.branch_specs, notes
            )
        except EttapError as error:
            notes.append(f"The faulty branch could not be examined alone ({first_line(error)}).")
            continue
        # The names of an extracted graph's nodes mean nothing in the model's.
        found[item.name] = tuple(
            replace(
                culprit,
                module=culprit.module or whole.module,
                module_class=(culprit if culprit.module else whole).module_class,
                modules=tuple(module or whole.module for module in culprit.modules),
                source=culprit.source or whole.source,
                call=whole.call,
                node=whole.node,
                nodes=whole.nodes,
            )
            for culprit in inside
        )

    def with_inside(item: Measurement) -> Measurement:
        return replace(item, inside=found[item.name]) if item.name in found else item

    return MeasuredBuild(probe.build, probe.measured.with_each(with_inside))


def _look_inside(
    debugger: MethodDebugger, node: Node, given: Any, specs: Specs, notes: list[str]
) -> list[Culprit]:
    if op_name(node) == "cond":
        branch, operands = given[1] if given[0] else given[2], [given[3]]
    else:
        branch, operands = given[0], [[*row, *given[2]] for row in zip(*given[1], strict=True)]
    placeholders = branch.graph.find_nodes(op="placeholder")
    calls = [dict(zip(placeholders, values, strict=True)) for values in operands]
    operators = list(filter(is_call, branch.graph.nodes))
    values = calls[0] | {
        n: branch.get_submodule(n.target) for n in branch.graph.find_nodes(op="get_attr")
    }
    interpret(operators, values)
    results = list(filter(is_call, branch.graph.output_node().all_input_nodes))
    program, inputs = extract(set(operators), values.__getitem__, frozenset(), results)

    lowering = replace(
        debugger.job.lowering.as_arguments(),
        backend=replace(debugger.job.lowering.backend, lower=standard_lowering),
        partitioners=[_AsInTheBranch(specs)],
        transform_passes=None,
        compile_config=_upstream.unchecked_config(),
    )
    builder = Builder(replace(debugger.job, lowering=lowering), program)
    rows: list[list[Tensor]] = [[call[node].clone() for node in inputs] for call in calls]
    inner = MethodDebugger(builder, rows)
    try:
        probe, _ = refined(inner, inner.probe(inner.tapped(None)), has_own_taps=False)
        run = with_branches(inner, probe, notes, specs).measured.run
        return faults(run, prove(run))[0]
    finally:
        debugger.builder.builds += builder.builds


class _AsInTheBranch(Partitioner):  # type: ignore[misc]
    """A partitioner that gives each node to the delegate that it had in the model."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self._specs = specs

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        ops = {node.target for node in ep.graph.nodes if _tag_of(node)}
        return list(filter(_upstream.qualified_name, ops)), _tag_of

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        for node in all_operators(exported_program.graph_module):
            if tag := _tag_of(node):
                node.meta["delegation_tag"] = tag
        return PartitionResult(exported_program, dict(self._specs))


def _tag_of(node: Node) -> str | None:
    return node.meta.get("custom", {}).get(BRANCH_TAG) if is_call(node) else None
