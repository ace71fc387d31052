"""The last edge pass: one debug handle for each value."""

import itertools
from collections.abc import Iterator
from typing import Any

from executorch.exir.graph_module import get_control_flow_submodules
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from ettap.passes.snapshot import computing_nodes, take_snapshot

__all__ = ["ResolveDebugHandle", "resolve_handles"]


class ResolveDebugHandle(ExportedProgramPassBase):  # type: ignore[misc]
    """Give each node, and each used output of a multi-output operator, a handle of its own.

    ExecuTorch gives one handle to all the nodes that come from one exported node, and passes copy
    or forget handles, so a handle does not identify a value. After this pass it does.

    - Only `node.meta` is written. `from_node`, the lineage back to the exported program, is kept.
    - Handles inside existing delegates stay, where they are unique: the payloads refer to them.
    - `TappingPartitioner` does all this by itself. Used alone, this must be the last pass;
      `save_etrecord` refuses a program in which a later one spoiled the handles.
    """

    def __call__(self, program: ExportedProgram | GraphModule) -> Any:
        if isinstance(program, GraphModule):
            resolve_handles(program)
            return PassResult(program, True)
        return super().__call__(program)

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        resolve_handles(exported_program.graph_module)
        take_snapshot(exported_program)
        return ExportedProgramPassResult(exported_program, True)


def resolve_handles(module: GraphModule) -> None:
    graphs = {submodule.graph for submodule in _with_branches(module)}
    nodes = [node for owner in _with_branches(module) for node in computing_nodes(owner.graph)]
    # Of the nodes that share a handle, the last one holds the value that the handle stood for.
    keepers: dict[int, Node] = {
        node.meta["debug_handle"]: node
        for node in nodes
        if node.graph not in graphs and node.meta.get("debug_handle")
    }
    kept = set(keepers.values())
    fresh = itertools.count(max(keepers, default=0) + 1)
    for node in nodes:
        if node not in kept:
            node.meta["debug_handle"] = next(fresh)


def _with_branches(module: GraphModule) -> Iterator[GraphModule]:
    yield module
    for _, branch, _ in get_control_flow_submodules(module):
        yield from _with_branches(branch)
