"""A fault inside `torch.cond` or `torch.map`: the branch is examined as a model of its own."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from ettap import _upstream
from ettap.backends.base import standard_lowering
from ettap.devtools.diagnose.bench import Bench, Builder
from ettap.devtools.diagnose.examination import Examination
from ettap.devtools.diagnose.measure import Measurement
from ettap.devtools.diagnose.narrowing import narrowed
from ettap.devtools.report.findings import Culprit
from ettap.errors import EttapError
from ettap.passes.extract import extract
from ettap.passes.nodes import all_operators, is_call, op_name, producer
from ettap.passes.snapshot import BRANCH_TAG

Specs = Mapping[str, DelegationSpec]


def culprits_of(bench: Bench, examination: Examination, specs: Specs) -> list[Culprit]:
    """One for each wrong stretch; for control flow, the layers inside it, if the fault shows."""
    found: list[Culprit] = []
    for item in examination.at_fault():
        whole, inside = examination.culprit(item), []
        if op_name(producer(item.stretch.end)) in ("cond", "map_impl"):
            bench.progress("Examining the faulty branch")
            with contextlib.suppress(EttapError):  # The wider answer stands.
                inside = _look_inside(bench, examination, item, specs)
        # The names of an extracted graph's nodes mean nothing in the model's.
        found += [
            replace(
                culprit,
                module=culprit.module or whole.module,
                modules=tuple(module or whole.module for module in culprit.modules),
                source=culprit.source or whole.source,
                call=item.call,
                node=whole.node,
                nodes=whole.nodes,
            )
            for culprit in inside
        ] or [whole]
    return found


def _look_inside(
    bench: Bench, examination: Examination, item: Measurement, specs: Specs
) -> list[Culprit]:
    node = producer(item.stretch.end)
    given: Any = map_arg(node.args, examination.traces[item.call].forced)
    if op_name(node) == "cond":
        branch, operands = given[1] if given[0] else given[2], [given[3]]
    else:
        branch, operands = given[0], [[*row, *given[2]] for row in zip(*given[1], strict=True)]
    placeholders = branch.graph.find_nodes(op="placeholder")
    calls = [dict(zip(placeholders, values, strict=True)) for values in operands]

    def value_of(node: Node) -> Any:
        return calls[0][node] if node in calls[0] else branch.get_submodule(node.target)

    program, inputs = extract(
        set(filter(is_call, branch.graph.nodes)),
        value_of,
        frozenset(),
        list(filter(is_call, branch.graph.output_node().all_input_nodes)),
    )
    outer = bench.builder
    lowering = replace(
        outer.lowering,
        backend=replace(outer.lowering.backend, lower=standard_lowering),
        partitioners=[_AsInTheBranch(specs)],
        transform_passes=None,
        compile_config=_upstream.unchecked_config(),
    )
    builder = Builder({bench.method: program}, lowering, outer.target, outer.tap_budget)
    rows: list[list[Tensor]] = [[call[node].clone() for node in inputs] for call in calls]
    inner = replace(bench, builder=builder, calls=rows)
    try:
        build = inner.tapped(None)
        return culprits_of(inner, narrowed(inner, build, inner.examine(build), sparse=False), specs)
    finally:
        outer.builds += builder.builds


class _AsInTheBranch(Partitioner):  # type: ignore[misc]
    """Gives each node to the delegate that it had in the model."""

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
