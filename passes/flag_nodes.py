"""The pass that flags nodes for `FlagBasedPartitioner`."""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from ettap.passes.graph.nodes import all_operators
from ettap.passes.selectors import Predicate, Selector, as_selector

__all__ = ["FlagNodes"]

DEFAULT_FLAG = "delegate"


class FlagNodes:
    """Set `node.meta["custom"][flag]` on the selected nodes. Other flags stay as they are.

    Put it in `transform_passes`, where the selector sees the edge graph. Or call it on an exported
    program, which it flags in place and returns: flags outlive decomposition.
    """

    def __init__(self, selector: Selector | Predicate, flag: str = DEFAULT_FLAG) -> None:
        self.selector = as_selector(selector)
        self.flag = flag

    def __call__(self, program: ExportedProgram | GraphModule) -> Any:
        module = program if isinstance(program, GraphModule) else program.graph_module
        for node in self.selector.select(all_operators(module)).nodes:
            # Nodes that come from one node share its dict.
            node.meta["custom"] = {**node.meta.get("custom", {}), self.flag: True}
        return PassResult(module, True) if isinstance(program, GraphModule) else program


def is_flagged(node: Node, flag: str) -> bool:
    return bool((node.meta.get("custom") or {}).get(flag))
